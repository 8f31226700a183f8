"""Measures of how far a point is from stationary, given the gradient there."""

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax.sets._base import Set


def descent(region: Set, x: Tree, gradient: Tree, length: Scalar = 1.0) -> Tree:
    """(x - project(x - length * gradient)) / length."""
    target = trees.sub(x, trees.scale(length, gradient))
    nearest, _ = region.project_fully(region.prox(target, length), x)
    # Written so that a step too small to change x is still reported, where the set is not in play.
    return trees.add(gradient, trees.scale(1 / length, trees.sub(target, nearest)))


def lyapunov(region: Set, x: Tree, z: Tree, gradient: Tree) -> jax.Array:
    return trees.square(descent(region, x, z)) + trees.square(trees.sub(z, gradient))


def gap(region: Set, x: Tree, gradient: Tree) -> jax.Array:
    """The Frank-Wolfe gap. For a convex F it bounds F(x) - min F."""
    if not region.bounded:
        return jnp.array(jnp.inf, trees.square(x).dtype)
    vertex, _ = region.vertex(gradient, region.vertex_hint(x), 0.0)
    terms = jax.tree.map(lambda g, a, b: g * (a - b), gradient, x, vertex)
    # Terms that cancel to nothing prove no more than their rounding allows.
    rounding = trees.total(jax.tree.map(lambda t: jnp.finfo(t.dtype).eps / 2 * jnp.abs(t), terms))
    return jnp.maximum(trees.total(terms), rounding)
