"""Staged levels, and the passes through them that every estimator is made of."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.staging import Staged
from nasajax._jax.trees import Scalar, Tree, materialise
from nasajax._levels.averages import Mean
from nasajax._levels.items import Items, Visit
from nasajax._levels.level import push
from nasajax._sampling.random import random_words
from nasajax._sampling.samplers import Sampler, Unused
from nasajax._sampling.tables import Minibatch
from nasajax._support import checks

Draw = tuple[Tree, ...]  # One sample of each level.


class Move(NamedTuple):
    """What an estimator is told of one step. Lists run from the innermost level out."""

    x: Tree
    new_x: Tree
    dx: Tree
    w: tuple[Tree, ...]  # The estimate of each level. The last is that of F.
    z: Tree
    tau: jax.Array
    slow_tau: jax.Array  # For logarithms, whose rare large samples need an ever longer average.
    fresh: jax.Array  # Whether there are no estimates yet. tau is then 1.
    age: jax.Array  # The moves of x before this one; negative while x is held.
    key: jax.Array  # For randomness beyond the step's own draws.
    state: Tree  # The estimator's own.
    model_state: Tree
    lost: Tree  # What rounding took from dx, if that is known.
    corrected: int  # How many levels' estimates may be corrected by their Jacobians.
    speed: Scalar = 0  # How fast the moves of x make per-item rows stale.
    ahead: bool = False  # Whether `x` has been set to `new_x`.


class Linear(NamedTuple):
    """One level's sample G, with products by the same sample's Jacobian J."""

    value: Tree
    pull: Callable[[Tree], tuple[Tree, Tree]]  # Maps v to Jᵀv, in x and in y.
    model_state: Tree = None
    weight: Tree = None  # In log space, the sample's weight in the gradient.
    visit: Visit | None = None  # A per-item level's new rows.
    corrected: bool = True
    unseen: Scalar | None = None  # The share of dx that G does not hold already, if not all.
    product: Callable[[Tree, Tree], Tree] | None = None  # By J, if `pull` cannot be transposed.

    def push(self, dx: Tree, dy: Tree) -> Tree:
        """J (dx, dy), or None where the level's estimate takes no correction."""
        if not self.corrected:
            return None
        dx = dx if self.unseen is None else trees.scale(self.unseen, dx)
        return push(self.pull, self.value, dx, dy) if self.product is None else self.product(dx, dy)


@dataclasses.dataclass(eq=False, repr=False)
class BoundLevel(Node):
    """One staged level. With `batch` above 1, its sample is that many draws, averaged."""

    static = ("number", "batch", "work", "innermost", "dependent")

    number: int  # Its place in the user's list.
    fn: Staged  # (params, y, sample, model_state) -> (G, model_state).
    sampler: Sampler
    batch: int
    work: int  # A rough count of the operations for one draw.
    innermost: bool
    average: Mean
    items: Items | None
    dependent: bool  # Whether it is per-item or conditional. Its sample is then (own, request).
    ask: Staged | None  # Above such a level: sample -> request, which is (ids, *data) or a case.
    model_state: Tree
    domain: Staged | None = None  # That of the level above.

    @property
    def result(self) -> Tree:
        """The shapes of G."""
        return self.fn.result[0]

    @property
    def scalar(self) -> bool:
        """Whether G is one number, and depends on x."""
        return getattr(self.result, "shape", None) == () and self.fn.reads(0)

    @property
    def costs(self) -> tuple[int, ...]:
        """The samples that a draw takes. In a nest, entry k is multiplied by the k-th power of a
        slot's draws."""
        return (self.sampler.size,)

    def __call__(self, x: Tree, y: Tree, sample: Tree) -> Tree:
        """G."""
        return self.evaluate(x, y, sample, self.model_state)[0]

    def linearize(self, x: Tree, y: Tree, sample: Tree, model_state: Tree) -> Linear:
        value, pull, model_state = jax.vjp(
            lambda x, y: self.evaluate(x, y, sample, model_state), x, y, has_aux=True
        )
        if not self.scalar:
            return Linear(value, pull, model_state)
        # A scalar's gradient serves both products, which saves a pass through the model.
        gradient = pull(jnp.ones_like(value))
        return Linear(value, lambda cotangent: trees.scale(cotangent, gradient), model_state)

    def rate(self, move: Move) -> jax.Array:
        """The level's tau."""
        return move.slow_tau if self.average.logarithmic else move.tau

    def change(
        self, w: Tree, value: Tree, move: Move, shift: Tree = None, tau: Tree = None
    ) -> Tree:
        """w⁺ - w, where w⁺ = (1 - tau) w + tau value + shift.

        It works in log space if the level does, and keeps w⁺ in the domain of the level above.
        A per-item level's rows follow their own rule.
        """
        if self.items is not None:
            return None
        if not self.innermost:  # The first change of the level below is from nothing.
            shift = jax.tree.map(lambda leaf: jnp.where(move.fresh, 0, leaf), shift)
        change = self.average.change(w, value, self.rate(move) if tau is None else tau, shift)
        if self.domain is not None:
            new = trees.add(w, change)
            change = trees.add(change, trees.sub(self.domain(new), new))
        return materialise(change)

    def admit(self, w: Tree) -> Tree:
        """Maps an estimate of this level into the domain of the level above."""
        return w if self.domain is None else self.domain(w)

    def evaluate(self, x: Tree, y: Tree, sample: Tree, model_state: Tree) -> tuple[Tree, Tree]:
        if self.batch == 1:
            return self.fn(x, y, sample, model_state)
        values, states = jax.vmap(lambda one: self.fn(x, y, one, model_state))(sample)
        return self.average.mean(values), trees.first(states)

    def draw(self, words: jax.Array) -> Tree:
        if self.batch == 1:
            return self.sampler.draw(words)
        return jax.vmap(self.sampler.draw)(words.reshape(self.batch, -1))

    def start(self) -> Tree:
        return trees.strong(self.sampler.start())

    def take(self, drawn: Tree, state: Tree, x: Tree) -> tuple[Tree, Tree]:
        moved, sample = self.sampler.take(drawn, state, x)
        return checks.carried(moved, state, "sampler's state"), sample

    def take_many(
        self, drawn: Tree, state: Tree, x: Tree, count: int | None = None
    ) -> tuple[Tree, Tree]:
        """The `count` is needed where a sampler draws nothing ahead, as an iterator's does."""
        if state is None:
            return jax.vmap(lambda one: self.take(one, None, x))(drawn)
        return jax.lax.scan(lambda state, one: self.take(one, state, x), state, drawn, count)


class Composition(Node):
    """The sequence of levels, innermost first. `shared` lists the groups that share a sampler."""

    static = ("shared",)

    def __init__(self, levels: Sequence[BoundLevel], shared: tuple[tuple[int, ...], ...]) -> None:
        self.levels, self.shared = tuple(levels), shared

    def __len__(self) -> int:
        return len(self.levels)

    def __iter__(self) -> Iterator[BoundLevel]:
        return iter(self.levels)

    def __getitem__(self, index: int) -> BoundLevel:
        return self.levels[index]

    def linearize(self, x: Tree, w: Sequence[Tree], samples: Draw, move: Move) -> list[Linear]:
        """Samples each level at x and the estimate of the one below, or if fresh at its sample."""
        linears, y, model_state, corrected = [], None, move.model_state, move.corrected
        stacked = sum(level.items is not None for level in self) > 1
        for i, (level, own, sample) in enumerate(zip(self, w, samples, strict=True)):
            linear, visit = level.linearize(x, y, sample, model_state), None
            if level.items is None:
                own = trees.select(move.fresh, level.admit(linear.value), own)
                weight = level.average.weight(own, linear.value, move.slow_tau)
            else:
                ids, average = sample[1][0], level.average
                visit, read, rates = level.items.visit(
                    own, ids, linear.value, average, move.speed, stacked
                )
                own = level.admit(trees.select(move.fresh, linear.value, read))
                weight = jax.vmap(level.average.weight)(own, linear.value, rates)
                # Rows that are not sampled would miss a correction, and so would all above.
                corrected = 0
            unseen = 1 - level.rate(move) if move.ahead else None
            linears.append(
                Linear(*linear[:3], weight, visit, i < corrected, unseen, linear.product)
            )
            y, model_state = materialise(own), linear.model_state
        return linears

    @property
    def samples(self) -> int:
        """The samples that one draw of every level takes, less those inside nests."""
        return sum(level.costs[0] * level.batch for level in self)

    @property
    def work(self) -> int:
        """A rough count of the operations in one forward pass."""
        return sum(level.batch * level.work for level in self)

    @property
    def markov(self) -> bool:
        return any(level.sampler.markov for level in self)

    @property
    def consumed(self) -> bool:
        return any(level.sampler.consumed for level in self)

    @property
    def itemised(self) -> bool:
        return any(level.items is not None for level in self)

    @property
    def rows(self) -> list[int]:
        """The length of each level's table, for those that have one."""
        return [level.sampler.rows for level in self if isinstance(level.sampler, Minibatch)]

    @property
    def finite(self) -> bool:
        """Whether every level is deterministic or draws from a table."""
        return all(isinstance(level.sampler, Minibatch | Unused) for level in self)

    def clamped(self, w: Sequence[Tree]) -> jax.Array:
        """The index of the first level whose `domain` changes its input, or else 0."""
        index = jnp.int32(0)
        for level, own in reversed(list(zip(self, w, strict=True))):
            if level.domain is not None:
                before, after = ravel_pytree(own)[0], ravel_pytree(level.admit(own))[0]
                changed = jnp.any(jnp.abs(after - before) > 1e-3 * jnp.abs(before))
                index = jnp.where(changed, level.number + 1, index)
        return index

    def unbatched(self) -> Composition:
        return self.replace(levels=tuple(level.replace(batch=1) for level in self))

    def draw(self, key: jax.Array, number: Scalar, draws: int) -> tuple[list[Tree], jax.Array]:
        """Returns one step's draws, each level's from words of its own, and a spare word."""
        ends = np.cumsum([level.sampler.words * level.batch for level in self] * draws)
        *parts, spare = jnp.split(random_words(key, number, int(ends[-1]) + 1), ends)
        words = iter(parts)
        return [[level.draw(next(words)) for level in self] for _ in range(draws)], spare[0]

    def take(self, drawn: Tree, states: Tree, x: Tree) -> tuple[Tree, Draw]:
        """Returns the samplers' new states, and a sample for each level."""
        moved, samples, request = [], [], None
        # From the top, since a dependent level is sampled at what is asked of it.
        for level, one, state in reversed(list(zip(self, drawn, states, strict=True))):
            state, sample = (level.take if level.batch == 1 else level.take_many)(one, state, x)
            sample = (sample, request) if level.dependent else sample
            request = None if level.ask is None else level.ask(sample)
            moved.append(state)
            samples.append(sample)
        return tuple(moved[::-1]), tuple(samples[::-1])


def clamping(index: int) -> str:
    return (
        f"The domain of levels[{index}] changes that level's input at the answer, so the answer is "
        "not F's. A domain is for keeping noisy estimates in range: move its limit past the true "
        "value. If the limit is meant to be part of F, write it into the level's function."
    )


def chain_rule(linears: Sequence[Linear]) -> Tree:
    """The sampled gradient: the product of the Jacobians, summed over levels that read x."""
    return backward(linears)[1]


def backward(linears: Sequence[Linear]) -> tuple[tuple[Tree, ...], Tree]:
    """The derivative of F in each level's value, and the gradient."""
    cotangent, cotangents, parts = jnp.ones_like(linears[-1].value), [], []
    for linear in reversed(linears):
        cotangents.append(cotangent)
        if linear.weight is not None:
            cotangent = jax.tree.map(operator.mul, cotangent, linear.weight)
        direct, cotangent = linear.pull(cotangent)
        cotangent = materialise(cotangent)
        parts.append(direct)
    return tuple(cotangents[::-1]), functools.reduce(trees.add, parts)
