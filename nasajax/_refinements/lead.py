"""A cure for the delay between a sample and the move that it causes."""

from typing import Self

import jax.numpy as jnp

from nasajax._core.estimator import Estimate, Estimator
from nasajax._core.refinement import Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.composition import Composition, Move
from nasajax._support import checks
from nasajax.sets._base import Set


class Lead(Refinement):
    """Extrapolates z by a step and a half, so that flat directions converge sooner.

    A sample reaches x one step late, and that delay is what sets x swinging once the step size
    passes one over the curvature. The state is what the next step must take back from z.
    """

    def __init__(self, steps: Scalar = 1.5) -> None:
        self.steps = checks.non_negative(steps, "Lead's steps")

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        if not estimator.momentum:
            raise ValueError(f"Lead extrapolates an average, and {estimator.name}'s z is none.")
        return self

    def start(self, x: Tree, estimate: Estimate) -> Tree:
        return trees.zeros(x)

    def transform(self, state: Tree, change: Estimate, move: Move) -> tuple[Estimate, Tree]:
        ahead = trees.scale(
            jnp.where(move.age < 0, 0, self.steps * (1 - move.tau)), change.gradient
        )
        dz = trees.add(change.gradient, trees.sub(ahead, state))
        return change._replace(gradient=dz), ahead

    def guarded(self, state: Tree) -> None:
        return None  # It is finite if z is.

    def restart(self, state: Tree, review: Review, clock: Clock) -> Tree:
        return state if review.fit is None else trees.zeros(state)
