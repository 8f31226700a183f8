"""The levels' expectations and their derivatives, from sums that are taken in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nasajax._jax import trees
from nasajax._jax.trees import Count, Scalar, Tree
from nasajax._levels.composition import BoundLevel, Composition, Linear
from nasajax._sampling.random import as_key, random_words

_CHUNK_WORK = 2**18
_FEW = 4  # Values, whose whole Jacobian costs less than a second pass over the data.

# Maps (samples, weights) to their weighted sum of a level, or of its pullback.
Summand = Callable[[Tree, jax.Array], Tree]
# Totals a summand over chunks, given the shapes of its result; or with True takes its maximum.
Expect = Callable[[Summand, Tree, bool], Tree]
Choose = Callable[[int, BoundLevel], Expect]


def over_draws(level: BoundLevel, x: Tree, y: Tree, source: jax.Array, draws: Count) -> Linear:
    """One level, averaged over `draws` fresh samples, in memory that does not grow with them."""
    # Small chunks, since these are often few, and the loop is fused only if its arrays are small.
    return _expected(level, x, y, functools.partial(sum_draws, level, x, source, draws, most=8))


def stream(key: jax.Array, index: int) -> jax.Array:
    return as_key(random_words(key, index, 2))


def _draw(level: BoundLevel, source: jax.Array, number: Scalar, count: int) -> Tree:
    words = random_words(source, number, count * level.sampler.words)
    return jax.vmap(level.sampler.draw)(words.reshape(count, -1))


def compose(levels: Composition, x: Tree, choose: Choose) -> list[Linear]:
    """Each level's value and Jacobian, with the expectations taken as `choose` says."""
    linears, y = [], None
    for i, level in enumerate(levels):
        linears.append(_expected(level, x, y, choose(i, level)))
        y = level.admit(linears[-1].value)
    return linears


def values(levels: Composition, x: Tree, choose: Choose) -> tuple[Tree, ...]:
    """The values alone, which autodiff can go through if the chunks are counted in Python."""
    w, y = [], None
    for i, level in enumerate(levels):
        expect = choose(i, level)
        w.append(_value(level, x, y, expect, _peak(level, x, y, expect)))
        y = level.admit(w[-1])
    return tuple(w)


def _evaluate(level: BoundLevel, x: Tree, y: Tree, samples: Tree, weights: jax.Array) -> Tree:
    return jax.vmap(lambda sample, _: level(x, y, sample))(samples, weights)


def _weighted(
    level: BoundLevel, offset: Tree, x: Tree, y: Tree, samples: Tree, weights: jax.Array
) -> Tree:
    values = averageable(level, _evaluate(level, x, y, samples, weights), offset)
    return jax.tree.map(lambda v: jnp.sum(v.T * weights.astype(v.dtype), -1).T, values)


def _peak(level: BoundLevel, x: Tree, y: Tree, expect: Expect) -> Tree:
    """In log space, the largest sample, which keeps every exponential in range."""
    if not level.average.logarithmic:
        return None
    peak = expect(lambda *chunk: _highest(_evaluate(level, x, y, *chunk)), level.result, True)
    return jax.lax.stop_gradient(peak)


def _value(level: BoundLevel, x: Tree, y: Tree, expect: Expect, peak: Tree) -> Tree:
    mean = expect(functools.partial(_weighted, level, peak, x, y), level.result, False)
    return mean if peak is None else trees.add(peak, jax.tree.map(jnp.log, mean))


def _expected(level: BoundLevel, x: Tree, y: Tree, expect: Expect) -> Linear:
    weighted, peak = functools.partial(_weighted, level), _peak(level, x, y, expect)
    if trees.size(level.result) <= _FEW:
        return _in_one_pass(level, functools.partial(weighted, peak), x, y, expect, peak)
    value = _value(level, x, y, expect, peak)

    def pull(cotangent: Tree) -> tuple[Tree, Tree]:
        # A second pass over the data, so that memory does not grow with it.
        def summand(*chunk: Tree) -> Tree:
            return jax.vjp(lambda x, y: weighted(value, x, y, *chunk), x, y)[1](cotangent)

        return expect(summand, (x, y), False)

    return Linear(value, pull)


def _in_one_pass(
    level: BoundLevel, weighted: Callable[..., Tree], x: Tree, y: Tree, expect: Expect, peak: Tree
) -> Linear:
    blank, unflatten = ravel_pytree(trees.zeros(level.result))

    def summand(*chunk: Tree) -> Tree:
        value, pull = jax.vjp(lambda x, y: weighted(x, y, *chunk), x, y)
        return value, [pull(unflatten(unit)) for unit in np.eye(blank.size, dtype=blank.dtype)]

    mean, rows = expect(summand, (level.result, [(x, y)] * blank.size), False)

    def pull(cotangent: Tree) -> tuple[Tree, Tree]:
        shares = ravel_pytree(cotangent)[0] / (1 if peak is None else ravel_pytree(mean)[0])
        return functools.reduce(
            trees.add, map(trees.scale, shares, rows, strict=True), trees.zeros((x, y))
        )

    return Linear(mean if peak is None else trees.add(peak, jax.tree.map(jnp.log, mean)), pull)


def averageable(level: BoundLevel, values: Tree, offset: Tree) -> Tree:
    if not level.average.logarithmic:
        return values
    return jax.tree.map(lambda v, o: jnp.exp(jnp.minimum(v - o, 40)), values, offset)


def _highest(values: Tree) -> Tree:
    return jax.tree.map(lambda v: v.max(0), values)


def accumulate(
    term: Callable[[Tree, jax.Array], tuple[Tree, Tree]],
    state: Tree,
    like: Tree,
    count: Scalar,
    highest: bool,
) -> Tree:
    """Kahan's sum of `count` terms, which keeps float32 accurate over millions of rows."""

    def add(i: jax.Array, carry: tuple[Tree, Tree, Tree]) -> tuple[Tree, Tree, Tree]:
        state, total, lost = carry
        state, value = term(state, i)
        if highest:
            return state, jax.tree.map(jnp.maximum, total, value), lost
        value = trees.sub(value, lost)
        new = trees.add(total, value)
        return state, new, trees.sub(trees.sub(new, total), value)

    start = jax.tree.map(lambda a: jnp.full(a.shape, -jnp.inf if highest else 0, a.dtype), like)
    return jax.lax.fori_loop(0, count, add, (state, start, trees.zeros(like)))[1]


def sum_draws(
    level: BoundLevel,
    x: Tree,
    source: Any,
    draws: Count,
    summand: Summand,
    like: Tree,
    highest: bool,
    most: int = 256,
) -> Tree:
    sampler = level.sampler
    if not sampler.size:
        return summand(sampler.take(None, None, x)[1][None], jnp.ones(1))
    chunk = max(1, min(most if trees.traced(draws) else int(draws), _CHUNK_WORK // level.work))
    chunks = -(-draws // chunk)

    def take(state: Tree, i: Scalar) -> tuple[Tree, Tree]:
        return level.take_many(_draw(level, source, i, chunk), state, x, chunk)

    def term(state: Tree, i: jax.Array) -> tuple[Tree, Tree]:
        state, samples = take(state, i)
        return state, summand(
            samples, (i * chunk + jnp.arange(chunk) < draws) * (1 / jnp.asarray(draws, float))
        )

    state = level.start()
    if state is not None:  # Let a Markov chain forget its start.
        state = jax.lax.fori_loop(chunks, 2 * chunks, lambda i, s: take(s, i)[0], state)
    return accumulate(term, state, like, chunks, highest)
