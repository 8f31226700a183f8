"""Minimise nested expectations, f1(f2(…fT(x))), in JAX."""

from nasajax import metrics, penalties, plots, problems, sets
from nasajax.checkpoints import CheckpointError
from nasajax.data import minibatch, stream
from nasajax.diagnostics import Diagnostics, diagnose
from nasajax.finders import icg
from nasajax.health import Status
from nasajax.history import Snapshot
from nasajax.levels import Jacobian, check_jacobian, level, oracle, per_item
from nasajax.methods import linasa, nasa, nested_spider, plug_in, scsc, storm, tscgd
from nasajax.portfolios import Allocation, portfolio
from nasajax.rates import RateStudy, rate_study
from nasajax.samplers import markov, split_batch
from nasajax.solution import Solution, SolveError
from nasajax.solver import solve
from nasajax.spaces import log_mean_exp
from nasajax.sweeps import sweep
from nasajax.tables import seed_interval, table
from nasajax.transforms import as_optax, estimate_gradient

__all__ = [
    "Allocation",
    "CheckpointError",
    "Diagnostics",
    "Jacobian",
    "RateStudy",
    "Snapshot",
    "Solution",
    "SolveError",
    "Status",
    "as_optax",
    "check_jacobian",
    "diagnose",
    "estimate_gradient",
    "icg",
    "level",
    "linasa",
    "log_mean_exp",
    "markov",
    "metrics",
    "minibatch",
    "nasa",
    "nested_spider",
    "oracle",
    "penalties",
    "per_item",
    "plots",
    "plug_in",
    "portfolio",
    "problems",
    "rate_study",
    "scsc",
    "seed_interval",
    "sets",
    "solve",
    "split_batch",
    "storm",
    "stream",
    "sweep",
    "table",
    "tscgd",
]
