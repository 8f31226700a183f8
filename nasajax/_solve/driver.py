"""Takes a checked call from its start to its `Solution`."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._certify import intervals
from nasajax._checkpoints.folder import Folder
from nasajax._jax import sharding, trees
from nasajax._jax.trees import Count, Scalar, Tree
from nasajax._run import loop as looping
from nasajax._run import stopping
from nasajax._run.health import Status
from nasajax._run.loop import Loop, Run, State
from nasajax._run.outputs import Answer
from nasajax._run.reviews import Reviewed, with_pauses
from nasajax._run.stopping import Certificate, Drive, Stage, Tolerance
from nasajax._solve.solution import Solution

_SECONDS_PER_PART = 0.25  # How often a plain call is back in Python, for the bar and for Ctrl-C.

_begin, _advance = jax.jit(looping.begin), jax.jit(looping.advance, donate_argnames="run")


def _solve(
    drive: Drive,
    resume: Callable[[Stage], Stage],
    loop: Loop,
    params: Tree,
    key: jax.Array,
    steps: Count,
    state: State | None,
    goal: Tolerance | None,
    quantile: Scalar | None,
) -> Solution:
    run = _begin(loop, params, steps, state)
    if goal is None:
        (run, reviewed), found = drive(resume(Stage(run, steps, None))), None
    else:
        first = resume(stopping.first_stage(loop, run))
        run, reviewed, found = stopping.until_stationary(drive, loop, first, key, goal)
    # The state goes round the compiled part, which would copy it.
    solution = _conclude(loop, params, run, reviewed, goal, found, quantile)
    return dataclasses.replace(solution, state=run.state)


@jax.jit
def in_one_go(loop: Loop, params: Tree, key: jax.Array, *rest: Any) -> Solution:
    def drive(stage: Stage) -> tuple[Run, Reviewed | None]:
        advance = functools.partial(looping.advance, loop, key)
        return with_pauses(advance, loop, key, stage.run, stage.until)

    return _solve(drive, lambda stage: stage, loop, params, key, *rest)


def in_parts(
    report: Callable[[int], object],
    folder: Folder | None,
    loop: Loop,
    params: Tree,
    key: jax.Array,
    *rest: Any,
) -> Solution:
    """The same as `in_one_go`, but back in Python every so often, to report and to save."""

    def resume(stage: Stage) -> Stage:
        if folder is None or not folder.saves:
            return stage
        stored = trees.with_keys(folder.read(folder.saves[-1], stage), stage)
        return sharding.placed_like(stored, stage)

    def drive(stage: Stage) -> tuple[Run, Reviewed | None]:
        return with_pauses(functools.partial(advance, stage), loop, key, stage.run, stage.until)

    def advance(stage: Stage, run: Run, stop: Count) -> Run:
        until, blocks = int(stop), 128 if loop.block == looping.MAX_BLOCK else 2
        # A review may yet rescue a failed run, which is then as it would be under `jit`.
        while (done := int(run.done)) < until and (run.healthy or loop.iteration.reviewers):
            end, began = min((done // loop.block + blocks) * loop.block, until), time.perf_counter()
            run = jax.block_until_ready(_advance(loop, key, run, np.int32(end)))
            for level in loop.iteration.levels:
                level.sampler.check()
            growth = min(_SECONDS_PER_PART / (time.perf_counter() - began), 16)
            blocks = max(1, int(blocks * growth))
            report(max(end, 0))
            if folder is not None and (folder.due or end == int(run.steps)):
                folder.write(max(folder.saves, default=0) + 1, stage._replace(run=run))
        return run

    return _solve(drive, resume, loop, params, key, *rest)


@jax.jit
def _conclude(
    loop: Loop,
    params: Tree,
    run: Run,
    reviewed: Reviewed | None,
    goal: Tolerance | None,
    found: Certificate | None,
    quantile: Scalar | None,
) -> Solution:
    def penalised(answer: Answer) -> Answer:
        penalty = loop.iteration.region.penalty(answer.params)
        return answer._replace(objective=answer.objective + penalty)

    def final(state: State) -> Answer:
        return penalised(loop.final(state))

    state, extras = run.state, {}
    own, fitted = reviewed or (loop.final(state), False)
    own = penalised(own)
    status, answer = state.health.status, own if found is None else penalised(found.answer)
    if goal is not None and found is not None:
        status = stopping.verdict(goal, found, status)
        extras = {name: getattr(found, name) for name in ("stationarity", "gap", "exact", "passes")}
        extras["check_draws"] = found.draws
    ok = status < Status.DIVERGED
    if quantile is not None and state.copies is not None:
        sides = intervals.interval(own[:2], jax.vmap(final)(state.copies)[:2], quantile, fitted)
        sides = _void(sides, ok & jnp.all(state.copies.health.status == Status.COMPLETED))
        extras["interval"], extras["objective_interval"] = zip(*sides, strict=True)

    taken = jnp.maximum(state.iterate.iteration - loop.iteration.warm_up, 0)
    marks = run.origin + loop.recorder.marks
    history = {**_void(run.history, marks <= taken), "step": marks}
    # A sweep may return nothing but `params`, and a failure must show there too.
    point, objective = _void((trees.cast(answer.params, params), answer.objective), ok)
    levels = loop.iteration.levels
    costs = levels.samples * loop.iteration.estimator.draws, levels.unbatched().samples
    fields: Any = point, objective, answer.gradient, status, taken, history, None, costs
    return Solution(*fields, **extras)


def _void(tree: Tree, keep: jax.Array) -> Tree:
    """NaN wherever `keep`, which covers the leading axes, is false."""

    def one(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.where(jnp.expand_dims(keep, range(keep.ndim, leaf.ndim)), leaf, jnp.nan)

    return jax.tree.map(one, tree)
