"""Convex penalties, which a proximal step handles exactly. Pass one as `constraint=`.

A pytree may mix penalties, sets and None, one for each part of the parameters.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._support import checks, labels
from nasajax.sets._base import Penalty, flatten, group_sums, setting, spread

__all__ = ["Group", "L1"]


class L1(Penalty):
    """sum(strength * |x|). `strength` is one number, or one for each parameter."""

    entrywise = True

    def __init__(self, strength: Tree) -> None:
        strength = setting(strength, "strength")
        self.strength = checks.require(
            (flatten(strength) >= 0).all(), strength, lambda: "strength must be zero or more."
        )

    def bind(self, x: Tree) -> Self:
        return self.replace(strength=spread(self.strength, x, "strength"))

    def penalty(self, x: Tree) -> jax.Array:
        return trees.dot(trees.cast(self.strength, x), jax.tree.map(jnp.abs, x))

    def prox(self, x: Tree, length: Scalar) -> Tree:
        return self.prox_by_entry(x, jax.tree.map(lambda a: jnp.asarray(length, a.dtype), x))

    def prox_by_entry(self, x: Tree, lengths: Tree) -> Tree:
        reach = jax.tree.map(jnp.multiply, lengths, trees.cast(self.strength, x))
        return jax.tree.map(lambda a, r: a - jnp.clip(a, -r, r), x, reach)


class Group(Penalty):
    """strength * the sum of the groups' Euclidean norms, which sets whole groups to zero.

    `groups` gives each parameter's group, in any codes, and is broadcast to the parameters: a
    column of codes makes groups of a matrix's rows.
    """

    static = ("count",)

    def __init__(self, strength: Scalar, groups: ArrayLike) -> None:
        self.strength, shape = checks.non_negative(strength, "strength"), np.shape(groups)
        codes = labels.Groups(np.ravel(groups), "groups", np.size(groups))
        self.groups, self.count = codes.of_row.reshape(shape), len(codes.sizes)

    def bind(self, x: Tree) -> Self:
        return self.replace(groups=spread(self.groups, x, "groups"))

    def _norms(self, flat: jax.Array) -> jax.Array:
        return jnp.sqrt(group_sums(flat**2, flatten(self.groups), self.count))

    def penalty(self, x: Tree) -> Scalar:
        flat = ravel_pytree(x)[0]
        return (self.strength * self._norms(flat).sum()).astype(flat.dtype)

    def prox(self, x: Tree, length: Scalar) -> Tree:
        flat, unflatten = ravel_pytree(x)
        norms = self._norms(flat)
        kept = jnp.maximum(norms - length * self.strength, 0) / jnp.where(norms > 0, norms, 1)
        return unflatten(flat * kept[flatten(self.groups)].astype(flat.dtype))
