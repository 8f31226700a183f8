"""Metrics that are cheap enough for every step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._curvature.axes import conjugate, matmul
from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Scalar, Tree
from nasajax.sets._base import Everything, Set

_CLOSE, _MOST_STEPS = 1e-3, 24


class _Pull(NamedTuple):
    pull: jax.Array  # Along each stiff direction.
    slope: jax.Array  # Of the dual problem.
    step: jax.Array  # Newton's.
    gap: jax.Array  # Twice the duality gap.
    size: jax.Array  # The square of the move that it gives.


_Carry = tuple[_Pull, jax.Array, jax.Array]  # With the share of its step to take, and a count.


def _combined(weights: jax.Array, rows: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.tensordot(weights, leaf, 1, precision="highest"), rows)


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

    def prox(self, region: Set, target: Tree, length: Scalar, x: Tree) -> Tree:
        """A point whose plain projection is the proximal point of `target`, a step from x."""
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

    @property
    def _added(self) -> jax.Array:
        """The curvature along each row of the basis, less the 1 that all directions have."""
        assert self.rank is not None
        return jnp.where(jnp.arange(len(self.shrink)) < self.rank, self.shrink**-2 - 1, 0)

    def diagonal(self) -> Tree:
        """M's."""
        if self.rank is None:
            return jax.tree.map(lambda scale: scale**-2, self.scales)
        added = _combined(self._added, trees.multiply(self.basis, self.basis))
        return jax.tree.map(lambda more, scale: (1 + more) / scale**2, added, self.scales)

    def of_move(self, dx: Tree) -> Tree:
        return jax.tree.map(jnp.divide, dx, self.scales)

    def of_slope(self, z: Tree) -> Tree:
        return trees.multiply(z, self.scales)

    def prox(self, region: Set, target: Tree, length: Scalar, x: Tree) -> Tree:
        lengths = self.of_slope(trees.scale(length, self.scales))
        if type(region) is not Everything:
            near = region.project_fully
            target = self.shifted(lambda t: near(region.prox_by_entry(t, lengths), x)[0], target, x)
        return region.prox_by_entry(target, lengths)

    def shifted(self, nearest: Callable[[Tree], Tree], target: Tree, x: Tree) -> Tree:
        """The point that `nearest`, a proximal map in D alone, takes to the `target`'s image in M.

        It is the target moved along the stiff directions, by as much as makes up for what the map
        does along them. That is a convex problem in a few numbers, solved by Newton's method.
        """
        if self.rank is None:
            return target
        more, eps = self._added, jnp.finfo(self.shrink.dtype).eps
        used, zero = more > 0, 0 * more

        def products(v: Tree) -> jax.Array:
            return jax.vmap(trees.dot, (0, None))(self.basis, v)

        def moved(pull: jax.Array) -> Tree:
            return trees.sub(target, self.of_slope(_combined(pull, self.basis)))

        def tried(pull: jax.Array) -> _Pull:
            # The map takes each entry by itself, so its derivative is diagonal.
            ones = jax.tree.map(jnp.ones_like, target)
            u, loose = jax.jvp(nearest, (moved(pull),), (ones,))
            felt = products(self.of_move(trees.sub(u, target)))
            slope = jnp.where(used, pull / more - felt, 0)
            # Row by row, so that no array is too large for the step's loop to be fused.
            bend = jax.lax.map(lambda row: products(trees.multiply(row, loose)), self.basis)
            bend = jnp.outer(used, used) * bend + jnp.diag(1 / jnp.where(used, more, 1))
            rows, _, pivots, _ = conjugate(jnp.diag(1 + zero), bend, zero + 10 * eps, self.rank)
            step = matmul(matmul(rows, slope) / pivots, rows)
            size = trees.square(self.of_move(trees.sub(u, x)))
            return _Pull(pull, slope, step, jnp.sum(more * slope**2), size)

        def newton(carry: _Carry) -> _Carry:
            last, share, made = carry
            new = tried(last.pull - share * last.step)
            ahead = jnp.sum(new.slope * last.step) / jnp.sum(last.slope * last.step)
            # A step that goes far past the least point of its line is taken again, shorter.
            past = ahead < -0.3
            return trees.select(past, last, new), jnp.where(past, share / (1 - ahead), 1), made + 1

        def going(carry: _Carry) -> jax.Array:
            last, _, made = carry
            lost = jnp.all(jnp.abs(last.step) < 4 * eps * jnp.abs(last.pull).max())
            return (last.gap > _CLOSE * last.size) & (made < _MOST_STEPS) & ~lost

        blank = _Pull(zero, zero, zero, (self.rank > 0).astype(zero.dtype), zero[0])
        pull = jax.lax.while_loop(going, newton, (blank, 1 + zero[0], jnp.int32(0)))[0].pull
        return jax.lax.cond(self.rank > 0, moved, lambda _: target, pull)
