"""The levels' expectations: exact sums over tables, large samples otherwise, both in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nasajax._jax import trees
from nasajax._jax.trees import Count, Flag, Scalar, Tree
from nasajax._levels.composition import BoundLevel, Composition, Linear, chain_rule
from nasajax._sampling.random import as_key, random_words
from nasajax._sampling.tables import Minibatch

_CHUNK_WORK = 2**18
_PROBES = 8
_FEW = 4  # Values, whose whole Jacobian costs less than a second pass over the data.

# Maps (samples, weights) to their weighted sum of a level, or of its pullback.
Summand = Callable[[Tree, jax.Array], Tree]
# Totals a summand over chunks, given the shapes of its result; or with True takes its maximum.
Expect = Callable[[Summand, Tree, bool], Tree]


def best(
    levels: Composition, x: Tree, key: jax.Array, draws: int
) -> tuple[jax.Array, Tree, jax.Array]:
    """Returns F(x), ∇F(x) and whether they are exact. Levels are sampled only if they must be."""
    exact: list[Flag] = []

    def choose(i: int, level: BoundLevel, y: Tree) -> Expect:
        by_draws = functools.partial(_sum_draws, level, x, stream(key, i), draws)
        if not isinstance(level.sampler, Minibatch):
            exact.append(not level.sampler.size)
            return by_draws
        exact.append(summed := _is_rowwise(level, x, y, stream(key, i)))
        return lambda *job: jax.lax.cond(
            summed, lambda: _sum_rows(level, 1, *job), lambda: by_draws(*job)
        )

    w, gradient = compose(levels, x, choose)
    return w[-1], gradient, jnp.all(jnp.array(exact))


def sampled(levels: Composition, x: Tree, key: jax.Array, draws: Count) -> tuple[jax.Array, Tree]:
    """F(x) and ∇F(x) from `draws` samples of each level."""
    w, gradient = compose(
        levels,
        x,
        lambda i, level, _: functools.partial(_sum_draws, level, x, stream(key, i), draws),
    )
    return w[-1], gradient


def over_draws(level: BoundLevel, x: Tree, y: Tree, source: jax.Array, draws: Count) -> Linear:
    """One level, averaged over `draws` fresh samples, in memory that does not grow with them."""
    # Small chunks, since these are often few, and the loop is fused only if its arrays are small.
    return _expected(level, x, y, functools.partial(_sum_draws, level, x, source, draws, most=8))


def over_tables(levels: Composition, x: Tree, stride: Scalar) -> tuple[jax.Array, Tree]:
    """F(x) and ∇F(x) of finite, rowwise levels, on one in every `stride` chunks of its rows."""

    def choose(i: int, level: BoundLevel, y: Tree) -> Expect:
        if isinstance(level.sampler, Minibatch):
            return functools.partial(_sum_rows, level, stride)
        return functools.partial(_sum_draws, level, x, None, 1)

    w, gradient = compose(levels, x, choose)
    return w[-1], gradient


def rowwise(levels: Composition, x: Tree, values: Tree, key: jax.Array) -> jax.Array:
    """Whether a pass over the tables gives each level's expectation, judged at these estimates."""
    verdicts = [
        _is_rowwise(level, x, y, stream(key, i))
        for i, (level, y) in enumerate(zip(levels, (None, *values), strict=True))
        if isinstance(level.sampler, Minibatch)
    ]
    return jnp.all(jnp.array([True, *verdicts]))


def stream(key: jax.Array, index: int) -> jax.Array:
    return as_key(random_words(key, index, 2))


def _draw(level: BoundLevel, source: jax.Array, number: Scalar, count: int) -> Tree:
    words = random_words(source, number, count * level.sampler.words)
    return jax.vmap(level.sampler.draw)(words.reshape(count, -1))


def compose(
    levels: Composition, x: Tree, choose: Callable[[int, BoundLevel, Tree], Expect]
) -> tuple[tuple[Tree, ...], Tree]:
    """Each level's value, and the gradient, with the expectations taken as `choose` says."""
    linears, y = [], None
    for i, level in enumerate(levels):
        linears.append(_expected(level, x, y, choose(i, level, y)))
        y = level.admit(linears[-1].value)
    return tuple(linear.value for linear in linears), chain_rule(linears)


def _expected(level: BoundLevel, x: Tree, y: Tree, expect: Expect) -> Linear:
    def evaluate(x: Tree, y: Tree, samples: Tree, weights: jax.Array) -> Tree:
        return jax.vmap(lambda sample, _: level(x, y, sample))(samples, weights)

    def weighted(offset: Tree, x: Tree, y: Tree, samples: Tree, weights: jax.Array) -> Tree:
        values = _averageable(level, evaluate(x, y, samples, weights), offset)
        return jax.tree.map(lambda v: jnp.sum(v.T * weights.astype(v.dtype), -1).T, values)

    peak = None
    if level.average.logarithmic:
        peak = expect(lambda *chunk: _highest(evaluate(x, y, *chunk)), level.result, True)
    if trees.size(level.result) <= _FEW:
        return _in_one_pass(level, functools.partial(weighted, peak), x, y, expect, peak)
    value = expect(functools.partial(weighted, peak, x, y), level.result, False)
    if level.average.logarithmic:
        value = trees.add(peak, jax.tree.map(jnp.log, value))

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
        return functools.reduce(trees.add, map(trees.scale, shares, rows), trees.zeros((x, y)))

    return Linear(mean if peak is None else trees.add(peak, jax.tree.map(jnp.log, mean)), pull)


def _averageable(level: BoundLevel, values: Tree, offset: Tree) -> Tree:
    if not level.average.logarithmic:
        return values
    return jax.tree.map(lambda v, o: jnp.exp(jnp.minimum(v - o, 40)), values, offset)


def _highest(values: Tree) -> Tree:
    return jax.tree.map(lambda v: v.max(0), values)


def _chunk(level: BoundLevel, limit: int) -> int:
    return max(1, min(limit, _CHUNK_WORK // level.work))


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


def _sum_draws(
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
    chunk = _chunk(level, most if trees.traced(draws) else int(draws))
    chunks = -(-draws // chunk)

    def take(state: Tree, i: Scalar) -> tuple[Tree, Tree]:
        return level.take_many(_draw(level, source, i, chunk), state, x)

    def term(state: Tree, i: jax.Array) -> tuple[Tree, Tree]:
        state, samples = take(state, i)
        return state, summand(
            samples, (i * chunk + jnp.arange(chunk) < draws) * (1 / jnp.asarray(draws, float))
        )

    state = level.start()
    if state is not None:  # Let a Markov chain forget its start.
        state = jax.lax.fori_loop(chunks, 2 * chunks, lambda i, s: take(s, i)[0], state)
    return accumulate(term, state, like, chunks, highest)


def _sum_rows(
    level: BoundLevel, stride: Scalar, summand: Summand, like: Tree, highest: bool
) -> Tree:
    """Cuts the table into batches of the level's own size, which it may be summing over."""
    sampler: Any = level.sampler
    size, rows = sampler.size, sampler.rows
    chunk = _chunk(level, rows // size)
    span, chunks = chunk * size, rows // (chunk * size)
    done, read = chunks * span, -(-chunks // stride)
    whole = (stride == 1) | (chunks == 0)
    weight = size / jnp.where(whole, rows, read * span).astype(float)

    def term(state: None, i: jax.Array) -> tuple[None, Tree]:
        def cut(table: jax.Array) -> jax.Array:
            part = jax.lax.dynamic_slice_in_dim(table, i * stride * span, span)
            return part.reshape(chunk, size, *table.shape[1:])

        return state, summand(jax.tree.map(cut, sampler.data), jnp.full(chunk, weight))

    total = accumulate(term, None, like, read, highest) if chunks else None
    if done == rows:
        return total
    # Pad the last batch with the last row, then take the padding back with a batch of that row.
    batches = -(-(rows - done) // size)
    index = jnp.minimum(done + jnp.arange((batches + 1) * size), rows - 1).reshape(-1, size)
    weights = jnp.full(batches + 1, size / rows).at[-1].set((rows - done - batches * size) / rows)
    rest = summand(sampler.take(index, None, None)[1], weights * whole)
    return rest if total is None else jax.tree.map(jnp.maximum if highest else jnp.add, total, rest)


def _is_rowwise(level: BoundLevel, x: Tree, y: Tree, source: jax.Array) -> Flag:
    """Whether the level sums or averages over rows, so that dealing them afresh changes no total.

    One that takes a batch's variance, say, has an expectation that no pass over the table gives.
    """
    sampler: Any = level.sampler
    if sampler.size == 1:
        return True
    index = _draw(level, source, 0, _PROBES)
    ordered = jnp.sort(index.ravel()).reshape(index.shape)

    def at(x: Tree, y: Tree, rows: jax.Array) -> Tree:
        return level(x, y, sampler.take(rows, None, None)[1])

    peak = _highest(jax.vmap(lambda rows: at(x, y, rows))(index))

    # An exponential magnifies the rounding of its argument.
    size = trees.total(jax.tree.map(jnp.abs, peak)) if level.average.logarithmic else 0

    # The slope matters too: at x = 0 many levels are zero whatever they do with their rows.
    def probe(rows: jax.Array) -> Tree:
        value, pull = jax.vjp(lambda x, y: _averageable(level, at(x, y, rows), peak), x, y)
        return value, pull(jax.tree.map(jnp.ones_like, value))

    def agree(values: jax.Array) -> jax.Array:
        error = jnp.abs(values[:_PROBES].sum(0) - values[_PROBES:].sum(0))
        rounding = jnp.finfo(values.dtype).eps * jnp.abs(values).sum(0).max()
        return jnp.all(error <= jnp.minimum(256 + size, 1e4) * rounding)

    values = jax.lax.map(probe, jnp.concatenate([index, ordered]))
    return jnp.all(jnp.array([agree(leaf) for leaf in jax.tree.leaves(values)]))
