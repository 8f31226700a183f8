"""Minimise nested expectations, f1(f2(…fT(x))), in JAX."""

from nasajax import plots, problems, sets
from nasajax.diagnostics import Diagnostics, diagnose
from nasajax.health import Status
from nasajax.history import Snapshot
from nasajax.levels import Jacobian, check_jacobian, level, oracle
from nasajax.methods import linasa, nasa, plug_in
from nasajax.portfolios import Allocation, portfolio
from nasajax.rates import RateStudy, rate_study
from nasajax.samplers import markov, minibatch
from nasajax.solution import Solution, SolveError
from nasajax.solver import solve
from nasajax.steps import icg
from nasajax.sweeps import sweep
from nasajax.tables import seed_interval, table
from nasajax.transforms import as_optax, estimate_gradient

__all__ = [
    "Allocation",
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
    "markov",
    "minibatch",
    "nasa",
    "oracle",
    "plots",
    "plug_in",
    "portfolio",
    "problems",
    "rate_study",
    "seed_interval",
    "sets",
    "solve",
    "sweep",
    "table",
]
