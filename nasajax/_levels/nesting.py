"""Which levels of a list are joined into nests, and how their draws are chosen."""

import contextvars
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.staging import stage
from nasajax._jax.trees import Count, Tree
from nasajax._levels import allocation, expectation
from nasajax._levels.allocation import Allocation
from nasajax._levels.averages import Mean
from nasajax._levels.composition import BoundLevel, Composition, Draw, Move
from nasajax._levels.nest import Nest, NestedLevel, difference
from nasajax._levels.rowwise import separate
from nasajax._sampling.random import random_words
from nasajax._sampling.samplers import Unused, WithKey

Allocations = dict[int, Allocation]  # By the nest's place in the list.

# Set while a call goes on from a checkpoint whose per-item levels all had running means.
RUNNING_MEANS = contextvars.ContextVar("running_means", default=False)
UNREPEATABLE = (
    "a per-item level is drawn several times for each item, which a Markov chain or an iterator "
    "cannot be"
)
_MOST_DEPTH = 8
_COUPLED_WORK = 2**21  # Of a step, above which rows that read each other stay in a table.
_PILOT_DRAWS = 256
_MEASURED = 4096  # The first steps, all of which are measured.


def _stretches(levels: Composition) -> list[list[BoundLevel]]:
    """Each level that is no one's condition, after the conditional and per-item ones below it."""
    ends = [0, *(i + 1 for i, level in enumerate(levels) if not level.dependent)]
    return [list(levels.levels[a:b]) for a, b in itertools.pairwise(ends)]


def _obstacle(members: list[BoundLevel]) -> str | None:
    """Why these cannot be drawn again and again for one sample of the last."""
    if len(members) > _MOST_DEPTH + 1:
        return f"{len(members) - 1} conditional levels are stacked, and the limit is {_MOST_DEPTH}"
    for level in members[: None if _coupled(members) else -1]:
        if level.sampler.markov or level.sampler.supplied or level.sampler.consumed:
            return f"levels[{level.number}] has a Markov chain, an iterator or samples="
    return None


def _coupled(members: list[BoundLevel]) -> bool:
    return members[-2].items is not None and not separate(members[-2])


def _joined(members: list[BoundLevel]) -> list[BoundLevel]:
    head, nest = members[-1], Nest(tuple(m.replace(batch=1) for m in members), _coupled(members))
    work = sum(n * m.work for n, m in zip(nest.calls, reversed(members), strict=True))
    own: dict[str, Any] = vars(head) | {"ask": None, "innermost": members[0].innermost}
    level = NestedLevel(**own).replace(fn=nest, sampler=WithKey(head.sampler), work=work)
    if not head.average.logarithmic:
        return [level]
    args = None, level.result, Unused().example(None), head.model_state
    fn = stage(lambda _, parts, __, state: (difference(parts), state), *args)
    after = _Difference(**own).replace(fn=fn, sampler=Unused(), batch=1, work=1)
    return [level.replace(domain=None), after.replace(average=Mean(), innermost=False)]


class _Difference(BoundLevel):
    """Follows a nest in log space, whose value is in two parts. It is not shown x."""

    def evaluate(self, x: Tree, y: Tree, sample: Tree, model_state: Tree) -> tuple[Tree, Tree]:
        return self.fn(None, y, sample, model_state)


def nested(levels: Composition, budget: float | None = None) -> Composition:
    """With conditional and per-item levels joined to those above them, wherever they can be.

    For a run's steps there is a `budget`: the most work that drawing items afresh may cost, where
    the user has left that choice open.
    """

    def joined(members: list[BoundLevel]) -> list[BoundLevel]:
        if len(members) == 1:
            return members
        wishes = {True if one.items is None else one.items.fresh for one in members[:-1]}
        if reason := _obstacle(members):
            if True in wishes:
                raise ValueError(
                    f"The levels below levels[{members[-1].number}] need fresh draws for each of "
                    f"its samples, but {reason}."
                )
            return members
        if budget is None or True in wishes:
            return _joined(members)
        if False in wishes or not budget or RUNNING_MEANS.get():
            return members
        found, most = _joined(members), min(budget, _COUPLED_WORK) if _coupled(members) else budget
        return found if found[0].work <= most else members

    stretches = _stretches(levels)
    found = [joined(members) for members in stretches]
    if all(new is old for new, old in zip(found, stretches, strict=True)):
        return levels
    return Composition([level for part in found for level in part], ())


def plain(levels: Composition, w: Sequence[Tree] | None = None) -> tuple[Composition, list[Tree]]:
    """The levels as the user listed them, and their estimates, with None for a nest's members."""
    pairs: list[tuple[BoundLevel, Tree]] = []
    for level, own in zip(levels, w or [None] * len(levels), strict=True):
        if isinstance(level, NestedLevel):
            pairs += [(member, None) for member in level.fn.members]
        elif not isinstance(level, _Difference):
            pairs.append((level, own))
    return levels.replace(levels=tuple(level for level, _ in pairs)), [own for _, own in pairs]


def nests(levels: Composition) -> dict[int, NestedLevel]:
    return {i: level for i, level in enumerate(levels) if isinstance(level, NestedLevel)}


def indexed(levels: Composition) -> bool:
    """Whether any level is asked for items by their ids."""
    return plain(levels)[0].itemised


def allotted(levels: Composition, doublings: dict[int, jax.Array]) -> Composition:
    """With the draws of the nests at these places set."""
    new = {i: levels[i].replace(fn=levels[i].fn.replace(doublings=n)) for i, n in doublings.items()}
    return levels.replace(levels=tuple(new.get(i, level) for i, level in enumerate(levels)))


def allocate(levels: Composition, old: Allocations, move: Move, samples: Draw) -> Allocations:
    """After a step. A measurement costs about as much as the step, so a long run takes fewer."""

    def measure(counted: Allocations) -> Allocations:
        return {
            i: level.replace(model_state=move.model_state).allocate(
                counted[i], move.x, move.w[i - 1] if i else None, samples[i]
            )
            for i, level in nests(levels).items()
        }

    if not old:
        return old
    due = (move.age < _MEASURED) | (move.age % 4 == 0)
    return jax.lax.cond(due, measure, dict, {i: allocation.counted(a) for i, a in old.items()})


def strayed(levels: Composition, samples: Draw) -> jax.Array:
    found = (level.strayed(samples[i]) for i, level in nests(levels).items() if level.batch == 1)
    return jnp.array([False, *found]).any()


def repeats(levels: Composition) -> jax.Array:
    """By what factor the draws that have been set multiply the costliest nest's work."""
    found = (one.fn for one in nests(levels).values())
    return (
        2.0
        ** jnp.array([0, *(n.depth * n.doublings for n in found if n.doublings is not None)]).max()
    )


def unallotted(levels: Composition) -> dict[int, Nest]:
    return {i: level.fn for i, level in nests(levels).items() if level.fn.doublings is None}


def piloted(levels: Composition, x: Tree, key: jax.Array, steps: Count) -> Composition:
    """With each nest's draws set, where no run has set them, as a run that stood at x would."""
    y, x, missing = None, trees.held(x), unallotted(levels)
    for i in range(max(missing, default=-1) + 1):
        source = expectation.stream(key, len(levels) + i)
        if i in missing:
            level = trees.held(nests(levels)[i].replace(batch=1))
            levels = allotted(levels, {i: _pilot(level, x, y, source, steps)})
        if i < max(missing):
            level = trees.held(levels[i].replace(batch=1))
            y = level.admit(expectation.over_draws(level, x, y, source, _PILOT_DRAWS).value)
    return levels


def _pilot(level: NestedLevel, x: Tree, y: Tree, source: jax.Array, steps: Count) -> jax.Array:
    def step(number: jax.Array, carry: tuple[Allocation, Tree]) -> tuple[Allocation, Tree]:
        drawn = level.draw(random_words(source, number, level.sampler.words))
        state, sample = level.take(drawn, carry[1], x)
        return level.allocate(allocation.counted(carry[0]), x, y, sample), state

    # A choice that is made after so many steps is meant for twice as many.
    first = level.first_allocation(), level.start()
    return jax.lax.fori_loop(0, jnp.int32(steps // 2), step, first)[0].doublings
