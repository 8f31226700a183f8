"""`tol`: runs until stationarity is shown, by an exact finish or by fresh samples."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify import finish
from nasajax._certify.stationarity import gap, stationarity
from nasajax._jax import trees
from nasajax._jax.loops import repeat, when
from nasajax._jax.node import Node
from nasajax._jax.trees import Count, Scalar
from nasajax._levels import expectation
from nasajax._run.health import Status
from nasajax._run.loop import Loop, Run
from nasajax._run.outputs import Answer
from nasajax._run.reviews import Reviewed
from nasajax.sets._base import Set

_FIRST_CHECK = 1024
_GROUPS = 8
_MARGIN = 1.5
_LEAST_EVALUATIONS = 1000


class Certificate(NamedTuple):
    """What is known of the answer's stationarity."""

    answer: Answer
    stationarity: jax.Array  # Relative to the start's; an upper bound unless exact.
    gap: jax.Array
    exact: jax.Array
    draws: jax.Array  # Those that the checks took, of each level.
    passes: jax.Array


class Stage(NamedTuple):
    """A run on its way to step `until`, and what is known so far. This is what is checkpointed."""

    run: Run
    until: Count
    found: Certificate | None


Drive = Callable[[Stage], tuple[Run, Reviewed | None]]
# With the next stop, and whether the last is past.
_Search = tuple[Run, Reviewed | None, Certificate, Count, jax.Array]


class Tolerance(Node):
    def __init__(self, tol: Scalar, early_finish: bool) -> None:
        """With `early_finish`, a run on tables goes to the finish after about half a pass."""
        self.tol, self.early_finish = tol, early_finish


def first_stage(loop: Loop, run: Run) -> Stage:
    return Stage(run, jnp.int32(0), _blank(loop, run))


def until_stationary(
    drive: Drive, loop: Loop, first: Stage, key: jax.Array, goal: Tolerance
) -> tuple[Run, Reviewed | None, Certificate]:
    """Has `drive` take ever longer stages, until the tolerance is met."""
    levels, steps = loop.iteration.levels, first.run.steps + 0  # A copy: `drive` uses up the run.

    def going(carry: _Search) -> Scalar:
        run, _, found, _, last = carry
        return run.healthy & ~last & ~found.exact & ~(found.stationarity <= goal.tol)

    def stretch(carry: _Search) -> _Search:
        run, _, found, until, _ = carry
        run, reviewed = drive(Stage(run, until, found))
        run, found = _take_stock(loop, run, reviewed, key, found)
        # A warm-up alone is no run to check, unless it is all that was asked for.
        due = run.healthy & ~found.exact & ((until > 0) | (steps == 0))
        found = when(due, lambda found: _sample(loop, run, key, found), found)
        return run, reviewed, found, _next_stop(loop, goal, found, until, steps), until >= steps

    assert first.found is not None
    blank = Reviewed(first.found.answer, jnp.array(False)) if loop.iteration.reviewers else None
    carry = first.run, blank, first.found, first.until, jnp.array(False)
    run, reviewed, found, _, _ = repeat(going, stretch, carry)
    if not levels.finite:
        return run, reviewed, found

    target, limit = goal.tol * run.state.reference, jnp.maximum(steps, _LEAST_EVALUATIONS)
    progress = repeat(
        lambda progress: run.healthy & found.exact & _unfinished(progress, target, limit),
        lambda progress: _round(levels, loop.iteration.region, progress, target),
        _begin_finish(loop, run, found),
    )
    return run, reviewed, _end_finish(loop.iteration.region, run, found, progress)


_unfinished, _round = jax.jit(finish.unfinished), jax.jit(finish.one_round)


def _ratio(measure: jax.Array, run: Run) -> jax.Array:
    return jnp.where(measure == 0, 0, measure / run.state.reference).astype(
        run.state.reference.dtype
    )


@jax.jit
def _blank(loop: Loop, run: Run) -> Certificate:
    answer = loop.output.answer(run.state.kept, run.state.iterate)
    unknown = jnp.full_like(run.state.reference, jnp.inf)
    return Certificate(answer, unknown, unknown, jnp.array(False), jnp.int32(0), jnp.float32(0))


@jax.jit
def _take_stock(
    loop: Loop, run: Run, reviewed: Reviewed | None, key: jax.Array, found: Certificate
) -> tuple[Run, Certificate]:
    """Sets the reference on first sight of the gradient, and finds whether passes can be exact."""
    state, levels = run.state, loop.iteration.levels
    x, (values, _, z) = state.params, state.iterate.estimate
    first = stationarity(loop.iteration.region, x, z).astype(state.reference.dtype)
    state = state._replace(reference=jnp.where(state.reference > 0, state.reference, first))
    exact = levels.finite and (run.done >= jnp.minimum(1, run.steps)) & expectation.rowwise(
        levels, x, values, key
    )
    answer = loop.final(state) if reviewed is None else reviewed.answer
    return run._replace(state=state), found._replace(answer=answer, exact=jnp.asarray(exact))


@jax.jit
def _next_stop(
    loop: Loop, goal: Tolerance, found: Certificate, until: Scalar, steps: Scalar
) -> Scalar:
    levels = loop.iteration.levels
    first: Scalar = _FIRST_CHECK
    if levels.finite:
        half_pass = sum(levels.rows) // max(2 * levels.samples, 1)
        first = jnp.where(goal.early_finish, max(first, half_pass), steps)
    # Sampling error falls as the root of the steps, which says when to look again.
    growth = jnp.clip(jnp.nan_to_num((found.stationarity / goal.tol) ** 2), 2, 8)
    stop = jnp.maximum(until * growth, first)
    return jnp.where(stop < steps, stop.astype(jnp.int32), steps)


@jax.jit
def _sample(loop: Loop, run: Run, key: jax.Array, found: Certificate) -> Certificate:
    """Bounds the stationarity from fresh samples, about half as many as the run has drawn."""
    levels, x = loop.iteration.levels.unbatched(), found.answer.params
    draws = (run.origin + run.done) // (2 * _GROUPS) + 16
    keys = jax.random.split(jax.random.fold_in(key, run.origin + run.done), _GROUPS)
    objectives, gradients = jax.lax.map(
        lambda key: expectation.sampled(levels, x, key, draws), keys
    )
    gradient = trees.mean(gradients)

    # Each group's deviation, scaled to the mean's error, is a plausible error of the mean.
    errors = trees.scale(_MARGIN / (_GROUPS - 1) ** 0.5, trees.sub(gradients, gradient))
    plausible = jax.tree.map(lambda g, e: g + jnp.concatenate([e, -e]), gradient, errors)
    bound = jax.lax.map(lambda g: stationarity(loop.iteration.region, x, g), plausible).max()
    return found._replace(
        answer=Answer(x, objectives.mean(), gradient),
        stationarity=_ratio(bound, run),
        gap=(bound if loop.iteration.region.bounded else jnp.inf * jnp.ones_like(bound)).astype(
            found.gap.dtype
        ),
        draws=found.draws + _GROUPS * draws,
    )


@jax.jit
def _begin_finish(loop: Loop, run: Run, found: Certificate) -> finish.Progress:
    x, _, gradient = found.answer
    # A first step of a thousandth of x. From then on curvature sets it.
    step = 1e-3 * jnp.sqrt(trees.square(x) / trees.square(gradient))
    return finish.start(
        loop.iteration.levels, x, gradient, jnp.where((step > 0) & (step < jnp.inf), step, 1e-3)
    )


@jax.jit
def _end_finish(
    region: Set, run: Run, found: Certificate, progress: finish.Progress
) -> Certificate:
    x, objective, gradient, measure = progress.best
    left = gap(region, x, gradient).astype(found.gap.dtype)
    exact = Certificate(
        Answer(x, objective - region.penalty(x), gradient),
        _ratio(measure, run),
        left,
        found.exact,
        found.draws,
        progress.passes,
    )
    return trees.select(found.exact, exact, found)


def verdict(goal: Tolerance, found: Certificate, status: jax.Array) -> jax.Array:
    met = jnp.where(found.stationarity <= goal.tol, Status.CONVERGED, Status.NOT_CONVERGED)
    # A full pass can meet a bad row that no sample did.
    met = jnp.where(jnp.isfinite(found.answer.objective), met, Status.NON_FINITE)
    return jnp.where(status == Status.COMPLETED, met, status).astype(status.dtype)
