"""`solve`: checks a call, and drives the compiled loop."""

import dataclasses
import functools
import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from nasajax import _inputs, _trees
from nasajax import loop as looping
from nasajax._trees import Scalar, Tree
from nasajax.health import Status
from nasajax.history import Record, Recorder, Snapshot
from nasajax.iteration import Iteration
from nasajax.loop import Loop, State
from nasajax.methods import Method, linasa
from nasajax.outputs import Last, output_rule
from nasajax.solution import ADVICE, SettingError, Solution, SolveError
from nasajax.tuning import WARM_UP

_SECONDS_PER_PART = 0.25  # How often a plain call is back in Python, for the bar and for Ctrl-C.
_FIRST_PART_BLOCKS = 128
_PROGRESS_DELAY = 2.0


def solve(
    levels: Any,
    params: Tree,
    key: jax.Array,
    steps: int,
    *,
    method: Method | None = None,
    constraint: Any = None,
    optimizer: Any = None,
    output: str = "average",
    record: Record = "objective",
    every: int | None = None,
    state: State | None = None,
    progress: bool = True,
) -> Solution:
    """Minimises the nested expectation that `levels` describe.

    Args:
      levels: a list, innermost first, of `level(...)` or of functions `(params, y, key) -> (G, J)`.
      params: the start, an array or a pytree. One outside the constraint is projected.
      key: a JAX random key.
      steps: how many steps to take, after 16 of warm-up that hold x still.
      method: `linasa(...)`, the default, or `nasa(...)`.
      constraint: a set from `nasajax.sets`, any object with `.project` or `.lmo`, or a pytree
        of those with None for free parts.
      optimizer: an Optax optimizer, to take the steps from z in place of the proximal rule.
      output: "average", weighted toward later steps; "last"; or the theorems' "random" iterate.
      record: the fields of `Snapshot` to keep in the history, or a function of a `Snapshot`.
      every: the steps between entries of the history. By default there are up to 100 entries.
      state: an earlier solution's, to take `steps` more steps. With the same other arguments,
        the result is that of one unbroken run.
      progress: whether a plain call that lasts over two seconds shows a bar.

    Raises:
      SolveError: if the run diverges or turns non-finite. Under `jit`, `vmap` or `sweep` nothing
        can be raised, so `status` says so, and `params` is NaN.
    """
    params, key = _inputs.parameters(params), _inputs.random_key(key)
    whole: Scalar = (
        jnp.asarray(steps, jnp.int32) if _trees.traced(steps) else np.int32(_inputs.count(steps, "steps", 0))
    )
    iteration = Iteration(
        levels,
        params,
        linasa() if method is None else method,
        warm_up=WARM_UP,
        constraint=constraint,
        optimizer=optimizer,
        steps=whole,
    )
    rule = output_rule(output)
    recorder = Recorder(record, every, whole, lambda: _example.eval_shape(iteration, rule, params))
    recorder.every = (jnp if _trees.traced(steps) else np).int32(recorder.every)
    loop = Loop(iteration, rule, recorder, iteration.chain.work + 8 * _trees.size(params))
    if state is not None:
        state = _resumable(state, _start.eval_shape(iteration, rule, params), whole)

    # Under `jit` even a constant is traced, once it has been through JAX.
    if _trees.traced(loop, params, key, state, jax.device_put(whole)):
        solution = _whole(loop, params, key, whole, state)
    else:
        solution = _in_parts(jax.device_put(loop), params, key, whole, state, progress)
    length = recorder.length(whole)
    if length < recorder.capacity:
        history = jax.tree.map(lambda entries: entries[:length], solution.history)
        solution = dataclasses.replace(solution, history=history)
    if not _trees.traced(solution):
        _report(solution)
    return solution


_start = jax.jit(looping.start)


@jax.jit
def _example(iteration: Iteration, rule: Last, params: Tree) -> Snapshot:
    state = _start(iteration, rule, params)
    return looping.snapshot(rule, state.iterate, state.kept, iteration.inputs(jax.random.key(0), state.iterate.iteration))


@jax.jit
def _begin(loop: Loop, params: Tree, state: State | None) -> tuple[State, Tree, Scalar, Scalar]:
    """Returns the state, a blank history, the steps already taken, and the warm-up still owed."""
    history = loop.recorder.blank(_example(loop.iteration, loop.output, params))
    if state is None:
        return _start(loop.iteration, loop.output, params), history, jnp.int32(0), jnp.int32(-WARM_UP)
    # A failed run may carry on, presumably with other settings.
    state = state._replace(health=state.health._replace(status=jnp.int32(Status.COMPLETED)))
    taken = state.iterate.iteration - WARM_UP
    return state, history, jnp.maximum(taken, 0), jnp.minimum(taken, 0)


_advance = jax.jit(looping.advance)


@jax.jit
def _finish(
    loop: Loop, params: Tree, state: State, history: Tree, origin: Scalar, steps: Scalar
) -> Solution:
    iterate, status = state.iterate, state.health.status
    answer = loop.output.answer(state.kept, iterate)
    point = _trees.cast(loop.iteration.step.tidy(answer.params, iterate.inner), params)
    taken = jnp.maximum(iterate.iteration - WARM_UP, 0)
    marks = origin + loop.recorder.marks(steps)

    def void(tree: Tree, keep: jax.Array) -> Tree:
        def one(leaf: jax.Array) -> jax.Array:
            mask = jnp.expand_dims(keep, range(keep.ndim, leaf.ndim))
            return jnp.where(mask, leaf, jnp.nan) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

        return jax.tree.map(one, tree)

    # A sweep may return nothing but `params`, and a failure must show there too.
    point, objective = void((point, answer.objective), status < Status.DIVERGED)
    history = {**void(history, marks <= taken), "step": marks}
    return Solution(
        point, objective, answer.gradient, status, taken, history, state, loop.iteration.chain.samples
    )


@jax.jit
def _whole(loop: Loop, params: Tree, key: jax.Array, steps: Scalar, state: State | None) -> Solution:
    state, history, origin, first = _begin(loop, params, state)
    state, history = looping.advance(loop, state, history, key, origin, steps, (first, steps))
    return _finish(loop, params, state, history, origin, steps)


def _in_parts(
    loop: Loop, params: Tree, key: jax.Array, steps: Scalar, state: State | None, progress: bool
) -> Solution:
    """`_whole`, returning to Python between parts."""
    state, history, origin, first = _begin(loop, params, state)
    done, blocks = int(first), _FIRST_PART_BLOCKS if loop.block > 1 else 1
    bar = functools.partial(tqdm, total=int(steps), unit="step", unit_scale=True, leave=False)
    shown = None
    try:
        while done < steps and state.health.status == Status.COMPLETED:
            end, began = min(done + blocks * loop.block, int(steps)), time.perf_counter()
            span = np.int32(done), np.int32(end)
            state, history = jax.block_until_ready(_advance(loop, state, history, key, origin, steps, span))
            speedup = _SECONDS_PER_PART / (time.perf_counter() - began)
            done, blocks = end, max(1, int(blocks * min(speedup, 16)))
            if progress and done < steps:
                shown = shown or bar(delay=_PROGRESS_DELAY)
                shown.update(max(done, 0) - shown.n)
    finally:
        if shown is not None:
            shown.close()
    return _finish(loop, params, state, history, origin, steps)


def _resumable(state: Any, expected: State, steps: Scalar) -> State:
    if not isinstance(state, State):
        raise TypeError(f"state must be a solution's .state, not a {type(state).__name__}.")
    if _trees.describe(state) != _trees.describe(expected):
        raise ValueError(
            "state comes from a different problem. Resume with the same levels, shapes of params, "
            "constraint, optimizer and output, and with beta set or unset as it was."
        )
    if not _trees.traced(state, steps):
        _inputs.count(int(state.iterate.iteration) + int(steps), "steps, with those taken,", 0)
    return _trees.cast(state, expected)


def _report(solution: Solution) -> None:
    status = Status(int(solution.status))
    if status >= Status.DIVERGED:
        what = {
            Status.DIVERGED: "diverged",
            Status.NON_FINITE: "turned non-finite",
            Status.BAD_SETTING: "met a bad setting",
        }[status]
        raise (SettingError if status == Status.BAD_SETTING else SolveError)(
            f"The run {what} at step {solution.steps}. {ADVICE[status]} "
            "Its last good state is this error's .solution.state.",
            solution,
        )
    if solution.skipped:
        warnings.warn(
            f"{solution.skipped} of the steps met NaN or infinity and were skipped.",
            RuntimeWarning,
            stacklevel=3,
        )
