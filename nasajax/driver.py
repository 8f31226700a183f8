"""Takes a checked call from its start to its `Solution`."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nasajax import _trees, intervals, stopping
from nasajax import loop as looping
from nasajax._trees import Scalar, Tree
from nasajax.health import Status
from nasajax.loop import Loop, Run, State
from nasajax.outputs import Answer
from nasajax.solution import Solution
from nasajax.stopping import Certificate, Tolerance

_SECONDS_PER_PART = 0.25  # How often a plain call is back in Python, for the bar and for Ctrl-C.

_begin, _advance = jax.jit(looping.begin), jax.jit(looping.advance, donate_argnames="run")


def _solve(
    advance: Callable[..., Run],
    loop: Loop,
    params: Tree,
    key: jax.Array,
    steps: Scalar,
    state: State | None,
    goal: Tolerance | None,
    quantile: Scalar | None,
) -> Solution:
    run, found = _begin(loop, params, steps, state), None
    drive = functools.partial(advance, loop, key)
    if goal is None:
        run = drive(run, steps)
    else:
        run, found = stopping.until_stationary(drive, loop, run, key, steps, goal)
    # The state goes round the compiled part, which would copy it.
    return dataclasses.replace(_conclude(loop, params, run, goal, found, quantile), state=run.state)


in_one_go = jax.jit(functools.partial(_solve, jax.jit(looping.advance)))


def in_parts(report: Callable[[int], Any], *call: Any) -> Solution:
    """The same as `in_one_go`, but back in Python every so often, to report the steps done."""

    def advance(loop: Loop, key: jax.Array, run: Run, until: Scalar) -> Run:
        blocks, until = 128 if loop.block == looping.MAX_BLOCK else 2, int(until)
        while (done := int(run.done)) < until and run.healthy:
            end, began = min((done // loop.block + blocks) * loop.block, until), time.perf_counter()
            run = jax.block_until_ready(_advance(loop, key, run, np.int32(end)))
            blocks = max(
                1, int(blocks * min(_SECONDS_PER_PART / (time.perf_counter() - began), 16))
            )
            report(max(end, 0))
        return run

    return _solve(advance, *call)


@jax.jit
def _conclude(
    loop: Loop,
    params: Tree,
    run: Run,
    goal: Tolerance | None,
    found: Certificate | None,
    quantile: Any,
) -> Any:
    def penalised(answer: Answer) -> Answer:
        penalty = loop.iteration.step.finder.penalty(answer.params)
        return answer._replace(objective=answer.objective + penalty)

    def final(state: State) -> Any:
        return penalised(loop.output.final(loop.iteration, state.kept, state.iterate))

    state, extras = run.state, {}
    status, answer = state.health.status, final(state) if found is None else penalised(found.answer)
    if goal is not None and found is not None:
        status = stopping.verdict(goal, found, status)
        extras = {name: getattr(found, name) for name in ("stationarity", "gap", "exact", "passes")}
        extras["check_draws"] = found.draws
    ok = status < Status.DIVERGED
    if state.copies is not None:
        sides = intervals.interval(final(state)[:2], jax.vmap(final)(state.copies)[:2], quantile)
        sides = _void(sides, ok & jnp.all(state.copies.health.status == Status.COMPLETED))
        extras["interval"], extras["objective_interval"] = zip(*sides, strict=True)

    taken = jnp.maximum(loop.iteration.taken(state.iterate), 0)
    marks = run.origin + loop.recorder.marks
    history = {**_void(run.history, marks <= taken), "step": marks}
    # A sweep may return nothing but `params`, and a failure must show there too.
    point, objective = _void((_trees.cast(answer.params, params), answer.objective), ok)
    chain = loop.iteration.chain
    costs = chain.samples * loop.iteration.estimator.draws, chain.unbatched().samples
    fields: Any = point, objective, answer.gradient, status, taken, history, None, costs
    return Solution(*fields, **extras)


def _void(tree: Tree, keep: jax.Array) -> Tree:
    """NaN wherever `keep`, which covers the leading axes, is false."""

    def one(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return jnp.where(jnp.expand_dims(keep, range(keep.ndim, leaf.ndim)), leaf, jnp.nan)

    return jax.tree.map(one, tree)
