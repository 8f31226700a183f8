"""The compiled loop: one scan body, run over blocks of steps whose randomness is drawn ahead."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._certify import bootstrap
from nasajax._core.guard import commit, finite, tables, with_values
from nasajax._core.iteration import Inputs, Iterate, Iteration
from nasajax._core.schedule import Clock
from nasajax._jax import fusion, sharding, trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Count, Flag, Scalar, Tree
from nasajax._run import health
from nasajax._run.health import Health, Status
from nasajax._run.history import Recorder, Snapshot
from nasajax._run.outputs import Answer, Last

MAX_BLOCK = 128
_BLOCK_WORK = 2**20


class State(NamedTuple):
    """Everything needed to resume a run. It holds only plain arrays."""

    iterate: Iterate
    health: Health
    kept: Tree  # The output rule's.
    memories: dict[str, Tree]  # What the refinements' reviews have learned, by name.
    copies: State | None = None  # The bootstrap's, stacked.

    @property
    def params(self) -> Tree:
        """The last good iterate."""
        return self.iterate.params


class Run(NamedTuple):
    """One call of `solve`, under way."""

    state: State
    history: Tree
    origin: jax.Array  # The steps taken before the call.
    done: jax.Array  # Those taken in it; negative while warm-up is owed.
    steps: Any  # Those asked of it.

    @property
    def healthy(self) -> Flag:
        # On the host where possible: an eager comparison would compile.
        status = self.state.health.status
        return (status if trees.traced(status) else np.asarray(status)) == Status.COMPLETED


class Row(NamedTuple):
    """What the scan body is given for one step."""

    inputs: Inputs
    prepared: Tree  # For the output rule.
    wanted: jax.Array  # Whether the step is part of the call, rather than padding.
    due: jax.Array  # Whether it is recorded.


class Loop(Node):
    """An iteration, with its output rule and its recorder."""

    static = ("block", "copied", "fusable")

    def __init__(self, iteration: Iteration, output: Last, params: Tree, copied: bool) -> None:
        self.iteration, self.output, self.copied = iteration, output, copied
        self.recorder = Recorder()
        self.fusable = fusion.enabled() and sharding.single_device(iteration, params)
        # A block runs to its end, masked, so costly steps get short blocks.
        work = iteration.levels.work * iteration.estimator.draws + (
            1000 if iteration.region.costly else 8
        ) * trees.size(params)
        self.block = max(1, min(MAX_BLOCK, _BLOCK_WORK // work))
        self.block = 1 if iteration.levels.consumed else self.block

    def final(self, state: State) -> Answer:
        return self.output.final(self.iteration, state.kept, state.iterate)


@jax.jit
def start(loop: Loop, params: Tree) -> State:
    iterate = loop.iteration.start(params)
    state = State(
        iterate,
        health.start(iterate),
        loop.iteration.placed(loop.output.start(iterate), params),
        {one.name: one.first_memory(iterate.params) for one in loop.iteration.reviewers},
    )
    if not loop.copied:
        return state
    copy = state._replace(memories={})
    return state._replace(copies=jax.vmap(lambda: copy, axis_size=2 * bootstrap.PAIRS)())


@jax.jit
def first_snapshot(loop: Loop, params: Tree) -> Snapshot:
    state = start(loop, params)
    return _snapshot(loop, state.iterate, state.kept, loop.iteration.clock(state.iterate.iteration))


def _snapshot(loop: Loop, iterate: Iterate, kept: Tree, clock: Clock) -> Snapshot:
    clock, (values, objective, z) = loop.iteration.steered(iterate, clock), iterate.estimate
    objective += loop.iteration.region.penalty(iterate.params)
    answer = loop.output.answer(kept, iterate).params
    return Snapshot(
        iterate.params, answer, values, objective, z, clock.tau, jnp.asarray(clock.beta)
    )


def begin(loop: Loop, params: Tree, steps: Count, state: State | None) -> Run:
    history = loop.recorder.blank(first_snapshot.eval_shape(loop, params))
    if state is None:
        # Constants, which stay unbatched under `vmap` and so keep the loop's counters scalar.
        return Run(
            start(loop, params), history, jnp.int32(0), jnp.int32(-loop.iteration.warm_up), steps
        )
    taken = state.iterate.iteration - loop.iteration.warm_up
    # A failed run may carry on, presumably with other settings.
    state = state._replace(
        iterate=state.iterate._replace(strayed=trees.zeros(state.iterate.strayed)),
        health=state.health._replace(status=jnp.int32(Status.COMPLETED)),
    )
    return Run(state, history, jnp.maximum(taken, 0), jnp.minimum(taken, 0), steps)


def _step(fixed: tuple[Loop, Scalar], carry: tuple[Iterate, Tree], row: Row) -> Tree:
    """The scan body."""
    (loop, healthy), (old, kept), (inputs, prepared, wanted, due) = fixed, carry, row
    new, to = loop.iteration.move(old, old.params, old.estimate.gradient, inputs.clock)
    new, update = loop.iteration.observe(new, trees.materialise(to.x), inputs, to.lost)

    good, counted = finite(loop.iteration, new), wanted & healthy
    kept = trees.select(
        good & counted, loop.output.update(loop.iteration, kept, old, new, prepared), kept
    )
    new = commit(old, new, good, counted)
    entry = loop.recorder.entry(_snapshot(loop, new, kept, inputs.clock), due)
    return (new, kept), (jnp.where(good & counted, update.objective, 0), entry)


def one_step(loop: Loop, params: Tree, key: jax.Array) -> Tree:
    """The start and the scan body, whose trace holds the code of every part."""
    state, yes = start(loop, params), jnp.array(True)
    inputs = loop.iteration.inputs(key, state.iterate.iteration)
    row = Row(inputs, loop.output.prepare(inputs), yes, yes)
    return _step((loop, yes), (state.iterate, state.kept), row)


def _block(loop: Loop, state: State, rows: Row, warm: jax.Array) -> tuple[State, Tree]:
    clock, wanted = rows.inputs.clock, rows.wanted
    valid = ~jnp.any(wanted & jnp.isnan(clock.tau + (0 if clock.beta is None else clock.beta)))
    fixed = loop, valid & (state.health.status == Status.COMPLETED)
    (new, kept), (heights, entries) = fusion.scan(
        _step, fixed, (state.iterate, state.kept), rows, loop.fusable
    )

    judged = health.judge(
        state.health, new, heights.sum() / wanted.sum(), warm, valid, clock.beta is None
    )
    after = state._replace(iterate=new, kept=kept)
    # A diverged block is undone, but for what is too large to copy: tables, and a costly model.
    if loop.block > 1:
        before = state._replace(iterate=with_values(state.iterate, tables(new)))
        after = trees.select(judged.status == Status.DIVERGED, before, after)
    return after._replace(health=judged), entries


def advance(loop: Loop, key: jax.Array, run: Run, until: Count) -> Run:
    """Takes the call's steps up to number `until`."""

    def prepare(iteration: jax.Array) -> tuple[Inputs, Tree]:
        inputs = loop.iteration.inputs(key, iteration)
        return inputs, loop.output.prepare(inputs)

    def block(index: jax.Array, carry: tuple[State, Tree]) -> tuple[State, Tree]:
        state, history = carry
        offsets = index * loop.block + jnp.arange(loop.block, dtype=jnp.int32)
        inputs, prepared = jax.vmap(prepare)(run.origin + loop.iteration.warm_up + offsets)
        wanted = (run.done <= offsets) & (offsets < until)
        slots, due = loop.recorder.slots(offsets + 1, wanted)
        rows = Row(inputs, prepared, wanted, due)

        def copy(number: jax.Array, state: State) -> State:
            jittered = inputs._replace(jitter=bootstrap.jitter(number, inputs.spare))
            quiet = loop.replace(recorder=Recorder())
            return _block(quiet, state, rows._replace(inputs=jittered), index < 0)[0]

        if state.copies is not None:
            state = state._replace(
                copies=jax.vmap(copy)(jnp.arange(2 * bootstrap.PAIRS), state.copies)
            )
        state, entries = _block(loop, state, rows, index < 0)
        return state, jax.tree.map(lambda h, e: h.at[slots].set(e, mode="drop"), history, entries)

    # Blocks are aligned with the end of the warm-up, where health takes its reference.
    first, last = run.done // loop.block, -(-until // loop.block)
    state, history = jax.lax.fori_loop(first, last, block, (run.state, run.history))
    state = loop.iteration.placed(state, state.params)
    return run._replace(state=state, history=history, done=jnp.asarray(until, jnp.int32))
