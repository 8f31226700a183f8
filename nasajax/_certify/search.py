"""What a search for the minimum near an answer must offer, to judge that answer or finish it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._curvature.model import Objective, Point
from nasajax._jax.trees import Flag, Scalar, Tree


class Reading(NamedTuple):
    first: Point  # Where the search began.
    here: Point
    fallen: jax.Array  # By how much F is lower here.
    gain: jax.Array  # By how much more it can fall, by the curvature.
    passes: jax.Array
    near: Flag  # Whether it has come near enough for the noise here to be the minimum's.
    runaway: jax.Array  # Whether F seems to fall without end.


@dataclasses.dataclass
class Search:
    """Each holds a metric M near F's curvature, in a state that it is handed back."""

    objective: Objective

    def start(self, x: jax.Array, known: Tree) -> Tree:
        """The first state, from what is `known` of the curvature, which may be None."""
        raise NotImplementedError

    def advance(self, state: Tree, target: Scalar | None) -> Tree:
        """Descends until the gain is under `target`, or else until the excess is roughly known."""
        raise NotImplementedError

    def read(self, state: Tree) -> Reading:
        raise NotImplementedError

    def bound(self, state: Tree, gain: jax.Array, unit: jax.Array) -> jax.Array:
        """The excess that a certificate may claim, where `unit` is that of one step's samples."""
        return gain

    def lengths(self, state: Tree) -> jax.Array:
        """One over M's diagonal."""
        raise NotImplementedError

    def energy(self, state: Tree, move: jax.Array) -> jax.Array:
        """moveᵀ M move."""
        raise NotImplementedError

    def regret(self, state: Tree, error: jax.Array) -> jax.Array:
        """The excess that is left by following a gradient with this error in it."""
        raise NotImplementedError


def admitted(objective: Objective, lengths: jax.Array) -> jax.Array:
    """Step lengths that the set allows, none of which is longer than these."""
    allowed = ravel_pytree(objective.region.admitted(objective.unflatten(lengths)))[0]
    return allowed * jnp.min(lengths / allowed)


def proximal(
    objective: Objective, target: jax.Array, lengths: jax.Array, x: jax.Array
) -> jax.Array:
    """The proximal map for `admitted` lengths, given a feasible x."""
    _, region, _, unflatten = objective
    near = region.prox_by_entry(unflatten(target), unflatten(lengths))
    return ravel_pytree(region.project_fully(near, unflatten(x))[0])[0]


def rounding(search: Search, state: Tree, x: jax.Array) -> jax.Array:
    """The excess that the rounding of x and of its gradient may leave."""
    # A projection that mixes the entries rounds each as it does the largest.
    sizes = x if search.objective.region.separable else jnp.max(jnp.abs(x))
    return 10 * jnp.sum((jnp.finfo(x.dtype).eps * sizes) ** 2 / search.lengths(state))
