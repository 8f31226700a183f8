"""A guard against wild samples."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nasajax._core.estimator import Estimate, Estimator
from nasajax._core.refinement import Mover, Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._core.step import Position
from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.composition import Composition
from nasajax.sets._base import Set


class Usual(NamedTuple):
    slope: jax.Array  # The size of z.
    move: jax.Array  # That of z / beta. Either alone would let a move through as beta changes.
    shortened: jax.Array  # By what factor the last move was cut.


class Trust(Refinement):
    """Shortens a move that is far longer than is usual, and leaves every sample whole in z.

    The bound grows with the steps, and it is slow to forget a long move. So of rare events that
    come again, only the first are held back.
    """

    static = ("momentum",)
    momentum: bool

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        return self.replace(momentum=estimator.momentum)

    def start(self, x: Tree, estimate: Estimate) -> Usual:
        zero = jnp.zeros_like(trees.square(x))
        return Usual(zero, zero, zero + 1)

    def steer(self, state: Usual, clock: Clock) -> Clock:
        return clock._replace(shortened=state.shortened) if self.momentum else clock

    def move(self, state: Usual, inner: Mover, at: Position, *rest: Tree) -> tuple[Position, Usual]:
        z, region, clock = rest
        size, steps = trees.magnitude(clock.metric.of_move(z)), jnp.maximum(clock.age, 0) + 16.0
        # One sample is a share tau of an average z, whose variance is tau / 2 of a sample's.
        bound = jnp.maximum(jnp.sqrt(steps * (2 * clock.tau if self.momentum else 1) / 3), 2)

        def judged(size: jax.Array, usual: jax.Array) -> tuple[jax.Array, jax.Array]:
            fresh = (clock.age < 0) | (usual == 0)
            ratio = jnp.where(fresh, 1, size / usual)
            # Where z is no average one sample is a whole move, and a long memory lets in too many.
            rate = jnp.where((ratio < 1) & self.momentum, 3, 12) / steps
            growth = jnp.sqrt(1 + rate * (jnp.minimum(ratio, bound) ** 2 - 1))
            return ratio, jnp.where(fresh, size, usual * growth)

        ratio, slope = judged(size, state.slope)
        other, move = judged(size / clock.beta, state.move) if self.momentum else (0, state.move)
        shortened = jnp.maximum(jnp.maximum(ratio, other) / bound, 1)
        to = inner(at, z, region, clock._replace(beta=clock.beta * shortened))
        return to, trees.cast(Usual(slope, move, shortened), state)

    def restart(self, state: Usual, review: Review, clock: Clock) -> Tree:
        # A fit with no noise in it says nothing of the first rare event.
        least = 0 if review.fit is None else 1e-3 * trees.magnitude(review.fit.x)
        move = jnp.maximum(review.noise / review.beta * jnp.sqrt(clock.tau), least)
        return trees.cast(Usual(move * review.beta, move, jnp.ones(())), state)
