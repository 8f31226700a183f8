"""Takes a checked call from its start to its `Outcome`."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nasajax._checkpoints.folder import Folder
from nasajax._jax import sharding, trees
from nasajax._jax.trees import Count, Scalar, Tree
from nasajax._run import loop as looping
from nasajax._run import stopping
from nasajax._run.loop import Loop, Run, State
from nasajax._run.reviews import Reviewed, with_pauses
from nasajax._run.stopping import Drive, Stage, Tolerance
from nasajax._solve.outcome import Outcome, conclude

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
) -> Outcome:
    run = _begin(loop, params, steps, state)
    if goal is None:
        (run, reviewed), found = drive(resume(Stage(run, steps, None))), None
    else:
        first = resume(Stage(run, stopping.first_stop(loop, goal, steps), np.int32(0)))
        run, reviewed, found = stopping.until_met(drive, loop, first, key, goal)
    # The state goes round the compiled part, which would copy it.
    outcome = conclude(loop, params, key, run, reviewed, found, quantile)
    return outcome._replace(solution=dataclasses.replace(outcome.solution, state=run.state))


@jax.jit
def in_one_go(loop: Loop, params: Tree, key: jax.Array, *rest: Any) -> Outcome:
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
) -> Outcome:
    """The same as `in_one_go`, but back in Python every so often, to report and to save."""

    def resume(stage: Stage) -> Stage:
        if folder is None or not folder.saves:
            return stage
        stored = trees.with_keys(folder.read(folder.saves[-1], stage), stage)
        until = np.int32(max(int(stored.until), int(stage.until)))  # Format 1 stopped at 0 too.
        return sharding.placed_like(stored._replace(until=until), stage)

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
