"""How a level's samples are averaged: as they are, or as logarithms."""

import math

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Scalar, Tree

_MAX_SHARE = 4.0  # Of the estimate, the most that one sample may count for in the gradient.
_STALE = 10.0  # Samples this far below a logarithm's estimate suggest that x has left it behind.


def log_mean_exp(values: jax.Array, axis: int | None = None) -> jax.Array:
    """log(mean(exp(values))), which does not overflow."""
    values = trees.widen(jnp.asarray(values))
    return jax.nn.logsumexp(values, axis) - math.log(jnp.size(values, axis))


class Mean(Node):
    """w estimates E G."""

    logarithmic = False
    least_share = 0.0  # Of a sample's weight in an item's row, the part that the gradient sees.

    def change(self, w: Tree, sample: Tree, rate: Scalar, shift: Tree = None) -> Tree:
        """Takes w to (1 - rate) w + rate G + shift, where `shift` is what a move does to G."""
        change = trees.scale(rate, trees.sub(sample, w))
        return change if shift is None else trees.add(change, shift)

    def weight(self, w: Tree, sample: Tree, rate: Scalar) -> Tree:
        """The factor that makes a sample's Jacobian one of w's, or None for 1."""
        return None

    def mean(self, samples: Tree) -> Tree:
        return trees.mean(samples)

    def pool(self, rows: jax.Array, groups: jax.Array, sizes: jax.Array) -> jax.Array:
        """Replaces each row by the mean of its group."""
        return (jax.ops.segment_sum(rows, groups, len(groups))[groups].T / sizes).T


class LogMeanExp(Mean):
    """w estimates log E exp G. Only differences are exponentiated, and none that is large."""

    logarithmic = True
    least_share = 0.5  # In a ratio, that bias cancels the one from the old row's noise.

    def change(self, w: Tree, sample: Tree, rate: Scalar, shift: Tree = None) -> Tree:
        def one(w: jax.Array, g: jax.Array, shift: jax.Array | None = None) -> jax.Array:
            b, lead = jnp.asarray(jnp.minimum(rate, 1), w.dtype), g - w
            # An average of exponentials falls by only `rate` a step, however far the losses fell.
            kept = jnp.log1p(-b) + b * jnp.minimum(lead + _STALE, 0)
            change = jnp.logaddexp(kept, lead + jnp.log(b))
            if shift is None:
                return change
            limit = jnp.maximum(jnp.abs(shift), 1)
            return change + jnp.clip(self.weight(change, lead, b) * shift, -limit, limit)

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
