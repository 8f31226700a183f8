"""A dense metric M, held as conjugate axes: directions of unit curvature that do not interact.

The curvature is measured by differences of gradients along those axes. So it needs no second
derivatives, it sees a kink as the average curvature that the kink causes, and each measurement is
well conditioned once the last was roughly right. Nothing here calls LAPACK, which would cost a
sweep half of its threads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._jax.loops import choose
from nasajax._jax.trees import Count, Scalar
from nasajax.sets._base import norm

# One measurement divides an axis's curvature by at most the first, or by the second if it saw
# next to none. Above the third, the probe went too far to say more than that it did.
_DROP, _BLIND_DROP, _WILD = 1e4, 10.0, 1e3
_GROWTH = 100  # Of an old axis's curvature in the new metric, over that which was measured.


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision="highest")


def lengths(rows: jax.Array) -> jax.Array:
    return norm(rows, -1)[..., 0]


class Axes(NamedTuple):
    """M⁻¹ = rowsᵀ rows and M = dualᵀ dual. As roots, they hold raw units in float32."""

    rows: jax.Array
    dual: jax.Array

    @classmethod
    def diagonal(cls, lengths: jax.Array) -> Axes:
        return cls(jnp.diag(lengths), jnp.diag(1 / lengths))

    def scaled(self, factor: Scalar) -> Axes:
        return Axes(self.rows * factor, self.dual / factor)

    def energy(self, move: jax.Array) -> jax.Array:
        """moveᵀ M move."""
        return jnp.sum(matmul(self.dual, move) ** 2)

    @property
    def stiffness(self) -> jax.Array:
        """The root of M's diagonal."""
        return jnp.sqrt(jnp.sum(self.dual**2, 0))


def conjugate(
    rows: jax.Array, images: jax.Array, least: jax.Array, count: Count | None = None
) -> tuple[jax.Array, ...]:
    """Gram-Schmidt in the product of a matrix H, which is known by the `images` H rows.

    It takes the first `count` rows out of all that follow them.
    Returns the new rows and images, each one's curvature (absolute, and at least `least`), and in
    row j how much of new row j each old row held.
    """
    order, first = jnp.arange(len(rows)), jnp.maximum(jnp.abs(jnp.sum(rows * images, 1)), least)

    def eliminate(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rows, images, pivots, shares = carry
        own = jnp.maximum(jnp.abs(jnp.sum(rows * images, 1)), least)
        cross = jnp.where(order > j, matmul(rows, images[j]), 0)
        # No positive curvature breaks this bound, which tames any other (Gill and Murray).
        pivot = jnp.maximum(own[j], jnp.max(cross * (cross / jnp.minimum(own, first))) / 2)
        share = cross / pivot
        rows, images = (a - share[:, None] * a[j] for a in (rows, images))
        return rows, images, pivots.at[j].set(pivot), shares.at[j].add(share)

    count = len(rows) if count is None else count
    return jax.lax.fori_loop(
        0, count, eliminate, (rows, images, least, jnp.eye(len(rows), dtype=rows.dtype))
    )


def _steadied(axes: Axes, images: jax.Array, least: jax.Array) -> tuple[jax.Array, ...]:
    """`conjugate`, with a ridge as large as the images' errors if those would otherwise compound.

    They do where the curvature has low rank and probes cross kinks. Its asymmetry shows their size.
    """
    product = matmul(axes.rows, images.T)
    own = jnp.maximum(jnp.abs(jnp.diag(product)), least)
    error = own * lengths((product - product.T) / jnp.sqrt(own) / jnp.sqrt(own)[:, None])

    def attempt(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        ridge = carry[0] * error
        rows, _, pivots, shares = conjugate(axes.rows, images + ridge[:, None] * axes.dual, least)
        grown = ~jnp.all(matmul(pivots, shares**2) < _GROWTH * (own + ridge))
        return carry[0] + 1, grown & (carry[0] < 2), rows, pivots, shares

    zero = jnp.zeros((), own.dtype)
    first: tuple[jax.Array, ...] = zero, jnp.array(True), axes.rows, own, product
    return jax.lax.while_loop(lambda carry: carry[1], attempt, first)[2:]


def measured(
    axes: Axes,
    images: jax.Array,
    blur: jax.Array,
    longest: jax.Array,
    afresh: jax.Array,
    much: float = 8,
) -> tuple[Axes, jax.Array]:
    """New axes, from the old ones' `images` under the curvature, and whether they changed `much`.

    A curvature under `blur` is rounding. No entry of an axis is much longer than its `longest`.
    Unless they start `afresh`, a share of the old metric stays.
    """
    own = jnp.abs(jnp.sum(axes.rows * images, 1))
    tame, blind = own < _WILD, own <= blur
    kept = jnp.where(tame, ~afresh / jnp.where(blind, _BLIND_DROP, _DROP), _WILD).astype(own.dtype)
    # Without a ridge, exactly collinear parameters would wander off on rounding errors.
    ridge = jnp.finfo(own.dtype).eps ** 1.4 * jnp.sum(axes.dual**2, 0) + longest**-2
    images = jnp.where(tame[:, None], images, 0) + kept[:, None] * axes.dual + ridge * axes.rows
    least = jnp.maximum(kept, 1e-6 * jnp.abs(jnp.sum(axes.rows * images, 1)))
    rows, pivots, shares = _steadied(axes, images, least)
    changed = jnp.any(((pivots > much) | (pivots < 1 / much)) & ~(blind & afresh))
    roots = jnp.sqrt(pivots)[:, None]
    rows, dual = rows / roots, matmul(shares, axes.dual) * roots
    # One step of Newton and Schulz's, or rounding would let the two drift apart.
    drift = matmul(dual, rows.T) - jnp.eye(len(rows), dtype=rows.dtype)
    new = Axes(rows, dual - matmul(drift, dual))
    # If it has done so already, only the scale of each parameter is worth keeping.
    kept_in_step = jnp.max(jnp.sum(drift**2, 1)) < 0.25
    return choose(kept_in_step, new, Axes.diagonal(1 / axes.stiffness)), changed | ~kept_in_step


def after_step(axes: Axes, step: jax.Array, change: jax.Array) -> Axes:
    """The BFGS update for this `change` in the gradient, damped to a small factor either way."""
    s = matmul(axes.dual, step)
    length = lengths(s)
    s, y = s / length, matmul(axes.rows, change) / length
    ratio = jnp.sum(s * y)
    damped = jnp.clip(ratio, 1 / 4, 8)
    share = jnp.minimum(
        jnp.where(damped == ratio, 1, (damped - 1) / (ratio - 1)), 30 / lengths(y - s)
    )
    y = jnp.where(jnp.isfinite(share * ratio), s + share * (y - s), 8 * s)
    ratio = jnp.sum(s * y)
    v = s / jnp.sqrt(ratio) - y / ratio
    new = Axes(
        axes.rows + jnp.outer(v, matmul(s, axes.rows)),
        axes.dual - jnp.outer(s, matmul(v, axes.dual)) * jnp.sqrt(ratio),
    )
    return choose(jnp.isfinite(ratio), new, axes)
