"""The space in which a level's samples are averaged: as they are, or as logarithms."""

import math

import jax
import jax.numpy as jnp

from nasajax import _trees
from nasajax._trees import Node, Scalar, Tree

_MAX_SHARE = 4.0  # Of the estimate, the most that one sample may count for in the gradient.
_STALE = 10.0  # Samples this far below a logarithm's estimate suggest that x has left it behind.


def log_mean_exp(values: jax.Array, axis: int | None = None) -> jax.Array:
    """log(mean(exp(values))), which does not overflow."""
    values = _trees.widen(jnp.asarray(values))
    return jax.nn.logsumexp(values, axis) - math.log(jnp.size(values, axis))


class Plain(Node):
    """w estimates E G."""

    logarithmic = False

    def blend(self, w: Tree, sample: Tree, rate: Scalar, shift: Tree = None) -> Tree:
        """(1 - rate) w + rate G + shift, where `shift` is what a move does to this sample."""
        new = _trees.toward(w, sample, rate)
        return new if shift is None else _trees.add(new, shift)

    def weight(self, w: Tree, sample: Tree, rate: Scalar) -> Tree:
        """The factor that makes a sample's Jacobian one of w's, or None for 1."""
        return None

    def mean(self, samples: Tree) -> Tree:
        return _trees.mean(samples)

    def pool(self, rows: jax.Array, groups: jax.Array, sizes: jax.Array) -> jax.Array:
        """Replaces each row by the mean of its group."""
        return (jax.ops.segment_sum(rows, groups, len(groups))[groups].T / sizes).T


class Log(Plain):
    """w estimates log E exp G. Only differences are exponentiated, and none that is large."""

    logarithmic = True

    def blend(self, w: Tree, sample: Tree, rate: Scalar, shift: Tree = None) -> Tree:
        def one(w: jax.Array, g: jax.Array, shift: jax.Array | None = None) -> jax.Array:
            b = jnp.asarray(jnp.minimum(rate, 1), w.dtype)
            # An average of exponentials falls by only `rate` a step, however far the losses fell.
            w -= b * jnp.maximum(w - g - _STALE, 0)
            new = jnp.logaddexp(w + jnp.log1p(-b), g + jnp.log(b))
            if shift is None:
                return new
            limit = jnp.maximum(jnp.abs(shift), 1)
            return new + jnp.clip(self.weight(new, g, b) * shift, -limit, limit)

        return jax.tree.map(one, w, sample, *([] if shift is None else [shift]))

    def weight(self, w: Tree, sample: Tree, rate: Scalar) -> Tree:
        most = jnp.log(_MAX_SHARE / jnp.maximum(rate, 1e-6))
        return jax.tree.map(
            lambda w, g: jnp.exp(jnp.minimum(g - w, most.astype(w.dtype))), w, sample
        )

    def mean(self, samples: Tree) -> Tree:
        return jax.tree.map(lambda leaf: log_mean_exp(leaf, axis=0), samples)

    def pool(self, rows: jax.Array, groups: jax.Array, sizes: jax.Array) -> jax.Array:
        peak = jax.ops.segment_max(rows, groups, len(groups))[groups]
        return peak + jnp.log(super().pool(jnp.exp(rows - peak), groups, sizes))
