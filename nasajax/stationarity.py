"""Measures of how far a point is from stationary, given the gradient there."""

import jax
import jax.numpy as jnp

from nasajax import _trees
from nasajax._trees import Scalar, Tree
from nasajax.finders import finder
from nasajax.sets._base import Set


def descent(region: Set, x: Tree, gradient: Tree, length: Scalar = 1.0) -> Tree:
    """(x - project(x - length * gradient)) / length."""
    target = _trees.sub(x, _trees.scale(length, gradient))
    nearest, _ = finder(region).settle(region.shrink(target, length), x)
    # Written so that a step too small to change x is still reported, where the set is not in play.
    return _trees.add(gradient, _trees.scale(1 / length, _trees.sub(target, nearest)))


def lyapunov(region: Set, x: Tree, z: Tree, gradient: Tree) -> jax.Array:
    return _trees.square(descent(region, x, z)) + _trees.square(_trees.sub(z, gradient))


def gap(region: Set, x: Tree, gradient: Tree) -> jax.Array:
    """The Frank-Wolfe gap. For a convex F it bounds F(x) - min F."""
    if not region.bounded:
        return jnp.array(jnp.inf, _trees.square(x).dtype)
    vertex, _ = region.vertex(gradient, region.vertex_hint(x), 0.0)
    terms = jax.tree.map(lambda g, a, b: g * (a - b), gradient, x, vertex)
    # Terms that cancel to nothing prove no more than their rounding allows.
    rounding = _trees.total(jax.tree.map(lambda t: jnp.finfo(t.dtype).eps / 2 * jnp.abs(t), terms))
    return jnp.maximum(_trees.total(terms), rounding)


def stationarity(region: Set, x: Tree, gradient: Tree) -> jax.Array:
    """The gap on a bounded set. Otherwise the norm of the gradient, less what the set blocks."""
    if region.bounded:
        return gap(region, x, gradient)
    slope, size = (jnp.sqrt(_trees.square(v)) for v in (gradient, x))
    # A trial step of a hundredth of x, so that the measure holds in any units.
    length = jnp.where(size > 0, size, 1) / 100 / jnp.where(slope > 0, slope, 1)
    return jnp.sqrt(_trees.square(descent(region, x, gradient, length)))
