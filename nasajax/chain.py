"""A list of levels, checked against each other and staged for one shape of parameters."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nasajax import _trees
from nasajax._kernel import once
from nasajax._staging import Staged, stage
from nasajax._trees import Node, Scalar, Tree, describe
from nasajax.levels import Level, oracle, push
from nasajax.samplers import Markov, Minibatch, Sampler, Unused, random_words

_SETTING_LOCK = threading.RLock()


class Linear(NamedTuple):
    """One level's sample G, with products by the same sample's Jacobian."""

    value: Tree
    pull: Callable[[Tree], tuple[Tree, Tree]]

    def push(self, dx: Tree, dy: Tree) -> Tree:
        return push(self.pull, self.value, dx, dy)


class Link(Node):
    """One staged level. With `batch` above 1, its sample is that many draws, averaged."""

    static = ("batch",)

    def __init__(self, fn: Staged, sampler: Sampler, domain: Staged | None, batch: int) -> None:
        self.fn, self.sampler, self.domain, self.batch = fn, sampler, domain, batch

    def admit(self, y: Tree) -> Tree:
        return y if self.domain is None else self.domain(y)

    def draw(self, words: jax.Array) -> Tree:
        if self.batch == 1:
            return self.sampler.draw(words)
        return jax.vmap(self.sampler.draw)(words.reshape(self.batch, -1))

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        if self.batch == 1:
            return self.sampler.take(drawn, state, params)
        return self.take_many(drawn, state, params)

    def take_many(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        if state is None:
            return jax.vmap(lambda one: self.sampler.take(one, None, params))(drawn)
        return jax.lax.scan(lambda s, one: self.sampler.take(one, s, params), state, drawn)

    def __call__(self, params: Tree, y: Tree, sample: Tree) -> Tree:
        if self.batch == 1:
            return self.fn(params, y, sample)
        return _trees.mean(jax.vmap(lambda one: self.fn(params, y, one))(sample))


class Chain(Node):
    """The levels, innermost first. `twins` lists the groups of them that share a sampler."""

    static = ("twins",)

    def __init__(self, links: Sequence[Link], twins: tuple[tuple[int, ...], ...]) -> None:
        self.links, self.twins = tuple(links), twins

    @property
    def shapes(self) -> tuple[Tree, ...]:
        return tuple(link.fn.result for link in self.links)

    @property
    def samples(self) -> int:
        """The samples that one step draws."""
        return sum(link.sampler.size * link.batch for link in self.links)

    @property
    def work(self) -> int:
        """A rough count of the operations in one forward pass."""
        return sum(
            link.batch * (link.fn.work + _trees.size(link.sampler.example())) for link in self.links
        )

    @property
    def markov(self) -> bool:
        return any(isinstance(link.sampler, Markov) for link in self.links)

    @property
    def rows(self) -> list[int]:
        """The length of each level's table, for those that have one."""
        return [link.sampler.rows for link in self.links if isinstance(link.sampler, Minibatch)]

    @property
    def finite(self) -> bool:
        """Whether every level is deterministic or draws from a table."""
        return all(isinstance(link.sampler, Minibatch | Unused) for link in self.links)

    def unbatched(self) -> "Chain":
        return self.replace(links=tuple(link.replace(batch=1) for link in self.links))

    def start(self) -> tuple[Tree, ...]:
        return tuple(link.sampler.start() for link in self.links)

    def draw(self, key: jax.Array, number: Scalar) -> tuple[tuple[Tree, ...], jax.Array]:
        """Returns one step's draws, each level's from words of its own, and a spare word."""
        ends = np.cumsum([link.sampler.words * link.batch for link in self.links])
        *parts, spare = jnp.split(random_words(key, number, int(ends[-1]) + 1), ends)
        return tuple(link.draw(part) for link, part in zip(self.links, parts, strict=True)), spare[
            0
        ]

    def take(self, drawn: Tree, states: Tree, params: Tree) -> tuple[Tree, Tree]:
        """Returns the samplers' new states, and a sample for each level."""
        pairs = [
            link.take(one, state, params)
            for link, one, state in zip(self.links, drawn, states, strict=True)
        ]
        return tuple(state for state, _ in pairs), tuple(sample for _, sample in pairs)

    def admit(self, index: int, value: Tree) -> Tree:
        """Maps an estimate of level `index` into the domain of the level above."""
        return self.links[index + 1].admit(value) if index + 1 < len(self.links) else value

    def linearize(self, params: Tree, values: Tree, samples: Tree, fresh: Scalar) -> list[Linear]:
        """Samples each level at the estimate of the one below, or, if `fresh`, at its sample."""
        linears, y = [], None
        for i, (link, sample) in enumerate(zip(self.links, samples, strict=True)):
            linears.append(Linear(*jax.vjp(functools.partial(link, sample=sample), params, y)))
            y = once(_trees.select(fresh, self.admit(i, linears[-1].value), values[i]))
        return linears


def chain_rule(linears: Sequence[Linear]) -> Tree:
    """The sampled gradient: the product of the Jacobians, summed over levels that read params."""
    cotangent, parts = jnp.ones_like(linears[-1].value), []
    for linear in reversed(linears):
        direct, cotangent = linear.pull(cotangent)
        cotangent = once(cotangent)
        parts.append(direct)
    return functools.reduce(_trees.add, parts)


def as_levels(levels: Any) -> list[Level]:
    if not isinstance(levels, Sequence) or not levels:
        raise ValueError(f"levels must be a non-empty list, innermost first, but is {levels!r}.")
    for i, one in enumerate(levels):
        if not callable(one):
            raise TypeError(f"levels[{i}] is a {type(one).__name__}. Make it with nasajax.level.")
    return [one if isinstance(one, Level) else oracle(one) for one in levels]


def bind(levels: Any, params: Tree, batch: int = 1, samples: Sequence[Tree] | None = None) -> Chain:
    """Stages the levels. An entry of `samples` that is not None overrides that level's sampler."""
    levels, params = as_levels(levels), _trees.abstract(params)
    links: list[Link] = []
    y = None
    for i, one in enumerate(levels):
        try:
            links.append(_link(one, params, y, batch, None if samples is None else samples[i]))
        except Exception as error:
            given = f"y = {describe(y)} from levels[{i - 1}]" if i else "y = None"
            raise ValueError(
                f"levels[{i}] failed: {error}\nIt was given params = {describe(params)} and "
                f"{given}. Levels go innermost first, and each must take what the last returns."
            ) from error
        y = links[-1].fn.result
    if not isinstance(y, jax.ShapeDtypeStruct) or y.shape != ():
        raise ValueError(
            f"levels[{len(levels) - 1}], the last, must return a scalar, but returns "
            f"{describe(y)}. Reduce it with jnp.mean, or check that the innermost comes first."
        )
    groups: dict[Any, list[int]] = {}
    for i, (one, link) in enumerate(zip(levels, links, strict=True)):
        if one.sampler.source is not None and link.sampler.size:
            groups.setdefault(
                (id(one.sampler.source), describe(link.sampler.example())), []
            ).append(i)
    return Chain(links, tuple(tuple(group) for group in groups.values() if len(group) > 1))


@contextlib.contextmanager
def _checked_indices() -> Iterator[None]:
    """JAX otherwise reads y[3] of three entries as y[2]. The setting is global, hence the lock."""
    with _SETTING_LOCK:
        before = jax.config.values["jax_check_static_indices"]
        jax.config.update("jax_check_static_indices", True)
        try:
            yield
        finally:
            jax.config.update("jax_check_static_indices", before)


def _link(one: Level, params: Tree, y: Tree, batch: int, given: Tree) -> Link:
    """Stages a level to take and return float32 or wider, whatever the user's code works in."""

    def fn(x: Tree, y: Tree, sample: Tree) -> Tree:
        with _checked_indices():
            value = one.fn(_trees.cast(x, params), y, sample)
        if not jax.tree.leaves(value):
            raise ValueError(f"it returned {value!r} and must return an array or a pytree of them")
        return jax.tree.map(
            lambda leaf: jnp.asarray(leaf, _trees.wide_dtype(leaf, *jax.tree.leaves(x))), value
        )

    def domain(y: Tree) -> Tree:
        assert one.domain is not None
        inside = one.domain(y)
        if describe(inside) != describe(y):
            raise ValueError(f"its domain returns {describe(inside)}, and must keep the shape of y")
        return _trees.cast(inside, y)

    if y is None and one.domain is not None:
        raise ValueError(
            "the innermost level has no y, so no domain; restrict params by constraint="
        )
    wide = _trees.abstract(params, wide=True)
    sampler = one.sampler.bind(wide) if given is None else Unused()
    sample = sampler.example() if given is None else _trees.abstract(given)
    staged = stage(fn, wide, y, sample, differentiable=2)
    if one.keyed and not staged.reads(2):
        sampler = Unused()
    inside = None if one.domain is None else stage(domain, y)
    return Link(staged, sampler, inside, batch if sampler.size else 1)
