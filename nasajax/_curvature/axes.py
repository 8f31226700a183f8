"""A dense metric M, held as conjugate axes: directions of unit curvature that do not interact.

The curvature is measured by differences of gradients along those axes. So it needs no second
derivatives, it sees a kink as the average curvature that the kink causes, and each measurement is
well conditioned once the last was roughly right. Nothing here calls LAPACK, which would cost a
sweep half of its threads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._jax.trees import Scalar
from nasajax.sets._base import norm

# One measurement divides an axis's curvature by at most the first, or by the second if it saw
# next to none. Above the third, the probe went too far to say more than that it did.
_DROP, _BLIND_DROP, _WILD = 1e4, 3.0, 1e3


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def lengths(rows: jax.Array) -> jax.Array:
    return norm(rows, -1)[..., 0]


class Axes(NamedTuple):
    """M⁻¹ = rowsᵀ rows and M = dualᵀ dual. As roots, they hold raw units in float32."""

    rows: jax.Array
    dual: jax.Array

    @classmethod
    def diagonal(cls, lengths: jax.Array) -> "Axes":
        return cls(jnp.diag(lengths), jnp.diag(1 / lengths))

    def scaled(self, factor: Scalar) -> "Axes":
        return Axes(self.rows * factor, self.dual / factor)

    def energy(self, move: jax.Array) -> jax.Array:
        """moveᵀ M move."""
        return jnp.sum(matmul(self.dual, move) ** 2)

    @property
    def stiffness(self) -> jax.Array:
        """The root of M's diagonal."""
        return jnp.sqrt(jnp.sum(self.dual**2, 0))


def conjugate(
    rows: jax.Array, images: jax.Array, least: jax.Array, count: int | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gram-Schmidt in the product of a matrix H, which is known by the `images` H rows.

    It takes the first `count` rows out of all that follow them. A row with no image is left alone.
    Returns the new rows and images, and each one's curvature: absolute, and at least `least`.
    """
    order, known = jnp.arange(len(rows)), jnp.any(images != 0, 1)

    def eliminate(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rows, images, pivots = carry
        own = jnp.maximum(jnp.abs(jnp.sum(rows * images, 1)), least)
        cross = jnp.where((order > j) & known, matmul(rows, images[j]), 0)
        # No positive curvature breaks this bound, which tames any other (Gill and Murray).
        pivot = jnp.maximum(own[j], jnp.max(cross * (cross / own)) / 2)
        share = cross / pivot
        rows, images = (a - share[:, None] * a[j] for a in (rows, images))
        return rows, images, pivots.at[j].set(pivot)

    count = len(rows) if count is None else count
    return jax.lax.fori_loop(0, count, eliminate, (rows, images, least))


def _inverse(lower: jax.Array) -> jax.Array:
    """Of a triangular matrix. Updating the inverse beside it would let the two drift apart."""

    def substitute(j: jax.Array, found: jax.Array) -> jax.Array:
        unit = jnp.arange(len(lower)) == j
        return found.at[j].set((unit - matmul(lower[j], found)) / lower[j, j])

    return jax.lax.fori_loop(0, len(lower), substitute, jnp.zeros_like(lower))


def measured(axes: Axes, images: jax.Array, longest: jax.Array, safe: jax.Array) -> tuple[Axes, jax.Array]:
    """New axes, from the old ones' `images` under the curvature, and whether they changed much.

    No axis grows past the length `longest`.
    """
    own = jnp.abs(jnp.sum(axes.rows * images, 1))
    tame, blind = own < _WILD, own < 1e-7
    # Without a ridge, exactly collinear parameters would wander off on rounding errors.
    ridge = jnp.finfo(own.dtype).eps ** 1.4 * axes.rows * jnp.sum(axes.dual**2, 0)
    least = jnp.maximum(jnp.sum((axes.rows / longest) ** 2, 1), 1 / jnp.where(blind, _BLIND_DROP, _DROP))
    least = jnp.where(tame, jnp.fmin(least, 1), jnp.where(own < jnp.inf, jnp.minimum(own, _WILD**2), jnp.where(safe > 0, jnp.clip(jnp.sum((axes.rows / safe) ** 2, 1), _WILD, 1e12), _WILD)))
    images = jnp.where((tame & ~blind)[:, None], images + ridge, 0)
    rows, _, pivots = conjugate(axes.rows, images, least.astype(own.dtype))
    changed = jnp.any(((pivots > 8) | (pivots < 1 / 8)) & ~blind)
    rows /= jnp.sqrt(pivots)[:, None]
    return Axes(rows, _inverse(rows).T), changed
