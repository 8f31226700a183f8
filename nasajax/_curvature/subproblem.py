"""The proximal step in a dense metric, for any set or penalty, from its Euclidean proximal map.

    minimise  gᵀ(u - x) + (u - x)ᵀ M (u - x) / 2 + penalty(u)  over u in the set

It is solved by ADMM, in coordinates in which M is the identity. Each of ADMM's weights serves one
band of M's spectrum, so the rounds try many. The duality gap says when to stop.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._curvature.axes import Axes, conjugate, matmul
from nasajax._jax.trees import Tree
from nasajax.sets._base import Everything, Set

_TURNS = 16  # In a round, which has one weight.
_ROUNDS, _COSTLY_ROUNDS = 24, 4
_GAP = 0.01  # As a share of the gain.
_GOLDEN = 0.618034


class _Split(NamedTuple):
    free: jax.Array  # The copy of the move that feels the metric, along the axes.
    point: jax.Array  # The copy that feels the set.
    normal: jax.Array  # The multiplier that ties them.
    set_state: Tree


class _Search(NamedTuple):
    split: _Split
    best: jax.Array
    gain: jax.Array  # By how much `best` lowers the model.
    bound: jax.Array  # The most that any point can.
    rounds: jax.Array


def nearing(region: Set, x: Tree, u: Tree, normal: jax.Array) -> jax.Array:
    """What a move gains by reaching the face of the set that holds u, and has this normal there.

    Along a face it is zero, but for rounding that would drown the rest of a small gain.
    """
    start, end = ravel_pytree(x)[0], ravel_pytree(u)[0]
    gain = jnp.sum(normal * (end - start)) + region.penalty(x) - region.penalty(u)
    rounding = 8 * jnp.finfo(start.dtype).eps * jnp.sum(jnp.abs(normal * start))
    return jnp.where(gain <= rounding, 0, gain).astype(start.dtype)


def solve(
    axes: Axes, gradient: jax.Array, x: Tree, region: Set, set_state: Tree
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns u, flat; by how much it lowers the model; and the most that any point can."""
    (start, unflatten), slope = ravel_pytree(x), matmul(axes.rows, gradient)
    if type(region) is Everything:
        gain = jnp.sum(slope**2) / 2
        return start - matmul(slope, axes.rows), gain, gain
    # The diagonals of M⁻¹ and of M, and between them the step lengths that the set allows.
    loose, stiff = (jnp.sum(a**2, 0) for a in axes)
    lengths = ravel_pytree(region.admitted(unflatten(jnp.sqrt(loose) / jnp.sqrt(stiff))))[0]
    low, high = -jnp.log(jnp.max(loose / lengths)), jnp.log(jnp.max(stiff * lengths))
    rounding = 2 * jnp.finfo(start.dtype).eps * jnp.abs(start)
    blur = jnp.sum(rounding**2 * stiff)

    def one_round(search: _Search) -> _Search:
        tie = jnp.exp(low + (high - low) * ((0.5 + _GOLDEN * search.rounds) % 1)) / lengths
        stacked = jnp.concatenate(
            [jnp.eye(len(start), dtype=start.dtype), jnp.sqrt(tie) * axes.rows], 1
        )
        rows, _, pivots, _ = conjugate(stacked, stacked, jnp.ones_like(start))
        root = rows[:, : len(start)] / jnp.sqrt(pivots)[:, None]

        def turn(_: jax.Array, s: _Split) -> _Split:
            apart = matmul(s.free, axes.rows) - (s.point - start)
            residual = s.free + matmul(axes.rows, gradient + s.normal + tie * apart)
            free = s.free - matmul(matmul(root, residual), root)
            target = start + (matmul(free, axes.rows) + s.normal / tie)
            near = region.prox_by_entry(unflatten(target), unflatten(1 / tie))
            near, set_state = region.project_from(near, unflatten(s.point), s.set_state, 63)
            point = ravel_pytree(near)[0]
            return _Split(free, point, tie * (target - point), set_state)

        s = jax.lax.fori_loop(0, _TURNS, turn, search.split)
        move, left = matmul(axes.dual, s.point - start), matmul(axes.rows, gradient + s.normal)
        gain = nearing(region, x, unflatten(s.point), s.normal) - jnp.sum(move * (left + move / 2))
        # Under a heavy weight, a pull too weak to change x looks as if the set held it.
        unseen = (tie * rounding) ** 2 * loose
        gap = jnp.sum((move + left) ** 2 + unseen) / 2
        best, bound = jnp.where(gain > search.gain, s.point, search.best), gain + gap
        gain, bound = jnp.fmax(gain, search.gain), jnp.fmin(bound, search.bound)
        return _Search(s, best, gain, bound, search.rounds + 1)

    def going(search: _Search) -> jax.Array:
        short = search.bound > (1 + _GAP) * search.gain + blur
        return short & (search.rounds < (_COSTLY_ROUNDS if region.costly else _ROUNDS))

    zero, split = jnp.zeros((), start.dtype), _Split(0 * start, start, -gradient, set_state)
    search = jax.lax.while_loop(going, one_round, _Search(split, start, zero, zero + jnp.inf, zero))
    return search.best, search.gain, search.bound
