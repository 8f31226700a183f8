"""F on samples that no run has seen, and on whole tables where it can be."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.trees import Count, Flag, Tree
from nasajax._levels import expectation
from nasajax._levels.composition import BoundLevel, Composition
from nasajax._levels.replay import Chunks, Replay
from nasajax._levels.rowwise import rowwise
from nasajax._sampling.tables import Minibatch

_LEAST_CHUNK_ROWS = 32
_HELD_BATCHES, _HELD_BYTES = 64, 2**26


def tabled(level: BoundLevel) -> bool:
    """Whether a pass over the level's table is proved to give its expectation."""
    return isinstance(level.sampler, Minibatch) and rowwise(level)


def finite(levels: Composition) -> bool:
    """Whether passes over tables give F itself."""
    return all(tabled(level) or not level.sampler.size for level in levels)


class Survey(Replay):
    """`steps` fresh draws of each level. A table that has no more rows than that is read whole."""

    static = ("census", "regrouped")

    def __init__(self, levels: Composition, key: jax.Array, steps: Count) -> None:
        super().__init__(levels.unbatched(), key, 1, steps)
        self.census = True  # Whether tables are read whole.
        self.regrouped = (
            False  # Whether the same sums are taken in other chunks, to round otherwise.
        )
        # An iterator gives no batch twice, so those for comparing points are held.
        self.held = [_held(level) if level.sampler.consumed else None for level in self.levels]

    @property
    def fixed(self) -> bool:
        """Whether its samples are the same wherever and whenever it is evaluated."""
        return not (self.levels.markov or self.levels.consumed)

    @property
    def lengths(self) -> list[int]:
        """For each level, the steps that read its whole table, or 0."""
        return [
            -(-self._rows(i) // (level.sampler.size * len(self.group(i)))) if tabled(level) else 0
            for i, level in enumerate(self.levels)
        ]

    @property
    def exact(self) -> Flag:
        return finite(self.levels) and self.steps >= max(self.lengths)

    def covering(self, most: Count) -> Survey:
        """With the steps to read every table that takes at most so many, and no idle ones."""
        steps, enough = self.steps, max(1, *self.lengths)
        for length in self.lengths:
            steps = _pick((length <= most) & (length > steps), length, steps)
        return self.replace(steps=_pick(finite(self.levels) and steps > enough, enough, steps))

    def another(self, number: Count, steps: Count) -> Survey:
        """An independent sample, which draws its rows as a run does."""
        return self.replace(key=jax.random.fold_in(self.key, number), steps=steps, census=False)

    def expect(self, i: int, x: Tree, counted: Count) -> expectation.Expect:
        level, source = self.levels[i], expectation.stream(self.key, i)
        if level.sampler.markov or (level.sampler.consumed and self.points == 1):
            return functools.partial(expectation.sum_draws, level, x, source, counted, most=32)
        if (held := self.held[i]) is None:
            return super().expect(i, x, counted)
        count = len(jax.tree.leaves(held)[0])
        taken = jax.random.permutation(source, count) < counted
        return lambda summand, *_: summand(held, taken / taken.sum())

    def width(self, i: int) -> int:
        width, level = super().width(i), self.levels[i]
        if self.census and tabled(level) and jax.tree.leaves(level.result)[0].dtype.itemsize < 8:
            # A chunk's rounding grows with its rows, and averages out over the chunks.
            rows = max(math.isqrt(self._rows(i)), _LEAST_CHUNK_ROWS)
            width = min(width, -(-rows // (level.sampler.size * len(self.group(i)))))
        return width + self.regrouped

    def chunks(self, i: int, x: Tree, counted: Count) -> Chunks:
        if not (self.census and tabled(level := self.levels[i])):
            return super().chunks(i, x, counted)
        width, whole = self.width(i), self.steps >= self.lengths[i]
        rows, size, span = self._rows(i), level.sampler.size, width * len(self.group(i))

        def chunk(index: jax.Array) -> tuple[Tree, jax.Array]:
            batches = index * span + jnp.arange(span, dtype=jnp.int32)
            places, weights = _in_order(batches, rows, size, counted < self.steps)
            if whole is not True:
                drawn = self.drawn(i, index, width, counted)
                places, weights = trees.select(whole, (places, weights), drawn)
            return level.sampler.take(places, None, x)[1], weights

        needed = rows // size + 2 * (rows % size > 0)
        return Chunks(_pick(whole, -(-needed // span), -(-self.steps // width)), chunk)

    def _rows(self, i: int) -> int:
        sampler: Any = self.levels[i].sampler
        return sampler.rows


def _pick(condition: Flag, a: Count, b: Count) -> Count:
    """`where`, which keeps a count that is known in Python known."""
    return (a if condition else b) if isinstance(condition, bool) else jnp.where(condition, a, b)


def _in_order(batches: jax.Array, rows: int, size: int, half: Flag) -> tuple[jax.Array, jax.Array]:
    """The rows and weights of these batches of a table, or of every other batch.

    The last is padded with the last row, and one more, of that row alone, takes the padding back.
    """
    full, left = divmod(rows, size)
    places = jnp.minimum(batches, full + 1)[:, None] * size + jnp.arange(size, dtype=jnp.int32)
    weights = (batches < full + (left > 0)) * size - (batches == full + 1) * (-rows % size)
    halved = ((batches % 2 == 0) & (batches < max(full, 1))) / -(-max(full, 1) // 2)
    return jnp.minimum(places, rows - 1), jnp.where(half, halved, weights / rows)


def _held(level: BoundLevel) -> Tree:
    count = min(_HELD_BATCHES, _HELD_BYTES // trees.nbytes(level.sampler.example(None)) + 2)
    drawn = jax.vmap(level.sampler.draw)(jnp.zeros((count, level.sampler.words), jnp.uint32))
    return jax.lax.scan(lambda s, one: level.take(one, s, None), level.start(), drawn, count)[1]
