"""A guard against wild samples."""

from typing import Self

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


class Trust(Refinement):
    """Shortens a move that is far longer than is usual, and leaves every sample whole in z.

    The bound grows with the steps, and it is slow to forget a long move. So of rare events that
    come again, only the first few are held back. The state is the usual size of z / beta.
    """

    static = ("momentum",)
    momentum: bool

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        return self.replace(momentum=estimator.momentum)

    def start(self, x: Tree, estimate: Estimate) -> jax.Array:
        return jnp.zeros_like(trees.square(x))

    def move(
        self, state: jax.Array, inner: Mover, at: Position, *rest: Tree
    ) -> tuple[Position, jax.Array]:
        z, region, clock = rest
        size, steps = (
            trees.magnitude(clock.metric.of_move(z)) / clock.beta,
            jnp.maximum(clock.age, 0) + 16.0,
        )
        fresh = (clock.age < 0) | (state == 0)
        ratio = jnp.where(fresh, 1, size / state)
        # One sample is a share tau of an average z, whose variance is tau / 2 of a sample's.
        bound = jnp.sqrt(steps * (2 * clock.tau if self.momentum else 1) / 3)
        over = jnp.maximum(ratio / jnp.maximum(bound, 2), 1)
        seen = ratio / over
        # Where z is no average, one sample is a whole move, and a long memory lets in too many.
        rate = jnp.where((seen < 1) & self.momentum, 3, 12) / steps
        usual = jnp.where(fresh, size, state * jnp.sqrt(1 + rate * (seen**2 - 1)))
        return inner(at, z, region, clock._replace(beta=clock.beta * over)), usual.astype(
            state.dtype
        )

    def restart(self, state: Tree, review: Review, clock: Clock) -> Tree:
        # A fit with no noise in it says nothing of the first rare event.
        least = 0 if review.fit is None else 1e-3 * trees.magnitude(review.fit.x)
        return jnp.maximum(review.noise / review.beta * jnp.sqrt(clock.tau), least).astype(
            state.dtype
        )
