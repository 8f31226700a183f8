"""F on the samples that a run has already drawn. Its minimum is the exact fit to those samples."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.staging import calls_out
from nasajax._jax.trees import Count, Tree
from nasajax._levels import expectation
from nasajax._levels.composition import Composition, Linear, chain_rule

_CHUNK_WORK = 2**22
_CHUNK_ROWS = 2048  # Over more, the rounding of a float32 sum can pass the noise in raw units.
_PASS_STEPS, _PROBE_STEPS = 128, 32  # In a chunk, which runs whole however few are wanted.


def repeatable(levels: Composition) -> bool:
    """Whether F can be sampled again after a run, at no cost but time.

    A level that calls out of JAX may have effects, and need not work under `vmap`.
    """
    return not (levels.consumed or levels.itemised) and not any(
        level.sampler.supplied or calls_out(level.fn) for level in levels
    )


def replayable(levels: Composition) -> bool:
    """Whether a step's samples depend on its number alone, and F on those samples alone."""
    stateful = levels.markov or any(level.model_state is not None for level in levels)
    return repeatable(levels) and not stateful


class Chunks(NamedTuple):
    """One level's samples, a few at a time."""

    number: Count
    take: Callable[[jax.Array], tuple[Tree, jax.Array]]  # A chunk's samples, and their weights.


class Replay(Node):
    """The first `steps` iterations of a run, whose samples are drawn again from their numbers."""

    static = ("draws", "points")

    def __init__(self, levels: Composition, key: jax.Array, draws: int, steps: Count) -> None:
        self.levels, self.key, self.draws, self.steps = levels, key, draws, steps
        self.points = 1  # Those that are evaluated together, which share a chunk's memory.

    @property
    def rows_per_step(self) -> int:
        """The fewest samples that one step gives any sampled level, or 0 if none is sampled."""
        rows = (
            level.sampler.size * level.batch * len(self.sources(i))
            for i, level in enumerate(self.levels)
        )
        return min(filter(None, rows), default=0)

    def __call__(self, x: Tree, counted: Count | None = None) -> tuple[tuple[Tree, ...], Tree]:
        """Each level's value at x, and the gradient: on all the steps, or the first `counted`."""
        linears = self.linearize(x, counted)
        return tuple(linear.value for linear in linears), chain_rule(linears)

    def linearize(self, x: Tree, counted: Count | None = None) -> list[Linear]:
        counted = self.steps if counted is None else counted
        return expectation.compose(self.levels, x, lambda i, _: self.expect(i, x, counted))

    def values(self, x: Tree) -> tuple[Tree, ...]:
        return expectation.values(self.levels, x, lambda i, _: self.expect(i, x, self.steps))

    def group(self, i: int) -> tuple[int, ...]:
        """The levels that share level i's sampler. Each gets the samples of all."""
        return next((group for group in self.levels.shared if i in group), (i,))

    def sources(self, i: int) -> list[tuple[int, int]]:
        return [(draw, giver) for draw in range(self.draws) for giver in self.group(i)]

    def expect(self, i: int, x: Tree, counted: Count) -> expectation.Expect:
        if not (sampler := self.levels[i].sampler).size:
            return lambda summand, *_: summand(sampler.take(None, None, x)[1][None], jnp.ones(1))
        number, take = self.chunks(i, x, counted)

        def total(summand: expectation.Summand, like: Tree, highest: bool) -> Tree:
            def term(state: None, index: jax.Array) -> tuple[None, Tree]:
                return state, summand(*take(index))

            # Reverse mode can go through a loop of known length, and must store no chunk.
            known = jax.checkpoint(term) if isinstance(number, int) else term
            return expectation.accumulate(known, None, trees.abstract(like), number, highest)

        return total

    def chunks(self, i: int, x: Tree, counted: Count) -> Chunks:
        level, width = self.levels[i], self.width(i)
        take = level.take if level.batch == 1 else level.take_many

        def chunk(index: jax.Array) -> tuple[Tree, jax.Array]:
            drawn, weights = self.drawn(i, index, width, counted)
            return jax.vmap(lambda one: take(one, None, x)[1])(drawn), weights

        return Chunks(-(-self.steps // width), chunk)

    def width(self, i: int) -> int:
        """The steps in a chunk."""
        level, most = self.levels[i], _PASS_STEPS if self.points == 1 else _PROBE_STEPS
        draws, work = (
            level.batch * len(self.sources(i)),
            max(self.levels[j].work for j in self.group(i)),
        )
        fitting = _CHUNK_WORK // (work * draws * self.points)
        return max(1, min(most, fitting, _CHUNK_ROWS // (level.sampler.size * draws)))

    def drawn(self, i: int, index: jax.Array, width: int, counted: Count) -> tuple[Tree, jax.Array]:
        """Level i's draws in one chunk, and their weights."""
        sources = self.sources(i)

        def of_step(number: jax.Array) -> Tree:
            drawn, _ = self.levels.draw(self.key, number, self.draws)
            return jax.tree.map(lambda *a: jnp.stack(a), *(drawn[n][j] for n, j in sources))

        numbers = index * width + jnp.arange(width, dtype=jnp.int32)
        drawn = jax.vmap(of_step)(jnp.minimum(numbers, self.steps - 1))
        weights = (numbers < counted) / (len(sources) * jnp.asarray(counted, float))
        flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), drawn)
        return flat, jnp.repeat(weights, len(sources))
