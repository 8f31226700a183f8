"""F on the samples that a run has already drawn. Its minimum is the exact fit to those samples."""

import functools

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Count, Tree
from nasajax._levels import expectation
from nasajax._levels.composition import BoundLevel, Composition

_FOREIGN = frozenset({"debug_callback", "debug_print", "ffi_call", "io_callback", "pure_callback"})
_CHUNK_WORK = 2**22
_CHUNK_ROWS = 2048  # Over more, the rounding of a float32 sum can pass the noise in raw units.
_PASS_STEPS, _PROBE_STEPS = 128, 32  # In a chunk, which runs whole however few are wanted.


def replayable(levels: Composition) -> bool:
    """Whether a step's samples depend on its number alone, and F on those samples alone.

    A level that calls out of JAX may have effects, and need not work under `vmap`.
    """
    return not (levels.markov or levels.consumed or levels.itemised) and not any(
        level.sampler.supplied or level.model_state is not None or level.fn.operations & _FOREIGN
        for level in levels
    )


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
            level.sampler.size * level.batch * len(self._sources(i))
            for i, level in enumerate(self.levels)
        )
        return min(filter(None, rows), default=0)

    def __call__(self, x: Tree, counted: Count | None = None) -> tuple[tuple[Tree, ...], Tree]:
        """Each level's value at x, and the gradient: on all the steps, or the first `counted`."""
        counted = self.steps if counted is None else counted
        return expectation.compose(
            self.levels, x, lambda i, level, _: functools.partial(self._total, i, level, x, counted)
        )

    def _sources(self, i: int) -> list[tuple[int, int]]:
        """Levels that share a sampler each get the samples of all."""
        group = next((group for group in self.levels.shared if i in group), (i,))
        return [(draw, giver) for draw in range(self.draws) for giver in group]

    def _total(
        self,
        i: int,
        level: BoundLevel,
        x: Tree,
        counted: Count,
        summand: expectation.Summand,
        like: Tree,
        highest: bool,
    ) -> Tree:
        if not level.sampler.size:
            return summand(level.sampler.take(None, None, x)[1][None], jnp.ones(1))
        sources = self._sources(i)
        draws, most = level.batch * len(sources), _PASS_STEPS if self.points == 1 else _PROBE_STEPS
        fitting = _CHUNK_WORK // (level.work * draws * self.points)
        chunk = max(1, min(most, fitting, _CHUNK_ROWS // (level.sampler.size * draws)))

        def samples(number: jax.Array) -> Tree:
            drawn, _ = self.levels.draw(self.key, number, self.draws)
            own = jax.tree.map(lambda *a: jnp.stack(a), *(drawn[n][j] for n, j in sources))
            take = level.take if level.batch == 1 else level.take_many
            return jax.vmap(lambda one: take(one, None, x)[1])(own)

        def term(state: None, index: jax.Array) -> tuple[None, Tree]:
            numbers = index * chunk + jnp.arange(chunk, dtype=jnp.int32)
            taken = jax.vmap(samples)(jnp.minimum(numbers, self.steps - 1))
            weights = (numbers < counted) / (len(sources) * jnp.asarray(counted, float))
            flat = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), taken)
            return state, summand(flat, jnp.repeat(weights, len(sources)))

        like = trees.abstract(like)
        return expectation.accumulate(term, None, like, -(-self.steps // chunk), highest)
