"""Turns a finished run into its `Solution`: the status, the intervals, and how good it is."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._certify import bootstrap, intervals, quality
from nasajax._certify.subject import Subject
from nasajax._certify.tolerance import Certificate
from nasajax._curvature.descent import DENSE
from nasajax._curvature.model import Point
from nasajax._jax import trees
from nasajax._jax.deferred import Deferred
from nasajax._jax.trees import Flag, Scalar, Tree
from nasajax._levels import nesting
from nasajax._levels.replay import Replay, repeatable
from nasajax._levels.survey import finite
from nasajax._run import stopping
from nasajax._run.findings import Findings, findings
from nasajax._run.health import Status
from nasajax._run.loop import Loop, Run, State
from nasajax._run.reviews import Reviewed, unreviewed
from nasajax._solve.solution import Costs, Solution


class Outcome(NamedTuple):
    solution: Solution  # Without a tolerance, it is not yet `judged`.
    findings: Findings
    clamped: jax.Array  # A level whose `domain` is known to change its input at the answer; or 0.
    near_limit: Flag  # Whether one may, for all that is known.


@jax.jit
def conclude(
    loop: Loop,
    params: Tree,
    key: jax.Array,
    run: Run,
    reviewed: Reviewed | None,
    found: Certificate | None,
    quantile: Scalar | None,
) -> Outcome:
    state, levels, own = run.state, loop.iteration.levels, findings(loop, run, reviewed)
    reviewed = reviewed or unreviewed(loop, run)
    (x, objective, gradient), status = reviewed.answer, state.health.status
    objective += loop.iteration.region.penalty(x)
    clamped, runaway, checked = reviewed.clamped, reviewed.runaway, reviewed.fitted
    extras: dict[str, Any] = {"excess": jnp.nan * objective, "settled": jnp.array(False)}
    if found is not None:
        x, objective, gradient = found[:3]
        runaway = jnp.where(run.healthy, found.runaway, runaway)
        status, clamped = stopping.verdict(found, status), found.clamped
        names = "excess", "settled", "stationarity", "gap", "passes"
        extras = {name: getattr(found, name) for name in names}
        extras |= {"exact": finite(levels) & (clamped == 0), "check_draws": found.draws}
    faults = [runaway, status >= Status.DIVERGED, clamped > 0]
    status = jnp.select(faults, [Status.UNBOUNDED, status, Status.BAD_DOMAIN], status)
    ok = status < Status.DIVERGED
    if quantile is not None:
        sides = _void(_sides(loop, own.subject(loop, key), state, reviewed, x, quantile), ok)
        extras["interval"], extras["objective_interval"] = zip(*sides, strict=True)
    extras["excess"] = jnp.where(ok, extras["excess"], jnp.where(runaway, jnp.inf, jnp.nan))
    extras["settled"] &= ok

    taken = jnp.maximum(state.iterate.iteration - loop.iteration.warm_up, 0)
    marks = run.origin + loop.recorder.marks
    history = {**_void(run.history, marks <= taken), "step": marks}
    # A sweep may return nothing but `params`, and a failure must show there too.
    point, objective = _void((trees.cast(x, params), objective), ok)
    extras |= {"gradient": gradient, "history": history, "state": None, "costs": _costs(loop)}
    solution = Solution(point, objective, status=status.astype(jnp.int32), steps=taken, **extras)
    near = ~(checked | (found is not None)) & _near_limit(loop, state)
    return Outcome(solution, own._replace(x=x), clamped, near)


def _costs(loop: Loop) -> Costs:
    levels, draws = loop.iteration.levels, loop.iteration.estimator.draws
    nests = tuple((i, one.batch * draws, one.costs) for i, one in nesting.nests(levels).items())
    fitted = not loop.output.on_path and any(one.fits for one in loop.iteration.reviewers)
    return Costs(levels.samples * draws, levels.unbatched().samples, nests, fitted)


def _near_limit(loop: Loop, state: State) -> jax.Array:
    """Whether a running estimate is within a factor of two of a `domain`'s limit."""
    levels, w = loop.iteration.levels, state.iterate.estimate.w
    if not repeatable(levels):
        return jnp.array(False)
    tiny = jax.tree.map(lambda a: jnp.where(a == 0, jnp.finfo(a.dtype).tiny, 0), w)
    sides = trees.sub(trees.scale(0.5, w), tiny), trees.add(trees.scale(2, w), tiny)
    return levels.clamped(sides[0]) + levels.clamped(sides[1]) > 0


def _sides(
    loop: Loop, subject: Subject, state: State, reviewed: Reviewed, x: Tree, quantile: Scalar
) -> Tree:
    def penalised(answer: Tree) -> tuple[Tree, jax.Array]:
        return answer.params, answer.objective + subject.region.penalty(answer.params)

    answer = penalised(reviewed.answer)
    if state.copies is not None:
        copies = jax.vmap(lambda copy: penalised(loop.final(copy)))(state.copies)
        sides = bootstrap.interval(answer, copies, quantile, reviewed.fitted)
        return _void(sides, jnp.all(state.copies.health.status == Status.COMPLETED))

    steps = state.iterate.iteration
    if nesting.unallotted(subject.levels):  # The run's own samples are no fit's.
        steps = subject.drawn.astype(steps.dtype)
        subject = subject.replace(levels=nesting.piloted(subject.levels, x, subject.key, steps))
    past = Replay(subject.levels, subject.key, loop.iteration.estimator.draws, steps)
    fit = None
    if subject.model is not None and not loop.output.on_path:
        height = jnp.where(reviewed.fitted, answer[1], jnp.nan)
        gradient = ravel_pytree(reviewed.answer.gradient)[0] + 0 * height
        fit = Point(subject.flat, (), gradient, height, reviewed.clamped)
    (lower, least), (upper, most) = intervals.sandwich(subject, past, fit, quantile)
    return (jax.tree.map(jnp.minimum, lower, x), least), (jax.tree.map(jnp.maximum, upper, x), most)


def judged(solution: Solution, subject: Subject, by_optimizer: bool) -> Solution:
    """With its objective, excess and `settled` to be found when they are asked for."""
    if solution.exact is not None or not repeatable(subject.levels):
        return solution
    unpiloted = nesting.unallotted(subject.levels).values()
    if any(nest.coupled or nest.depth > 1 or trees.size(subject.x) > DENSE for nest in unpiloted):
        return solution  # That would cost more than the run did.
    status, running = solution.status, (solution.objective, solution.skipped)
    solution = solution._with(
        objective=Deferred(lambda: final_objective(subject, status, *running))
    )
    if by_optimizer and trees.size(subject.x) > DENSE:
        return solution
    both = Deferred(lambda: final_quality(subject, status))
    return solution._with(
        excess=Deferred(lambda: both.value.excess), settled=Deferred(lambda: both.value.settled)
    )


@jax.jit
def final_objective(
    subject: Subject, status: jax.Array, running: jax.Array, skipped: jax.Array
) -> jax.Array:
    value = quality.objective(subject)[0]
    # Samples that are not finite spoil a pass, but the run's own estimate has left them out.
    value = jnp.where(jnp.isfinite(value) | (skipped == 0), value, running)
    return _void(value, status < Status.DIVERGED)


@jax.jit
def final_quality(subject: Subject, status: jax.Array) -> quality.Quality:
    (excess, settled), ok = quality.quality(subject), status < Status.DIVERGED
    failed = jnp.where(status == Status.UNBOUNDED, jnp.inf, jnp.nan)
    return quality.Quality(jnp.where(ok, excess, failed), settled & ok)


def _void(tree: Tree, keep: jax.Array) -> Tree:
    """NaN wherever `keep`, which covers the leading axes, is false."""

    def one(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.where(jnp.expand_dims(keep, range(keep.ndim, leaf.ndim)), leaf, jnp.nan)

    return jax.tree.map(one, tree)
