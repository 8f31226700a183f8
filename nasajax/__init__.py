"""Minimise nested expectations, f1(f2(…fT(x))), in JAX."""

from nasajax import extend, metrics, penalties, plots, problems, sets
from nasajax._certify.diagnostics import Diagnostics, diagnose
from nasajax._certify.population import covariance, standard_errors
from nasajax._checkpoints.folder import CheckpointError
from nasajax._checkpoints.format_1 import upgrade_state
from nasajax._levels.averages import log_mean_exp
from nasajax._levels.level import Jacobian, check_jacobian, level, oracle, per_item
from nasajax._methods.linasa import linasa
from nasajax._methods.nasa import nasa
from nasajax._methods.nested_spider import nested_spider
from nasajax._methods.plug_in import plug_in
from nasajax._methods.scsc import scsc
from nasajax._methods.storm import storm
from nasajax._methods.tscgd import tscgd
from nasajax._run.health import Status
from nasajax._run.history import Snapshot
from nasajax._sampling.conditional import given, grouped
from nasajax._sampling.samplers import markov
from nasajax._sampling.streams import minibatch, stream
from nasajax._sampling.tables import split_batch
from nasajax._solve.solution import Solution, SolveError
from nasajax._solve.solver import solve
from nasajax._solve.transforms import as_optax, estimate_gradient
from nasajax._sweep.rates import RateStudy, rate_study
from nasajax._sweep.sweeps import sweep
from nasajax._sweep.tables import seed_interval, table
from nasajax.portfolios import Allocation, portfolio
from nasajax.sets._icg import icg

__version__ = "0.4.0"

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
    "covariance",
    "diagnose",
    "estimate_gradient",
    "extend",
    "given",
    "grouped",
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
    "standard_errors",
    "storm",
    "stream",
    "sweep",
    "table",
    "tscgd",
    "upgrade_state",
]
