"""Metrics that are cheap enough for every step."""

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Scalar, Tree
from nasajax.sets._base import Set


class Euclidean(Node):
    """M = I, as in the papers."""

    def direction(self, z: Tree) -> Tree:
        """M⁻¹ z."""
        return z

    def of_move(self, dx: Tree) -> Tree:
        """A move, in units in which the parameters are alike."""
        return dx

    def of_slope(self, z: Tree) -> Tree:
        """A gradient, in those units."""
        return z

    def prox(self, region: Set, target: Tree, length: Scalar) -> Tree:
        return region.prox(target, length)


class LowRank(Euclidean):
    """M⁻¹ = D S² D. D holds `scales`, and S multiplies each row of `basis` by its `shrink`.

    Only the first `rank` rows count, so a well-scaled problem pays for none.
    """

    def __init__(
        self, scales: Tree, basis: Tree, shrink: jax.Array, rank: jax.Array | None
    ) -> None:
        self.scales, self.basis, self.shrink, self.rank = scales, basis, shrink, rank

    def flattened(self, v: Tree, times: int = 1) -> Tree:
        """S v. S² v in one go would lose the stiff directions to rounding."""
        if (rank := self.rank) is None:
            return v

        def one(i: jax.Array, v: Tree) -> Tree:
            row = jax.tree.map(lambda leaf: leaf[i % rank], self.basis)
            return trees.add(v, trees.scale((self.shrink[i % rank] - 1) * trees.dot(row, v), row))

        return jax.lax.fori_loop(0, times * rank, one, v)

    def direction(self, z: Tree) -> Tree:
        return self.of_slope(self.flattened(self.of_slope(z), times=2))

    def energy(self, dx: Tree) -> jax.Array:
        """dxᵀ M dx."""
        return trees.square(self.replace(shrink=1 / self.shrink).flattened(self.of_move(dx)))

    def diagonal(self) -> Tree:
        """M's."""
        if self.rank is None:
            return jax.tree.map(lambda scale: scale**-2, self.scales)
        more = jnp.where(jnp.arange(len(self.shrink)) < self.rank, self.shrink**-2 - 1, 0)

        def one(scale: jax.Array, basis: jax.Array) -> jax.Array:
            return (1 + jnp.tensordot(more, basis**2, 1, precision="highest")) / scale**2

        return jax.tree.map(one, self.scales, self.basis)

    def of_move(self, dx: Tree) -> Tree:
        return jax.tree.map(jnp.divide, dx, self.scales)

    def of_slope(self, z: Tree) -> Tree:
        return trees.multiply(z, self.scales)

    def prox(self, region: Set, target: Tree, length: Scalar) -> Tree:
        return region.prox_by_entry(target, self.of_slope(trees.scale(length, self.scales)))
