"""A learned metric for the steps of a model too large for a dense one."""

from typing import Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._core.estimator import Estimate, Estimator
from nasajax._core.refinement import Pause, Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._curvature.descent import DENSE
from nasajax._curvature.equilibration import Equilibration, Sweep, affordable
from nasajax._curvature.low_rank import LowRank
from nasajax._curvature.model import Objective
from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.composition import Composition
from nasajax._levels.replay import replayable
from nasajax._support import checks
from nasajax.sets._base import Set


class Metric(Refinement):
    """Steps in a learned metric: a diagonal, and up to `rank` stiff directions.

    It is for more than `min_size` parameters. Stiff directions need a constraint, if any, that
    takes each entry by itself. Fewer are kept as the parameters grow, so memory is linear in them.
    """

    static = ("min_size", "rank", "free")
    reviews = True
    free: bool

    def __init__(self, min_size: int = DENSE, rank: int = 8) -> None:
        self.min_size = checks.count(min_size, "Metric's min_size", 0)
        self.rank = checks.count(rank, "Metric's rank")

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        size, free = trees.size(x), region.entrywise
        if size <= self.min_size or not replayable(levels):
            return None
        return self.replace(rank=affordable(self.rank * free, size), free=free)

    def start(self, x: Tree, estimate: Estimate) -> LowRank:
        basis = jax.tree.map(lambda a: jnp.zeros((self.rank, *a.shape), a.dtype), x)
        shrink, used = jnp.ones(self.rank, trees.square(x).dtype), jnp.int32(0)
        return LowRank(jax.tree.map(jnp.ones_like, x), basis, shrink, used if self.free else None)

    def guarded(self, state: Tree) -> None:
        return None  # No step changes it.

    def steer(self, state: LowRank, clock: Clock) -> Clock:
        return clock._replace(metric=state)

    def restart(self, state: Tree, review: Review, clock: Clock) -> Tree:
        return state if review.metric is None else review.metric

    def first_memory(self, x: Tree) -> jax.Array:
        return jnp.zeros_like(trees.square(x))  # The length of a probe.

    def review(self, memory: jax.Array, pause: Pause) -> tuple[Review, jax.Array]:
        def flat(tree: Tree) -> jax.Array:
            return ravel_pytree(tree)[0]

        (x, unflatten), old, past = ravel_pytree(pause.x), pause.clock.metric, pause.past
        assert isinstance(old, LowRank)
        steps = jnp.clip(past.steps // 64, 8, past.steps)
        objective = Objective(past, pause.region, pause.set_state, unflatten).on(steps)
        learner = Equilibration(objective, x, self.free)
        known = flat(old.scales), jax.vmap(flat)(old.basis), old.shrink**-2, memory, 0 * memory
        s = learner.run(Sweep(*known, changed=pause.wanted & ~pause.last, number=jnp.int32(0)))

        # A change of metric makes beta start again, so a small one is not worth making.
        restart, metric = (s.number > 1) & (s.slope > 0), learner.metric(s)
        beta = jnp.maximum(jnp.max(s.curvatures * metric.shrink**2), 2)
        if past.rows_per_step:  # A few rows have all the curvature between them, in few directions.
            beta = jnp.maximum(beta, pause.clock.tau * x.size / past.rows_per_step)
        metric = metric.replace(scales=unflatten(s.scales), basis=jax.vmap(unflatten)(s.basis))
        review = Review(restart, beta, s.slope * jnp.sqrt(steps.astype(x.dtype)), metric=metric)
        return review, jnp.where(restart | (memory > 0), s.radius, 0)
