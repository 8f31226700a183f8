"""The schedule: a step's tau and beta."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax._curvature.low_rank import Euclidean


class Clock(NamedTuple):
    """Where a run stands. Before step 0 it holds x still, and may then move x for a while."""

    iteration: jax.Array  # The iterations before this one, of every kind.
    age: jax.Array  # The moves of x before this one; negative while x is held.
    step: jax.Array  # The step's number, which schedules read; negative before step 0.
    tau: Any
    beta: Any  # None until `AdaptBeta` has steered it.
    metric: Euclidean = Euclidean()  # Of the proximal term.
    shortened: Any = 1  # By what factor `Trust` cut the last move.


def default_tau(age: jax.Array, delay: int) -> jax.Array:
    """Decays faster than k^-1/2, so that the bias, of order tau, falls below the noise.

    Estimates that trail x by `delay` averages would then be too slow to follow it.
    """
    return 0.7 * (1 + jnp.maximum(age, 0).astype(float) / 30) ** (-0.5 if delay else -0.8)
