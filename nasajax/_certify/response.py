"""How the minimum moves when the gradient or the set does, by the implicit function theorem.

A minimum solves x = P(x - L g), where P is the set's projection or the penalty's proximal map, and
L holds step lengths. So with H the curvature,

    (I - P' + P' L H) dx = -P' L dg + dP.

P' knows which constraints hold and how they curve, for any set. The equation is solved in the
axes' coordinates, in which float32 can hold raw units.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._certify.expansion import Expansion
from nasajax._certify.search import proximal
from nasajax._curvature.axes import lengths as norms
from nasajax._curvature.axes import matmul
from nasajax._curvature.model import Objective, Point


class Response(NamedTuple):
    """Each matrix maps a change to the move that it causes along the axes."""

    to_slopes: jax.Array  # A change in the gradient's products with the axes, with its sign turned.
    to_shift: jax.Array  # dP.
    rows: jax.Array  # The axes, less their entries that a constraint holds.
    jacobian: jax.Array  # P'.
    loose: jax.Array  # The parameters that can move at no cost, and so are not identified.

    @property
    def moving(self) -> jax.Array:
        """The entries that no constraint holds."""
        return jnp.any(self.jacobian != 0, 1)

    def move(self, along: jax.Array) -> jax.Array:
        return matmul(self.rows.T, along)


def step_lengths(objective: Objective, expansion: Expansion) -> jax.Array:
    diagonal = objective.unflatten(expansion.axes.stiffness**-2)
    return ravel_pytree(objective.region.admitted(diagonal))[0]


def respond(objective: Objective, expansion: Expansion, target: jax.Array, flat: float) -> Response:
    """With P' taken at the `target`, x - L g. A curvature under `flat` along the axes is none."""
    (x, axes, *_), lengths = expansion, step_lengths(objective, expansion)
    eye, root = jnp.eye(len(x), dtype=x.dtype), jnp.sqrt(lengths)[:, None]
    if objective.free:
        jacobian, held, pushed, shifted = eye, 0 * eye, eye, axes.rows / lengths
    else:
        jacobian = jax.jacfwd(lambda v: proximal(objective, v, lengths, x))(target)
        held = matmul(eye - jacobian, axes.rows.T) / root
        pushed, shifted = matmul(jacobian, root**2 * axes.dual.T) / root, eye / root

    def solved(added: jax.Array, unused: None) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        left = held + matmul(pushed, expansion.curvature + added)
        to_slopes, to_shift = jnp.split(_solve(left, jnp.concatenate([pushed, shifted], 1)), 2, 1)
        # Its eigenvalues pass a half where the curvature is under `flat`. Then they are rounded.
        near = functools.reduce(matmul, [flat / 0.19 * to_slopes] * 4)
        null = jax.lax.fori_loop(0, 8, lambda _, p: matmul(matmul(p, p), 3 * eye - 2 * p), near)
        return null, (to_slopes, to_shift, null)

    # The first turn finds the flat directions, and the second gives them a curvature.
    _, (to_slopes, to_shift, null) = jax.lax.scan(solved, flat / 0.19 * eye, length=2)
    moving = jnp.any(jacobian != 0, 1)
    loose = ~(norms(matmul(axes.rows.T, null[0])) <= 0.3 * norms(matmul(axes.rows.T, to_slopes[1])))
    return Response(to_slopes[1], to_shift[1], axes.rows * moving, jacobian, loose & moving)


def newton_step(
    objective: Objective, expansion: Expansion, response: Response, at: Point
) -> jax.Array:
    lengths = step_lengths(objective, expansion)
    target = at.x - lengths * at.gradient
    # Written so that a pull too small to change x still counts.
    residual = proximal(objective, target, lengths, at.x) - target - lengths * at.gradient
    return response.move(matmul(response.to_shift, residual))


def _solve(left: jax.Array, right: jax.Array) -> jax.Array:
    """Gauss-Jordan elimination with pivoting. LAPACK would cost a sweep half its threads."""
    order = jnp.arange(len(left))

    def eliminate(j: jax.Array, both: jax.Array) -> jax.Array:
        pivot = jnp.argmax(jnp.where(order >= j, jnp.abs(both[:, j]), -1))
        row, both = both[pivot] / both[pivot, j], both.at[pivot].set(both[j])
        return jnp.where((order == j)[:, None], row, both - both[:, j, None] * row)

    both = jax.lax.fori_loop(0, len(left), eliminate, jnp.concatenate([left, right], 1))
    return both[:, len(left) :]
