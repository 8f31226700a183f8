"""The levels' expectations: exact sums over tables, large samples otherwise, both in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nasajax import _trees
from nasajax._trees import Scalar, Tree
from nasajax.chain import Chain, Linear, Link, chain_rule
from nasajax.samplers import Minibatch, random_words

_CHUNK_WORK = 2**18
_PROBES = 8

# Maps (samples, weights) to their weighted sum of a level, or of its pullback.
Summand = Callable[[Tree, jax.Array], Tree]


def value_and_gradient(
    chain: Chain, x: Tree, key: jax.Array, draws: int, rowwise: bool = False
) -> tuple[jax.Array, Tree, jax.Array]:
    """Returns F(x), ∇F(x) and whether they are exact. `rowwise` vouches for every table's level."""
    linears, y, exact = [], None, jnp.array(True)
    for i, link in enumerate(chain.links):
        words = functools.partial(_words, key, i, link)
        summed: Any = not link.sampler.size
        if isinstance(link.sampler, Minibatch):
            summed = rowwise or _is_rowwise(link, x, y, words)
        linears.append(_expected(link, x, y, words, draws, summed))
        y, exact = chain.admit(i, linears[-1].value), exact & summed
    return linears[-1].value, chain_rule(linears), exact


def _words(key: jax.Array, index: int, link: Link, number: Scalar, count: int) -> jax.Array:
    stream = jax.random.wrap_key_data(random_words(key, index, 2), impl="philox4x32")
    return random_words(stream, number, count * link.sampler.words).reshape(count, -1)


def _expected(link: Link, x: Tree, y: Tree, words: Any, draws: int, summed: Any) -> Linear:
    def weighted(x: Tree, y: Tree, samples: Tree, weights: jax.Array) -> Tree:
        values = jax.vmap(lambda sample, _: link(x, y, sample))(samples, weights)
        return jax.tree.map(
            lambda v: jnp.sum(v * jnp.expand_dims(weights.astype(v.dtype), range(1, v.ndim)), 0), values
        )

    def expect(summand: Summand, like: Tree) -> Tree:
        sampled = functools.partial(_over_draws, summand, like, link, x, words)
        if not isinstance(link.sampler, Minibatch):
            return sampled(draws if link.sampler.size else 1)
        exact = functools.partial(_over_rows, summand, like, link)
        return exact() if summed is True else jax.lax.cond(summed, exact, lambda: sampled(draws))

    def pull(cotangent: Tree) -> tuple[Tree, Tree]:
        # A second pass over the data, so that memory does not grow with it.
        return expect(
            lambda *chunk: jax.vjp(lambda x, y: weighted(x, y, *chunk), x, y)[1](cotangent), (x, y)
        )

    return Linear(expect(functools.partial(weighted, x, y), link.fn.result), pull)


def _chunk(link: Link, limit: int) -> int:
    return max(1, min(limit, _CHUNK_WORK // (link.fn.work + _trees.size(link.sampler.example()))))


def _accumulate(term: Callable[[Tree, Any], tuple[Tree, Tree]], state: Tree, like: Tree, count: int) -> Tree:
    """Kahan's sum of `count` terms, which keeps float32 accurate over millions of rows."""

    def add(i: jax.Array, carry: Any) -> Any:
        state, total, lost = carry
        state, value = term(state, i)
        value = _trees.sub(value, lost)
        new = _trees.add(total, value)
        return state, new, _trees.sub(_trees.sub(new, total), value)

    return jax.lax.fori_loop(0, count, add, (state, _trees.zeros(like), _trees.zeros(like)))[1]


def _over_draws(summand: Summand, like: Tree, link: Link, x: Tree, words: Any, draws: int) -> Tree:
    chunk = _chunk(link, draws)
    chunks = -(-draws // chunk)
    chunk = -(-draws // chunks)
    sampler = link.sampler

    def take(state: Tree, i: Scalar) -> tuple[Tree, Tree]:
        drawn = jax.vmap(sampler.draw)(words(i, chunk))
        if state is None:
            return jax.vmap(lambda one: sampler.take(one, None, x), axis_size=chunk)(drawn)
        return jax.lax.scan(lambda state, one: sampler.take(one, state, x), state, drawn)

    def term(state: Tree, i: jax.Array) -> tuple[Tree, Tree]:
        state, samples = take(state, i)
        return state, summand(samples, jnp.full(chunk, 1 / (chunk * chunks)))

    state = sampler.start()
    if state is not None:  # Let a Markov chain forget its start.
        state = jax.lax.fori_loop(chunks, 2 * chunks, lambda i, s: take(s, i)[0], state)
    return _accumulate(term, state, like, chunks)


def _over_rows(summand: Summand, like: Tree, link: Link) -> Tree:
    """Cuts the table into batches of the level's own size, which it may be summing over."""
    sampler: Any = link.sampler
    size, rows = sampler.size, sampler.rows
    chunk = _chunk(link, rows // size)
    chunks = rows // (chunk * size)

    def term(state: None, i: jax.Array) -> tuple[None, Tree]:
        def cut(table: jax.Array) -> jax.Array:
            part = jax.lax.dynamic_slice_in_dim(table, i * chunk * size, chunk * size)
            return part.reshape(chunk, size, *table.shape[1:])

        return state, summand(jax.tree.map(cut, sampler.data), jnp.full(chunk, size / rows))

    total = _accumulate(term, None, like, chunks) if chunks else _trees.zeros(like)
    done = chunks * chunk * size
    if done == rows:
        return total
    # Pad the last batch with the last row, then take the padding back with a batch of that row.
    batches = -(-(rows - done) // size)
    index = jnp.minimum(done + jnp.arange((batches + 1) * size), rows - 1).reshape(-1, size)
    weights = jnp.full(batches + 1, size / rows).at[-1].set((rows - done - batches * size) / rows)
    return _trees.add(total, summand(sampler.take(index, None, None)[1], weights))


def _is_rowwise(link: Link, x: Tree, y: Tree, words: Any) -> Any:
    """Whether the level sums or averages over rows, so that dealing them afresh changes no total.

    One that takes a batch's variance, say, has an expectation that no pass over the table gives.
    """
    sampler: Any = link.sampler
    if sampler.size == 1:
        return True
    index = jax.vmap(sampler.draw)(words(0, _PROBES))
    ordered = jnp.sort(index.ravel()).reshape(index.shape)
    # The slope matters too: at x = 0 many levels are zero whatever they do with their rows.
    def probe(rows: jax.Array) -> Tree:
        sample = sampler.take(rows, None, None)[1]
        value, pull = jax.vjp(lambda x, y: link(x, y, sample), x, y)
        return value, pull(jax.tree.map(jnp.ones_like, value))

    def agree(values: jax.Array) -> jax.Array:
        error = jnp.abs(values[:_PROBES].sum(0) - values[_PROBES:].sum(0))
        return jnp.all(error <= 256 * jnp.finfo(values.dtype).eps * jnp.abs(values).sum(0).max())

    values = jax.lax.map(probe, jnp.concatenate([index, ordered]))
    return jnp.all(jnp.array([agree(leaf) for leaf in jax.tree.leaves(values)]))
