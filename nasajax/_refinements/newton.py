"""Newton's method, as a correction to the run."""

from typing import Self

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._core.estimator import Estimate, Estimator
from nasajax._core.refinement import Fit, Pause, Refinement, Review
from nasajax._curvature import model as models
from nasajax._curvature.axes import lengths
from nasajax._curvature.descent import DENSE, SIGNIFICANT, Descent, Memory
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.trees import Tree
from nasajax._levels.composition import Composition
from nasajax._levels.replay import replayable
from nasajax._support import checks
from nasajax.sets._base import Set

_LEAST_ROWS = 8  # For each parameter. Fewer leave the curvature singular, and are overfitted.
_TINY = 32  # Up to this many parameters it is cheap to try even so, as one draw may be a vector.


class Newton(Refinement):
    """Corrects x to the exact fit to the samples so far, in a dense metric that it learns.

    At a pause it moves the run only if the run has fallen well behind that fit. At the end it
    gives the answer. It is off above `max_size` parameters.
    """

    static = ("max_size",)
    reviews = fits = True

    def __init__(self, max_size: int = DENSE) -> None:
        self.max_size = checks.count(max_size, "Newton's max_size", 0)

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        return self if trees.size(x) <= self.max_size and replayable(levels) else None

    def first_memory(self, x: Tree) -> Memory:
        return Memory.blank(ravel_pytree(x)[0])

    def review(self, memory: Memory, pause: Pause) -> tuple[Review, Memory]:
        (start, unflatten), past = ravel_pytree(pause.x), pause.past
        least = -(-_LEAST_ROWS * start.size // past.rows_per_step) if past.rows_per_step else 0
        # A pause need only keep the run near the answer, which a share of the samples can do.
        share = jnp.clip(past.steps // 4, 10 * least + 16, past.steps)
        steps = jnp.where(pause.last, past.steps, share)
        region, set_state = pause.region.direct(pause.x, pause.set_state)
        objective = models.Objective(past, region, set_state, unflatten).on(steps)
        ample = steps >= least
        wanted = pause.wanted & (ample | (start.size <= _TINY))
        descent = Descent(objective, memory, pause.last, ample)
        found = descent.run(descent.start(start), wanted)

        here, model, plan = found.here, found.model, found.plan
        noise, jump = lengths(jnp.stack([model.error, plan.target - start]))
        # Where F is flat the curvature says little, but steps no longer than the jump are safe.
        beta = jnp.fmax(jnp.sum(model.axes.dual**2), noise / jump)
        sound = wanted & jnp.isfinite(here.height + jnp.sum(0 * here.gradient))
        # Later samples may yet give F a minimum, and a fit to so few leaves no way back.
        plunged = (here.height < -100 * jnp.abs(found.first.height)) & jnp.logical_not(ample)
        bounded = sound & ~found.runaway & ~plunged
        restart = bounded & (found.moved | (memory.model.radius == 0)) & jnp.isfinite(beta)
        stationary = bounded & (plan.gain <= SIGNIFICANT * plan.noise) & jnp.isfinite(plan.noise)
        estimate = Estimate.of(here.w, unflatten(here.gradient))
        fit = Fit(unflatten(here.x), estimate, sound, stationary, here.clamped, found.runaway)
        finite = jnp.isfinite(jnp.sum(0 * model.axes.rows * model.axes.dual) + noise)
        learned = bounded & ample & finite
        # The first point that is reviewed is kept for good.
        points, heights = jnp.stack([here.x, start]), jnp.stack([here.height, found.first.height])
        noted = jnp.stack([learned, sound & (memory.heights[1] == jnp.inf)])
        memory = Memory(
            choose(learned, model, memory.model),
            jnp.where(noted[:, None], points, memory.points),
            jnp.where(noted, heights, memory.heights),
        )
        return Review(restart, beta, noise, fit), memory
