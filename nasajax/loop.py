"""The compiled loop: one scan body, run over blocks of steps whose randomness is drawn ahead."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax import _kernel, _trees, health
from nasajax._trees import Node, Scalar, Tree
from nasajax.health import Health, Status
from nasajax.history import Recorder, Snapshot
from nasajax.iteration import Inputs, Iterate, Iteration, commit, finite
from nasajax.outputs import Last

_MAX_BLOCK = 128
_BLOCK_WORK = 2**20


class State(NamedTuple):
    """Everything needed to resume a run. It holds only plain arrays."""

    iterate: Iterate
    health: Health
    kept: Tree  # The output rule's.

    @property
    def params(self) -> Tree:
        """The last good iterate."""
        return self.iterate.params


class Loop(Node):
    """An iteration, with its output rule and its recorder."""

    static = ("block",)

    def __init__(self, iteration: Iteration, output: Last, recorder: Recorder, work: int) -> None:
        self.iteration, self.output, self.recorder = iteration, output, recorder
        # The last block runs to its end, masked, so costly steps get short blocks.
        self.block = max(1, min(_MAX_BLOCK, _BLOCK_WORK // work))


def start(iteration: Iteration, output: Last, params: Tree) -> State:
    iterate = iteration.start(params)
    return State(iterate, health.start(iterate), output.start(iterate))


def snapshot(output: Last, iterate: Iterate, kept: Tree, inputs: Inputs) -> Snapshot:
    beta = inputs.beta if iterate.scale is None else iterate.scale.beta
    answer = output.answer(kept, iterate).params
    return Snapshot(iterate.params, answer, *iterate.estimate, inputs.tau, jnp.asarray(beta))


def _step(fixed: tuple[Loop, Scalar], carry: tuple[Iterate, Tree], row: Any) -> Any:
    """The scan body."""
    (loop, healthy), (old, kept), (inputs, prepared, wanted, due) = fixed, carry, row
    moved, inner = loop.iteration.move(old, inputs)
    new, sampled = loop.iteration.observe(old._replace(inner=inner), moved, inputs)

    good, counted = finite(new), wanted & healthy
    kept = _trees.select(good & counted, loop.output.update(kept, old, new, prepared), kept)
    new = commit(old, new, good, counted)
    entry = loop.recorder.entry(snapshot(loop.output, new, kept, inputs), due)
    return (new, kept), (jnp.where(good & counted, sampled.objective, 0), entry)


def advance(
    loop: Loop, state: State, history: Tree, key: jax.Array, origin: Scalar, steps: Scalar, span: Any
) -> tuple[State, Tree]:
    """Runs part of a call of `steps` steps, which began at step number `origin`.

    `span` bounds the part, counted from the start of the call. It is negative for the warm-up.
    """
    first, last = span
    recorder = loop.recorder

    def prepare(iteration: jax.Array) -> Any:
        inputs = loop.iteration.inputs(key, iteration)
        return inputs, loop.output.prepare(inputs)

    def block(index: jax.Array, carry: Any) -> Any:
        state, history = carry
        offsets = index * loop.block + jnp.arange(loop.block, dtype=jnp.int32)
        inputs, prepared = jax.vmap(prepare)(origin + loop.iteration.warm_up + offsets)
        wanted = (first <= offsets) & (offsets < last)
        valid = ~jnp.any(wanted & jnp.isnan(inputs.tau + (0 if inputs.beta is None else inputs.beta)))
        slots = jnp.where(wanted, recorder.slots(offsets + 1, steps), recorder.capacity)

        fixed = loop, valid & (state.health.status == Status.COMPLETED)
        rows = inputs, prepared, wanted, slots < recorder.capacity
        (new, kept), (heights, entries) = _kernel.scan(_step, fixed, (state.iterate, state.kept), rows)

        judged = health.judge(state.health, new, heights.sum() / wanted.sum(), index < 0, valid)
        sound = _trees.select(judged.status == Status.DIVERGED, state, State(new, judged, kept))
        history = jax.tree.map(lambda h, e: h.at[slots].set(e, mode="drop"), history, entries)
        return sound._replace(health=judged), history

    # Blocks are aligned with the end of the warm-up, where health takes its reference.
    return jax.lax.fori_loop(first // loop.block, -(-last // loop.block), block, (state, history))
