"""Pauses in a run, at which refinements look back over its samples.

They come after steps 0, 32, 128, 512 and so on, whatever the run's length, so they cost a bounded
share of it. The end of a call has a review too, which changes the answer but not the state, unless
the steps have failed. So a resumed run is otherwise the same as an unbroken one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._core.refinement import Pause, Review
from nasajax._core.schedule import Clock
from nasajax._jax.loops import choose, repeat, run_by_run
from nasajax._jax.trees import Count, Flag, Tree
from nasajax._levels.replay import Replay
from nasajax._run.health import Status
from nasajax._run.loop import Loop, Run, State
from nasajax._run.outputs import Answer

_PAUSES = np.array([0, *32 * 4 ** np.arange(13), 2**31 - 1], np.int32)


class Reviewed(NamedTuple):
    answer: Answer
    fitted: Flag  # Whether the answer is a review's.
    memories: dict[str, Tree]  # With what the last review has learned.
    clamped: jax.Array  # A level whose `domain` changes its input at a fitted answer; or 0.
    runaway: Flag  # Whether F seems to have no lower bound.


_Carry = tuple[Run, Reviewed, Count, Flag]  # With the next stop, and whether there is one.


def with_pauses(
    advance: Callable[[Run, Count], Run], loop: Loop, key: jax.Array, run: Run, until: Count
) -> tuple[Run, Reviewed | None]:
    """Has `advance` take the call's steps up to number `until`."""
    if not loop.iteration.reviewers:
        return advance(run, until), None

    def stretch(carry: _Carry) -> _Carry:
        run, _, stop, _ = carry
        return _review(loop, key, advance(run, stop), stop, until)

    blank, stop = _first(loop, run, until)
    first: _Carry = run, blank, stop, True
    run, reviewed, _, _ = repeat(lambda c: c[3], stretch, first)
    return run, reviewed


def _stop(run: Run, earliest: Count, until: Count) -> jax.Array:
    pauses = _PAUSES - run.origin
    return jnp.minimum(jnp.min(jnp.where(pauses >= earliest, pauses, pauses[-1])), until)


@jax.jit
def _first(loop: Loop, run: Run, until: Count) -> tuple[Reviewed, Count]:
    return unreviewed(loop, run), _stop(run, run.done, until)


@jax.jit
def unreviewed(loop: Loop, run: Run) -> Reviewed:
    no = jnp.array(False)
    return Reviewed(loop.final(run.state), no, run.state.memories, jnp.int32(0), no)


@jax.jit
@run_by_run
def _review(loop: Loop, key: jax.Array, run: Run, stop: Count, until: Count) -> _Carry:
    iteration, state = loop.iteration, run.state
    old, taken = state.iterate, run.origin + stop
    # A rare event can throw the steps into an overflow, with nothing wrong in the samples.
    status = state.health.status
    thrown = ((status == Status.NON_FINITE) | (status == Status.DIVERGED)) & (taken > 0)
    alive = thrown | (status == Status.COMPLETED)
    going = alive & (stop < until)
    last = alive & (stop == until) & (taken > 0) & (not loop.output.on_path)
    past = Replay(
        iteration.allotted(old), key, iteration.estimator.draws, iteration.warm_up + taken
    )
    clock = iteration.steered(old, iteration.clock(iteration.warm_up + taken))
    reviewed = unreviewed(loop, run)
    x = old.params if loop.output.on_path else reviewed.answer.params
    pause = Pause(x, past, iteration.region, old.set_state, clock, going | last, last)

    for one in iteration.reviewers:
        memory = state.memories[one.name]
        review, learned = one.review(memory, pause)
        restart = going & review.restart & ~thrown
        if (fit := review.fit) is not None:
            answer = Answer(fit.x, fit.estimate.objective, fit.estimate.gradient)
            flags = jnp.asarray(fit.clamped, jnp.int32), jnp.asarray(fit.runaway)
            new = Reviewed(answer, jnp.array(True), reviewed.memories | {one.name: learned}, *flags)
            reviewed = choose(fit.sound & last, new, reviewed)
            reviewed = reviewed._replace(runaway=reviewed.runaway | (thrown & fit.runaway))
            restart |= thrown & fit.stationary
        state = choose(restart, _restarted(loop, state, review, clock), state)
        state = state._replace(memories=state.memories | {one.name: choose(going, learned, memory)})
    run = run._replace(state=iteration.placed(state, state.params))
    return (
        run,
        reviewed,
        _stop(run, stop + 1, until),
        going & (state.health.status == Status.COMPLETED),
    )


def _restarted(loop: Loop, state: State, review: Review, clock: Clock) -> State:
    old = state.iterate.refinements
    stateful = (one for one in loop.iteration.refinements if one.name in old)
    states = {one.name: one.restart(old[one.name], review, clock) for one in stateful}
    new = state.iterate._replace(refinements=states)
    if review.fit is None:
        if state.copies is not None:  # The bootstrap's must step in the same metric.
            copies = jax.vmap(lambda copy: _restarted(loop, copy, review, clock))(state.copies)
            state = state._replace(copies=copies)
        return state._replace(iterate=new)
    # The fit has used every sample so far, those of steps that were dropped included.
    new = new._replace(iteration=clock.iteration, skipped=0 * new.skipped, streak=0 * new.streak)
    new = new._replace(params=review.fit.x, estimate=review.fit.estimate)
    kept = state.kept if loop.output.on_path else loop.output.start(new)
    health = state.health._replace(status=jnp.int32(Status.COMPLETED))
    return state._replace(iterate=new, kept=kept, health=health)
