"""A learned metric for the steps of a model too large for a dense one.

Differences of gradients give products with the curvature H. A few of them follow H's stiffest
directions, by subspace iteration. The rest are random, and show the size of each row of what is
left of H, which the diagonal evens out (Ruiz's equilibration).
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._core.estimator import Estimate, Estimator
from nasajax._core.refinement import Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._core.step import Position
from nasajax._curvature.axes import conjugate
from nasajax._curvature.descent import first_lengths
from nasajax._curvature.low_rank import LowRank
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.trees import Flag, Tree
from nasajax._levels.composition import Composition
from nasajax._levels.replay import Replay, replayable
from nasajax._refinements.newton import DENSE
from nasajax._sampling.random import random_words
from nasajax._support import checks
from nasajax.sets._base import Everything, Set

_ROOM = 2**22  # For the entries of the stiff directions, and again for those of the random ones.
_MOST_SWEEPS = 6


class _Sweep(NamedTuple):
    scales: jax.Array
    basis: jax.Array
    curvatures: jax.Array  # Along the basis, in the diagonal's units.
    radius: jax.Array
    noise: jax.Array
    changed: jax.Array
    count: jax.Array


class Metric(Refinement):
    """Steps in a learned metric: a diagonal, and up to `rank` stiff directions.

    It is for more than `min_size` parameters. Stiff directions need a problem with no constraint,
    and fewer are kept as the parameters grow, so memory is linear in them.
    """

    static = ("min_size", "rank", "free")
    reviews = True
    free: bool

    def __init__(self, min_size: int = DENSE, rank: int = 8) -> None:
        self.min_size = checks.count(min_size, "Metric's min_size", 0)
        self.rank = checks.count(rank, "Metric's rank")

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        size, free = trees.size(x), type(region) is Everything
        if size <= self.min_size or not replayable(levels):
            return None
        return self.replace(rank=max(1, min(self.rank * free, _ROOM // size, size // 2)), free=free)

    def start(self, x: Tree, estimate: Estimate) -> LowRank:
        basis = jax.tree.map(lambda a: jnp.zeros((self.rank, *a.shape), a.dtype), x)
        shrink = jnp.ones(self.rank, trees.square(x).dtype)
        return LowRank(
            jax.tree.map(jnp.ones_like, x), basis, shrink, jnp.int32(0) if self.free else None
        )

    def guarded(self, state: Tree) -> None:
        return None  # No step changes it.

    def steer(self, state: LowRank, clock: Clock) -> Clock:
        return clock._replace(metric=state)

    def restart(self, state: LowRank, review: Review, clock: Clock) -> LowRank:
        return state if review.metric is None else review.metric

    def first_memory(self, x: Tree) -> jax.Array:
        return jnp.zeros_like(trees.square(x))

    def review(
        self,
        memory: jax.Array,
        at: Position,
        clock: Clock,
        past: Replay,
        region: Set,
        wanted: Flag,
        last: Flag,
    ) -> tuple[Review, jax.Array]:
        (x, unflatten), old, rank = ravel_pytree(at.x), clock.metric, self.rank
        size, eps, count = len(x), jnp.finfo(x.dtype).eps, rank + min(max(_ROOM // len(x), 3), 8)
        part = past.replace(
            steps=jnp.maximum(past.steps // 64, jnp.minimum(past.steps, 8)), points=count + 1
        )
        rows = (part.steps * past.rows_per_step).astype(x.dtype)
        stiff = 4 + (2 * jnp.sqrt(size / rows) if past.rows_per_step else 0)

        def flat(tree: Tree) -> jax.Array:
            return ravel_pytree(tree)[0]

        def metric_of(s: _Sweep) -> LowRank:
            counted = (s.curvatures > stiff) & self.free
            shrink = jnp.where(counted, s.curvatures**-0.5, 1)
            used = jnp.max(counted * jnp.arange(1, rank + 1, dtype=jnp.int32))
            return LowRank(s.scales, s.basis, shrink, used if self.free else None)

        def evaluate(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            w, gradient = part(unflatten(x))
            return w[-1], flat(gradient)

        def sweep(s: _Sweep) -> _Sweep:
            words = random_words(past.key, -1 - s.count - past.steps, size)
            signs = (words >> jnp.arange(count, dtype=jnp.uint32)[:, None]) & 1
            random, metric = (2 * signs.astype(x.dtype) - 1) / size**0.5, metric_of(s)
            leading = jnp.where(jnp.any(s.basis != 0, 1)[:, None], s.basis, random[:rank])
            leading /= jnp.sqrt(jnp.maximum(s.curvatures, 1))[:, None]
            probes = jnp.concatenate([leading, jax.vmap(metric.flattened)(random[rank:])])
            points = x + jnp.pad(s.radius * s.scales * probes, ((1, 0), (0, 0)))
            heights, gradients = jax.vmap(evaluate)(points)
            images = (gradients[1:] - gradients[0]) * s.scales / s.radius
            _, rest, pivots, _ = conjugate(probes, images, jnp.full(count, 1e-3, x.dtype), rank)
            factors = rest[:rank] / jnp.sqrt(pivots[:rank, None])

            # An entry that the stiff directions account for has little left, and is not flat.
            counted = (metric.shrink < 1)[:, None]
            left = jnp.maximum(1 - jnp.sum(counted * s.basis**2, 0), 1e-4)
            residual = jnp.where(counted.any(), rest[rank:], images[rank:])
            sizes = jnp.sqrt(size * jnp.mean(residual**2, 0) / left)
            sizes = jnp.where(sizes == 0, 1, jnp.clip(sizes, 1e-2, 1e6))
            scales = jnp.sqrt(flat(region.admitted(unflatten(s.scales**2 / sizes))))
            factors *= scales / s.scales
            basis, _, curvatures, _ = conjugate(factors, factors, jnp.full(rank, 1e-6, x.dtype))
            basis /= jnp.sqrt(curvatures)[:, None]
            moved = jnp.concatenate(
                [
                    (scales / s.scales) ** 2,
                    jnp.maximum(curvatures, stiff) / jnp.maximum(s.curvatures, stiff),
                ]
            )
            changed = ~(jnp.max(jnp.abs(jnp.log(moved))) < 2.3)
            new = _Sweep(scales, basis, curvatures, s.radius, s.noise, changed, s.count + 1)

            slope = metric_of(new).flattened(gradients[0] * scales)
            noise = jnp.sqrt(jnp.sum(slope**2))
            blur = 100 * eps * jnp.sqrt(jnp.sum((x / scales) ** 2))
            radius = jnp.maximum(
                jnp.minimum(
                    0.3 * noise * jnp.sqrt(jnp.minimum((rows + 1) / size, 1)), 10 * s.radius
                ),
                blur,
            )
            new = new._replace(radius=jnp.where(radius > 0, radius, s.radius), noise=noise)
            wild = s._replace(radius=s.radius / 30, changed=jnp.array(True), count=s.count + 1)
            new = choose(jnp.isfinite(radius + jnp.sum(curvatures)), new, wild)
            lengths, root, _ = first_lengths(x, gradients[0], heights[0])
            lengths = jnp.sqrt(flat(region.admitted(unflatten((lengths / root) ** 2))))
            return choose(
                s.radius == 0,
                wild._replace(scales=lengths, radius=0.03 * root.astype(x.dtype)),
                new,
            )

        wanted &= ~last
        first = _Sweep(
            flat(old.scales),
            jax.vmap(flat)(old.basis),
            old.shrink**-2,
            memory,
            0 * memory,
            jnp.asarray(wanted),
            jnp.int32(0),
        )
        s = jax.lax.while_loop(lambda s: s.changed & (s.count < _MOST_SWEEPS), sweep, first)
        metric = metric_of(s).replace(
            scales=unflatten(s.scales), basis=jax.vmap(unflatten)(s.basis)
        )
        beta = jnp.maximum(jnp.max(s.curvatures * metric.shrink**2), 2)
        restart = (s.count > 1) & (s.noise > 0)
        review = Review(
            restart, beta, s.noise * jnp.sqrt(part.steps).astype(x.dtype), metric=metric
        )
        return review, jnp.where(restart | (memory > 0), s.radius, 0)
