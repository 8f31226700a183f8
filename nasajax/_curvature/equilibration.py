"""Learns a `LowRank` metric, in memory that is linear in the parameters.

Differences of gradients give products with the curvature H. A few of them follow H's stiffest
directions, by subspace iteration. The rest are random, and show the size of each row of what is
left of H, which the diagonal then evens out (Ruiz's equilibration).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._curvature.axes import conjugate
from nasajax._curvature.low_rank import LowRank
from nasajax._curvature.model import Objective, first_units
from nasajax._jax.loops import choose
from nasajax._jax.trees import Flag, Scalar
from nasajax._sampling.random import random_words

_ROOM = 2**22  # For the entries of the stiff directions, and again for those of the random probes.
_MOST_SWEEPS = 6
_MUCH = 10  # A factor in the curvature that calls for another sweep.


class Sweep(NamedTuple):
    scales: jax.Array
    basis: jax.Array
    curvatures: jax.Array  # Along the basis, in the units of `scales`.
    radius: jax.Array  # The length of a probe in the metric. It is zero while nothing is known.
    slope: jax.Array  # The length of the gradient in the metric.
    changed: Flag
    number: jax.Array


def affordable(rank: int, size: int) -> int:
    """The stiff directions to follow. There is one in any case, as its curvature sets beta."""
    return max(1, min(rank, 16, _ROOM // size, size // 2))


class Equilibration(NamedTuple):
    objective: Objective
    x: jax.Array
    free: bool  # Whether stiff directions may be taken out.

    def run(self, first: Sweep, most: int = _MOST_SWEEPS) -> Sweep:
        return jax.lax.while_loop(lambda s: s.changed & (s.number < most), self._sweep, first)

    def from_scratch(self) -> LowRank:
        rank, zero = affordable(8 * self.free, len(self.x)), jnp.zeros((), self.x.dtype)
        known = (
            0 * self.x + 1,
            jnp.zeros((rank, len(self.x)), zero.dtype),
            jnp.ones(rank, zero.dtype),
        )
        return self.metric(
            self.run(Sweep(*known, zero, zero, True, jnp.int32(0)), 2 * _MOST_SWEEPS)
        )

    @property
    def random(self) -> int:
        """The random probes in a sweep."""
        return min(max(_ROOM // len(self.x), 3), 8)

    def metric(self, s: Sweep) -> LowRank:
        counted = (s.curvatures > self._stiff) & self.free
        rank = jnp.max(counted * jnp.arange(1, len(counted) + 1, dtype=jnp.int32))
        shrink = jnp.where(counted, s.curvatures**-0.5, 1)
        return LowRank(s.scales, s.basis, shrink, rank if self.free else None)

    @property
    def _rows(self) -> jax.Array:
        past = self.objective.past
        return jnp.asarray(past.steps, self.x.dtype) * past.rows_per_step

    @property
    def _stiff(self) -> Scalar:
        """A curvature that few rows would not show by chance."""
        return 4 + (
            2 * jnp.sqrt(len(self.x) / self._rows) if self.objective.past.rows_per_step else 0
        )

    def _admitted(self, scales: jax.Array) -> jax.Array:
        _, region, _, unflatten = self.objective
        return jnp.sqrt(ravel_pytree(region.admitted(unflatten(scales**2)))[0])

    def _probes(self, s: Sweep) -> jax.Array:
        """Directions of about unit length in the metric, in the units of `scales`."""
        (rank, size), past = s.basis.shape, self.objective.past
        words = random_words(past.key, -1 - s.number - past.steps, size)  # No step has this number.
        bits = (words >> jnp.arange(rank + self.random, dtype=jnp.uint32)[:, None]) & 1
        signs = (2 * bits.astype(self.x.dtype) - 1) / size**0.5
        leading = jnp.where(jnp.any(s.basis != 0, 1)[:, None], s.basis, signs[:rank])
        leading /= jnp.sqrt(jnp.maximum(s.curvatures, 1))[:, None]
        return jnp.concatenate([leading, jax.vmap(self.metric(s).flattened)(signs[rank:])])

    def _sweep(self, s: Sweep) -> Sweep:
        probes, past = self._probes(s), self.objective.past
        points = self.x + jnp.pad(s.radius * s.scales * probes, ((1, 0), (0, 0)))
        found = jax.vmap(self.objective.on(past.steps, len(points)).at)(points)
        gradient, height = found.gradient[0], found.height[0]
        new = self._fitted(s, probes, (found.gradient[1:] - gradient) * s.scales / s.radius)

        slope = jnp.sqrt(jnp.sum(self.metric(new).flattened(gradient * new.scales) ** 2))
        radius = 0.3 * slope * jnp.sqrt(jnp.minimum((self._rows + 1) / len(self.x), 1))
        blur = 100 * jnp.finfo(slope.dtype).eps * jnp.sqrt(jnp.sum((self.x / new.scales) ** 2))
        radius = jnp.maximum(jnp.minimum(radius, 10 * s.radius), blur)
        new = new._replace(radius=jnp.where(radius > 0, radius, s.radius), slope=slope)

        units, root, _ = first_units(self.x, gradient, height)
        first = s._replace(scales=self._admitted(units / root), radius=0.03 * root)
        nearer = s._replace(radius=s.radius / 30)
        new = choose(jnp.isfinite(radius + jnp.sum(new.curvatures)), new, nearer)
        return choose(s.radius == 0, first, new)._replace(number=s.number + 1)

    def _fitted(self, s: Sweep, probes: jax.Array, images: jax.Array) -> Sweep:
        (rank, size), dtype = s.basis.shape, probes.dtype
        _, rest, pivots, _ = conjugate(probes, images, jnp.full(len(probes), 1e-3, dtype), rank)
        # An entry that the stiff directions account for has little left, and yet is not flat.
        counted = (self.metric(s).shrink < 1)[:, None]
        left = jnp.maximum(1 - jnp.sum(counted * s.basis**2, 0), 1e-4)
        residual = jnp.where(counted.any(), rest[rank:], images[rank:])
        sizes = jnp.sqrt(size * jnp.mean(residual**2, 0) / left)
        sizes = jnp.where(sizes == 0, 1, jnp.clip(sizes, 1e-2, 1e6))
        scales = self._admitted(s.scales / jnp.sqrt(sizes))

        factors = rest[:rank] / jnp.sqrt(pivots[:rank, None]) * (scales / s.scales)
        basis, _, curvatures, _ = conjugate(factors, factors, jnp.full(rank, 1e-6, dtype))
        stiffer = jnp.maximum(curvatures, self._stiff) / jnp.maximum(s.curvatures, self._stiff)
        factor = jnp.concatenate([(scales / s.scales) ** 2, stiffer])
        changed = ~jnp.all((factor < _MUCH) & (factor > 1 / _MUCH))
        # The first stiff direction hides the size of all else, until a sweep has taken it out.
        changed |= self.free & ~counted.any() & jnp.any(curvatures > self._stiff)
        basis /= jnp.sqrt(curvatures)[:, None]
        return s._replace(scales=scales, basis=basis, curvatures=curvatures, changed=changed)
