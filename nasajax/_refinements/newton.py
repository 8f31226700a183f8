"""Newton's method, as a correction to the run."""

from typing import Self

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._core.estimator import Estimate, Estimator
from nasajax._core.refinement import Fit, Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._core.step import Position
from nasajax._curvature import descent
from nasajax._curvature.axes import lengths
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.trees import Flag, Tree
from nasajax._levels.composition import Composition
from nasajax._levels.replay import Replay, replayable
from nasajax._support import checks
from nasajax.sets._base import Set

DENSE = 256  # The most parameters for which a dense metric is worth its cost.
_LEAST_ROWS = 5  # For each parameter. An exact fit to fewer would overfit them.


class Newton(Refinement):
    """Corrects x toward the exact fit to the samples so far, in a dense metric that it learns.

    At a pause it moves the run only if the run has fallen well behind that fit. At the end it
    gives the answer. It is off above `max_size` parameters.
    """

    static = ("max_size",)
    reviews = True

    def __init__(self, max_size: int = DENSE) -> None:
        self.max_size = checks.count(max_size, "Newton's max_size", 0)

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        return self if trees.size(x) <= self.max_size and replayable(levels) else None

    def first_memory(self, x: Tree) -> descent.Model:
        return descent.blank(ravel_pytree(x)[0])

    def review(
        self,
        memory: descent.Model,
        at: Position,
        clock: Clock,
        past: Replay,
        region: Set,
        wanted: Flag,
        last: Flag,
    ) -> tuple[Review, descent.Model]:
        start, unflatten = ravel_pytree(at.x)
        least = -(-_LEAST_ROWS * start.size // past.rows_per_step) if past.rows_per_step else 0
        # A pause need only keep the run near the answer, which a share of the samples can do.
        share = jnp.clip(past.steps // 4, 16 * least + 16, None)
        past = past.replace(steps=jnp.where(last, past.steps, jnp.minimum(past.steps, share)))
        found = descent.Descent(past, region, at, last, past.steps >= least).run(memory, wanted)

        here, (axes, error, *_) = found.here, found.model
        noise, jump = lengths(jnp.stack([error, found.plan.target - start]))
        # Where F is flat the curvature says little, but steps no longer than the jump are safe.
        beta = jnp.fmax(jnp.sum(axes.dual**2), noise / jump)
        sound = wanted & jnp.isfinite(here.height + jnp.sum(0 * here.gradient))
        restart = sound & (found.moved | (memory.radius == 0)) & jnp.isfinite(beta)
        estimate = Estimate.of(here.w, unflatten(here.gradient))
        learned = sound & jnp.isfinite(jnp.sum(0 * axes.rows * axes.dual) + noise)
        return (
            Review(
                restart,
                beta,
                noise,
                Fit(
                    unflatten(here.x),
                    estimate,
                    sound,
                    sound & (found.plan.gain <= descent.SIGNIFICANT * found.plan.noise),
                ),
            ),
            choose(learned, found.model, memory),
        )
