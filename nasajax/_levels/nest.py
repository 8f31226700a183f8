"""Conditional levels and the level above them, joined into one level with no bias to speak of.

All that works on a level, from a step to a certificate, then works on conditional nesting.
"""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nasajax._jax import repeats, trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Tree
from nasajax._levels import allocation, ladder
from nasajax._levels.allocation import Allocation
from nasajax._levels.composition import BoundLevel, Linear
from nasajax._levels.level import push
from nasajax._sampling.random import as_key, random_words


class Nest(Node):
    """Stands where a staged function does. Its sample is the outermost member's, with a key.

    A member's mean given the one above takes `slots` times 2 ** `doublings` draws. On rung h every
    depth is cut into blocks of 2^h slots, so each function sees only plain means of the one below.
    """

    static = ("height", "coupled", "forward")

    def __init__(self, members: tuple[BoundLevel, ...], coupled: bool) -> None:
        """If it is `coupled`, an item's row reads the other items that were asked for with it."""
        self.members, self.coupled = members, coupled
        self.height = 3 if self.depth < 3 else 2  # A step's cost is slots ** depth.
        self.doublings: jax.Array | None = None  # Until a run or a pilot has chosen them.
        self.forward = False  # Whether it serves forward mode, in place of reverse.

    @property
    def depth(self) -> int:
        return len(self.members) - 1

    @property
    def slots(self) -> int:
        return 2**self.height

    @property
    def companions(self) -> int:
        """The calls of the member below the outermost that one of its draws takes."""
        return len(jax.tree.leaves(self.members[-2].result)[0]) if self.coupled else 1

    @property
    def calls(self) -> list[int]:
        """Of each member, outermost first, before any doubling."""
        return [1, *(self.companions * self.slots ** (k + 1) for k in range(self.depth))]

    @property
    def result(self) -> Tree:
        value, state = self.members[-1].fn.result
        return ((value, value) if self.members[-1].average.logarithmic else value), state

    @property
    def operations(self) -> frozenset[str]:
        return frozenset().union(*(member.fn.operations for member in self.members))

    def reads(self, *path: int) -> bool:
        return any(member.fn.reads(*path) for member in self.members)

    def __call__(self, x: Tree, y: Tree, sample: Tree, state: Tree) -> tuple[Tree, Tree]:
        head, blocks = self.members[-1], self.holding(state).blocks(1, x, y, *sample)
        combine = _signed_logarithms if head.average.logarithmic else _extrapolated
        value = combine(ladder.richardson(self.height, 1), self.rungs(1, head, blocks))
        if state is not None:  # It follows one draw, as it would with no nesting.
            for member, own in zip(self.members, self.one_draw(*sample), strict=True):
                y, state = member.evaluate(x, y, own, state)
                y = member.admit(y)
        return value, state

    def holding(self, state: Tree) -> Self:
        return self.replace(members=tuple(one.replace(model_state=state) for one in self.members))

    def one_draw(self, sample: Tree, key: jax.Array) -> list[Tree]:
        """A sample of each member, innermost first."""
        samples = [sample]
        for k in reversed(range(self.depth)):
            below, request = self.members[k], _request(self.members[k + 1], samples[0])
            samples.insert(0, (_sample(below, random_words(key, k, below.sampler.words)), request))
        return samples

    def blocks(self, lowest: int, x: Tree, y: Tree, sample: Tree, key: jax.Array) -> Tree:
        """The outermost member's value at each block, from the rung `lowest` up."""
        *inner, level = self.members
        below, rungs = inner[-1], range(lowest, self.height + 1)
        axes = (self.slots, len(rungs))[: 1 + (self.depth > 1)]
        like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(axes + a.shape, a.dtype), below.result)
        assert self.doublings is not None
        slots = (repeats.mean if self.forward else repeats.reversible_mean)(
            functools.partial(_slots, lowest),
            below.average.logarithmic,
            like,
            1 << self.doublings,
            (self, x, y, _request(level, sample), key),
        )

        def pooled(a: jax.Array) -> jax.Array:
            own = (a if self.depth == 1 else a[:, h - lowest] for h in rungs)
            cut = (b.reshape(-1, 2**h, *b.shape[1:]) for b, h in zip(own, rungs, strict=True))
            return jnp.concatenate([jax.vmap(below.average.mean)(b) for b in cut])

        means = jax.tree.map(pooled, slots)
        return jax.vmap(lambda mean: self.call(level, x, below.admit(mean), sample))(means)

    def rungs(self, lowest: int, level: BoundLevel, blocks: Tree) -> Tree:
        """The mean of each rung's blocks."""
        ends = np.flatnonzero(np.diff(ladder.heights(self.height, lowest))) + 1
        return jax.tree.map(
            lambda a: jnp.stack([level.average.mean(rung) for rung in jnp.split(a, ends)]), blocks
        )

    def call(self, level: BoundLevel, x: Tree, y: Tree, sample: Tree) -> Tree:
        if self.forward and "custom_vjp_call" in level.fn.operations:
            return _by_transposing(level, sample, x, y)
        return level(x, y, sample)


def _request(level: BoundLevel, sample: Tree) -> Tree:
    assert level.ask is not None
    return level.ask(sample)


def _sample(level: BoundLevel, words: jax.Array) -> Tree:
    return level.sampler.take(level.sampler.draw(words), None, None)[1]


def _slots(lowest: int, args: tuple[Nest, Tree, Tree, Tree, jax.Array], number: jax.Array) -> Tree:
    """One more draw for each slot, of the member below the outermost."""
    nest, x, y, request, key = args
    *_, below, above = nest.members
    rest = nest.replace(members=nest.members[:-1], coupled=False)
    sizes = below.sampler.words, 2 * (nest.depth > 1), above.sampler.words * nest.coupled
    words = random_words(key, number, nest.slots * sum(sizes)).reshape(nest.slots, -1)

    def one(words: jax.Array) -> Tree:
        own, deeper, others = jnp.split(words, np.cumsum(sizes)[:-1])

        def value(request: Tree) -> Tree:
            sample = _sample(below, own), request
            if nest.depth == 1:
                return nest.call(below, x, y, sample)
            return nest.rungs(lowest, below, rest.blocks(lowest, x, y, sample, as_key(deeper)))

        if not nest.coupled:
            return value(request)
        company = _request(above, _sample(above, others))

        def among_others(row: jax.Array) -> Tree:
            here = jnp.arange(nest.companions) == row
            mixed = jax.vmap(trees.select)(here, request, company)
            return jax.tree.map(lambda a: jnp.take(a, row, int(nest.depth > 1)), value(mixed))

        rows = jax.lax.map(jax.checkpoint(among_others), jnp.arange(nest.companions))
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, int(nest.depth > 1)), rows)

    return jax.vmap(one)(words)


def _extrapolated(weights: np.ndarray, rungs: Tree) -> Tree:
    return jax.tree.map(
        lambda m: m[-1] + jnp.sum((m - m[-1]).T * weights.astype(m.dtype), -1).T, rungs
    )


def _signed_logarithms(weights: np.ndarray, rungs: Tree) -> tuple[Tree, Tree]:
    """The logarithms of two positive numbers that differ by the estimate, which may be negative."""

    def part(sign: int, m: jax.Array) -> jax.Array:
        peak = jax.lax.stop_gradient(m.max(0))
        scaled = jnp.exp(m - peak)
        return peak + jnp.log(scaled.mean(0) + jax.nn.relu(sign * _extrapolated(weights, scaled)))

    plus, minus = (jax.tree.map(functools.partial(part, sign), rungs) for sign in (1, -1))
    return plus, minus


def difference(parts: tuple[Tree, Tree]) -> Tree:
    """log(exp(a) - exp(b)) of the means of those two. Noise may put them in the wrong order."""
    return jax.tree.map(lambda a, b: a + jnp.log(-jnp.expm1(jnp.minimum(b - a, -1e-3))), *parts)


@jax.custom_jvp
def _by_transposing(level: BoundLevel, sample: Tree, x: Tree, y: Tree) -> Tree:
    return level(x, y, sample)


@_by_transposing.defjvp
def _transposed(primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    level, sample, *point = primals
    value, pull = jax.vjp(lambda x, y: level(x, y, sample), *point)
    return value, push(pull, value, *tangents[2:])


def _direction(point: Tree) -> Tree:
    """In each entry's own units, and not along x itself, to which some models are blind."""
    return jax.tree.map(
        lambda a: (
            a * (0.25 + (1 + jnp.arange(a.size)) * 37 % 101 / 64).reshape(a.shape).astype(a.dtype)
        ),
        point,
    )


@dataclasses.dataclass(eq=False, repr=False)
class NestedLevel(BoundLevel):
    fn: Nest  # type: ignore[assignment]

    @property
    def costs(self) -> tuple[int, ...]:
        sizes = [member.sampler.size for member in reversed(self.fn.members)]
        costs = [n * size for n, size in zip(self.fn.calls, sizes, strict=True)]
        costs[1] += self.fn.coupled * self.fn.slots * sizes[0]  # Each slot's company.
        return tuple(costs)

    def linearize(self, x: Tree, y: Tree, sample: Tree, model_state: Tree) -> Linear:
        linear = super().linearize(x, y, sample, model_state)
        if self.scalar:
            return linear
        ahead = self.replace(fn=self.fn.replace(forward=True), model_state=model_state)

        def product(*tangents: Tree) -> Tree:
            return jax.jvp(lambda x, y: ahead(x, y, sample), (x, y), tangents)[1]

        return linear._replace(product=product)

    def first_allocation(self) -> Allocation:
        blank = ravel_pytree(trees.zeros(self.fn.members[-1].result))[0]
        return allocation.start(blank.size, blank.dtype)

    def allocate(self, old: Allocation, x: Tree, y: Tree, sample: Tree) -> Allocation:
        nest = self.fn.holding(self.model_state).replace(forward=True, doublings=old.doublings)

        def measure(sample: Tree) -> jax.Array:
            found = jax.jvp(lambda x, y: nest.blocks(0, x, y, *sample), (x, y), _direction((x, y)))
            return jnp.stack([jax.vmap(lambda b: ravel_pytree(b)[0])(part) for part in found], 1)

        measured = measure(sample) if self.batch == 1 else jax.vmap(measure)(sample).mean(0)
        return allocation.adapt(old, measured, self.average.logarithmic, nest.depth)

    def strayed(self, sample: Tree) -> jax.Array:
        """Whether an id is out of range, at one draw of the members."""
        pairs = zip(self.fn.members, self.fn.one_draw(*sample), strict=True)
        return jnp.array([one.items.strayed(own[1][0]) for one, own in pairs if one.items]).any()
