"""F to second order about a point, by central differences along the axes of a metric.

Differences serve where autodiff's second derivative is wrong or absent: at kinks, through
`stop_gradient`, and for hand-written Jacobians.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._curvature.axes import Axes, matmul
from nasajax._curvature.model import Objective
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.trees import Tree
from nasajax._levels.composition import backward

_MOST_RADII = 8
_LOPSIDED = 100
_UNSTEADY = 0.1


class Local(NamedTuple):
    w: tuple[Tree, ...]  # Each level's value.
    cotangents: tuple[Tree, ...]  # The derivative of F in each.
    gradient: jax.Array


class Expansion(NamedTuple):
    x: jax.Array
    axes: Axes
    radius: jax.Array
    at: Local
    along: Local  # The derivative of each part along each axis.
    open: jax.Array  # For each axis, the sign of the side on which alone F is flat; or 0.

    @property
    def curvature(self) -> jax.Array:
        """In the axes' coordinates, where it is near the identity unless F is flat."""
        product = matmul(self.along.gradient, self.axes.rows.T)
        return (product + product.T) / 2


def around(x: jax.Array, axes: Axes, radius: jax.Array) -> jax.Array:
    """A point on either side of x along each axis."""
    return x + radius * jnp.concatenate([axes.rows, -axes.rows])


def expand(objective: Objective, x: jax.Array, axes: Axes, radius: jax.Array) -> Expansion:
    past = objective.past.replace(points=2 * len(x) + 1)

    def local(x: jax.Array) -> Local:
        linears = past.linearize(objective.unflatten(x))
        cotangents, gradient = backward(linears)
        w = tuple(level.admit(one.value) for level, one in zip(past.levels, linears, strict=True))
        return Local(w, cotangents, ravel_pytree(gradient)[0])

    found = jax.vmap(local)(jnp.concatenate([x[None], around(x, axes, radius)]))
    at, size = trees.first(found), len(x)
    changes = (found.gradient[1:] - at.gradient).reshape(2, size, size)
    up, down = (jnp.abs(jnp.sum(side * axes.rows, 1)) for side in changes)
    # Where F is flat on one side, as between separated classes, the other side's wall is no help.
    wall = jnp.maximum(_LOPSIDED * jnp.fmin(up, down), radius)
    only_up, only_down = ~(down < wall) & (up < wall), ~(up < wall) & (down < wall)

    def slope(a: jax.Array) -> jax.Array:
        ahead, behind = ((a[1 : size + 1] - a[0]).T, (a[0] - a[size + 1 :]).T)
        both = jnp.where(only_up, ahead, jnp.where(only_down, behind, (ahead + behind) / 2))
        return both.T / radius

    open_ = only_up.astype(x.dtype) - only_down
    return Expansion(x, axes, radius, at, jax.tree.map(slope, found), open_)


def blank_expansion(objective: Objective, x: jax.Array, axes: Axes) -> Expansion:
    """At x, with nothing known."""
    w = objective.blank(x).w
    along = jax.tree.map(lambda a: jnp.zeros((len(x), *a.shape), a.dtype), Local(w, w, x))
    return Expansion(x, axes, jnp.zeros((), x.dtype), Local(w, w, 0 * x), along, 0 * x)


def refine(objective: Objective, x: jax.Array, axes: Axes, radius: jax.Array) -> Expansion:
    """At the radius where the curvature depends least on the radius.

    A wide one blurs the curvature. A narrow one meets rounding, or at a kink too few rows.
    """
    Carry = tuple[Expansion, Expansion, jax.Array, jax.Array, jax.Array]
    close = jnp.finfo(x.dtype).eps ** 0.5

    def narrower(carry: Carry) -> Carry:
        best, last, least, number, _ = carry
        new = expand(objective, x, axes, 4 * radius / 4.0**number)
        # Over no rows at all, or far too many, a kink's curvature is steadily nothing.
        size = jnp.minimum(jnp.max(jnp.abs(new.curvature)), 1) + close
        change = jnp.max(jnp.abs(new.curvature - last.curvature)) / size
        change = jnp.where((number > 0) & jnp.isfinite(change), change, jnp.inf)
        # While a probe reaches across a corner of F, a narrower one finds more curvature.
        going = (change > close) & ((change <= 3 * least) | (least > _UNSTEADY))
        best = choose(change <= least, choose(change < jnp.inf, last, new), best)
        return best, new, jnp.minimum(change, least), number + 1, going

    blank = blank_expansion(objective, x, axes)
    carry = blank, blank, jnp.inf + 0 * radius, jnp.int32(0), jnp.array(True)
    return jax.lax.while_loop(lambda c: c[4] & (c[3] < _MOST_RADII), narrower, carry)[0]
