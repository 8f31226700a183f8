"""Each sample's pull on the gradient and on F, through every level, and how those pulls spread.

A sample of level i moves F by its news, G - w, times F's derivative in w. Its pull on the gradient
is the derivative of that in x, which takes in how the sample's level bends those above it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._certify.expansion import Expansion
from nasajax._curvature.axes import matmul
from nasajax._curvature.model import Objective
from nasajax._jax import trees
from nasajax._jax.trees import Count, Scalar, Tree
from nasajax._levels import expectation


class Spread(NamedTuple):
    """Of the error in the gradient's slope along each axis, and last of the error in F.

    They are in units of the expansion's radius and of its square.
    """

    covariance: jax.Array
    doubt: jax.Array  # The variance of each estimated variance.


def _flat(tree: Tree) -> jax.Array:
    return ravel_pytree(tree)[0]


def pulls(objective: Objective, expansion: Expansion, i: int, samples: Tree) -> jax.Array:
    """A row for each of level i's samples, right up to a constant."""
    (x, axes, radius, at, along, _), level = expansion, objective.past.levels[i]
    w, cotangent, y = at.w[i], at.cotangents[i], at.w[i - 1] if i else None
    logarithmic = level.average.logarithmic

    def one(sample: Tree) -> tuple[jax.Array, ...]:
        value, pull = jax.vjp(lambda x, y: level(x, y, sample), objective.unflatten(x), y)
        news = expectation.averageable(level, value, w) if logarithmic else trees.sub(value, w)
        in_x, in_y = pull(trees.multiply(cotangent, news) if logarithmic else cotangent)
        return _flat(in_x), _flat(in_y), _flat(news)

    in_x, in_y, news = jax.vmap(one)(samples)
    bend = jax.vmap(_flat)(along.cotangents[i])
    if logarithmic:
        bend -= _flat(cotangent) * jax.vmap(_flat)(along.w[i])
    slopes = matmul(in_x, axes.rows.T) + matmul(news, bend.T)
    if i:
        slopes += matmul(in_y, jax.vmap(_flat)(along.w[i - 1]).T)
    value = matmul(news, _flat(cotangent))[:, None] / radius
    return (jnp.concatenate([slopes, value], 1) / radius).astype(x.dtype)


def spread(
    chunk: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    chunks: Count,
    seen: Scalar,
    of: Scalar,
) -> Spread:
    """Of a mean `of` so many pulls, from the `seen` ones that come in chunks, with weights."""

    def term(shift: jax.Array, index: jax.Array) -> tuple[jax.Array, Tree]:
        rows, weights = chunk(index)
        # About the first chunk's mean, or a large mean would cancel in float32.
        shift = jnp.where(index == 0, jnp.mean(rows, 0), shift)
        rows, weights = rows - shift, weights.astype(rows.dtype)
        weighted = weights[:, None] * rows
        return shift, (weighted.sum(0), matmul(weighted.T, rows), jnp.sum(weighted * rows**3, 0))

    shape = jax.eval_shape(chunk, jnp.int32(0))[0]
    zero = jnp.zeros(shape.shape[1], shape.dtype)
    like = zero, jnp.outer(zero, zero), zero
    mean, second, fourth = expectation.accumulate(term, zero, like, chunks, False)
    seen, of = (jnp.asarray(count, zero.dtype) for count in (seen, of))
    covariance = second - jnp.outer(mean, mean)
    doubt = jnp.maximum(fourth - jnp.diag(covariance) ** 2, 0) / seen
    return Spread(covariance / of, doubt / of / of)


def deviations(effect: jax.Array, covariance: jax.Array) -> jax.Array:
    """The deviation of each entry of effect @ error, with no square that could overflow."""
    top = jnp.max(jnp.abs(effect), 1)
    unit = effect / jnp.where(top > 0, top, 1)[:, None]
    return top * jnp.sqrt(jnp.maximum(jnp.sum(matmul(unit, covariance) * unit, 1), 0))
