"""`tol` and `atol`: runs until they are met, by an exact finish or by tests on fresh samples."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify import tolerance
from nasajax._certify.finish import finish
from nasajax._certify.tolerance import Certificate, Tolerance
from nasajax._jax import trees
from nasajax._jax.loops import repeat, when
from nasajax._jax.trees import Count, Flag, Scalar
from nasajax._levels.survey import finite
from nasajax._run.findings import findings
from nasajax._run.health import Status
from nasajax._run.loop import Loop, Run
from nasajax._run.reviews import Reviewed, unreviewed

_FIRST_CHECK = 1024
_LEAST_PASSES = 1000


class Stage(NamedTuple):
    """A run on its way to step `until`. This is what is checkpointed."""

    run: Run
    until: Count
    draws: Count | None  # Those that its tests have taken so far.


Drive = Callable[[Stage], tuple[Run, Reviewed | None]]
# With the next stop, and whether the last is past.
_Search = tuple[Run, Reviewed | None, Certificate, Count, jax.Array]


@jax.jit
def first_stop(loop: Loop, goal: Tolerance, steps: Count) -> Count:
    levels = loop.iteration.levels
    first: Count = _FIRST_CHECK
    if finite(levels):
        half_pass = sum(levels.rows) // max(2 * levels.samples, 1)
        first = jnp.where(goal.early_finish, max(first, half_pass), steps)
    return jnp.minimum(first, steps).astype(jnp.int32)


def until_met(
    drive: Drive, loop: Loop, first: Stage, key: jax.Array, goal: Tolerance
) -> tuple[Run, Reviewed | None, Certificate]:
    steps = first.run.steps + 0  # A copy: `drive` uses up the run.
    if finite(loop.iteration.levels):
        run, reviewed = drive(first)
        subject = findings(loop, run, reviewed).subject(loop, key)
        return run, reviewed, finish(subject, goal, run.healthy, jnp.maximum(steps, _LEAST_PASSES))

    def going(carry: _Search) -> Flag:
        run, _, found, _, last = carry
        return run.healthy & ~last & ~found.met & ~found.runaway

    def stretch(carry: _Search) -> _Search:
        run, _, found, until, _ = carry
        run, reviewed = drive(Stage(run, until, found.draws))
        subject = findings(loop, run, reviewed).subject(loop, key)
        found = when(run.healthy, lambda found: tolerance.sampled(subject, goal, found), found)
        return run, reviewed, found, _next_stop(found, until, steps), until >= steps

    assert first.draws is not None
    blank = unreviewed(loop, first.run) if loop.iteration.reviewers else None
    found = Certificate.blank(trees.zeros(first.run.state.params))._replace(draws=first.draws)
    carry = first.run, blank, found, first.until, jnp.array(False)
    return repeat(going, stretch, carry)[:3]


@jax.jit
def _next_stop(found: Certificate, until: Scalar, steps: Scalar) -> Scalar:
    # The excess falls as one over the steps, which says when to look again.
    stop = jnp.maximum(until * jnp.clip(jnp.nan_to_num(found.shortfall), 2, 8), _FIRST_CHECK)
    return jnp.where(stop < steps, stop.astype(jnp.int32), steps)


def verdict(found: Certificate, status: jax.Array) -> jax.Array:
    met = jnp.where(found.met, Status.CONVERGED, Status.NOT_CONVERGED)
    # A full pass can meet a bad row that no sample did.
    met = jnp.where(jnp.isfinite(found.objective), met, Status.NON_FINITE)
    return jnp.where(status == Status.COMPLETED, met, status).astype(status.dtype)
