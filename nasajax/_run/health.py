"""Tells a run that has failed from one that is only noisy."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._core.guard import PATIENCE
from nasajax._core.iteration import Iterate
from nasajax._jax import trees
from nasajax._jax.trees import Scalar

_SKIPPED_SHARE = 0.01  # Dropping more samples than this would bias the answer.
_GROWTH = 1e3
_RUNAWAY = 1e12


class Status(enum.IntEnum):
    """How a run ended. `Solution.status` holds one of these as an array."""

    COMPLETED = 0  # It took all its steps.
    CONVERGED = 1  # It met `tol`.
    NOT_CONVERGED = 2  # It took all its steps without meeting `tol`.
    DIVERGED = 3
    NON_FINITE = 4
    BAD_SETTING = 5  # A traced or scheduled setting was out of range, or the set was empty.
    BAD_INDEX = 6  # A per-item level was asked for an item that it does not have.
    BAD_DOMAIN = 7  # A level's `domain` changes its input at the answer.
    UNBOUNDED = 8  # F falls without end.


class Health(NamedTuple):
    """The status, and the scales at the end of the warm-up against which growth is judged."""

    status: jax.Array
    objective: jax.Array
    slope: jax.Array  # |z|².
    size: jax.Array  # |x|².


def _measure(status: jax.Array, state: Iterate) -> Health:
    _, objective, z = state.estimate
    return Health(status.astype(jnp.int32), objective, trees.square(z), trees.square(state.params))


def start(state: Iterate) -> Health:
    feasible = ~jnp.isnan(trees.square(state.params))
    return _measure(jnp.where(feasible, Status.COMPLETED, Status.BAD_SETTING), state)


def judge(
    first: Health, state: Iterate, height: Scalar, warm: jax.Array, valid: jax.Array, adapted: bool
) -> Health:
    """Returns the health after a block of steps, whose sampled objective averaged `height`."""
    now = _measure(first.status, state)
    # Leaving a saddle multiplies the gradient and x too, but then the objective falls.
    # One rare sample can do all three, and where beta is adapted the run comes back.
    climbed = (height - first.objective > _GROWTH * jnp.abs(first.objective)) & (not adapted)
    limit = jnp.where(climbed, _GROWTH**2, _RUNAWAY**2) * first.slope
    diverged = ~warm & (now.slope > limit) & (limit > 0) & (now.size > 100 * first.size)
    broken = (state.streak >= PATIENCE) | (
        state.skipped > PATIENCE + _SKIPPED_SHARE * state.iteration
    )
    strayed = state.strayed is not None and state.strayed
    status = jnp.select(
        [first.status != Status.COMPLETED, strayed, diverged, broken, ~valid],
        [first.status, Status.BAD_INDEX, Status.DIVERGED, Status.NON_FINITE, Status.BAD_SETTING],
    )
    return trees.select(warm, now, first)._replace(status=status.astype(jnp.int32))
