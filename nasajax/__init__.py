"""Minimise nested expectations, f1(f2(…fT(x))), in JAX."""

from nasajax import sets
from nasajax.health import Status
from nasajax.history import Snapshot
from nasajax.levels import Jacobian, check_jacobian, level, oracle
from nasajax.methods import linasa, nasa
from nasajax.samplers import markov, minibatch
from nasajax.solution import Solution, SolveError
from nasajax.solver import solve
from nasajax.steps import icg
from nasajax.sweeps import sweep
from nasajax import problems
from nasajax.diagnostics import diagnose
from nasajax.transforms import as_optax, estimate_gradient
