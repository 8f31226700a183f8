"""A quadratic model of F on a run's own samples, with the size of their noise.

The gradient comes from all the samples, and the curvature from a part of them. The difference
between the two gradients is a draw of the noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._curvature import subproblem
from nasajax._curvature.axes import Axes, lengths, matmul, measured
from nasajax._jax import trees
from nasajax._jax.trees import Count, Tree
from nasajax._levels.replay import Replay
from nasajax.sets._base import Everything, Set


class Point(NamedTuple):
    x: jax.Array
    w: tuple[Tree, ...]
    gradient: jax.Array
    height: jax.Array  # F, with any penalty.
    clamped: jax.Array  # A level whose `domain` changed its input, so that this is not F; or 0.


class Objective(NamedTuple):
    """F on the samples, as a function of the parameters in one vector."""

    past: Replay
    region: Set
    set_state: Tree
    unflatten: Callable[[jax.Array], Tree]

    def at(self, x: jax.Array, counted: Count | None = None) -> Point:
        w, gradient = self.past(self.unflatten(x), counted)
        height = w[-1] + self.region.penalty(self.unflatten(x))
        admitted = tuple(level.admit(one) for level, one in zip(self.past.levels, w, strict=True))
        clamped = self.past.levels.clamped(w)
        return Point(x, admitted, ravel_pytree(gradient)[0], height.astype(x.dtype), clamped)

    @property
    def free(self) -> bool:
        """Whether there is no constraint and no penalty."""
        return type(self.region) is Everything

    def height(self, x: jax.Array) -> jax.Array:
        return self.past.values(self.unflatten(x))[-1] + self.region.penalty(self.unflatten(x))

    def blank(self, x: jax.Array) -> Point:
        w = tuple(trees.zeros(level.result) for level in self.past.levels)
        return Point(x, w, 0 * x, jnp.zeros((), x.dtype), jnp.int32(0))

    def on(self, steps: Count, points: int = 1) -> Objective:
        """On the first steps' samples alone, to be evaluated at so many points together."""
        return self._replace(past=self.past.replace(steps=steps, points=points))


class Model(NamedTuple):
    axes: Axes
    error: jax.Array  # A draw of the error in one step's gradient.
    radius: jax.Array  # The length of a probe in the metric. It is zero while nothing is known.
    units: jax.Array  # Of each entry, for lengths that must not depend on the metric.
    longest: jax.Array  # Such a length, which no probe should pass.


class Plan(NamedTuple):
    target: jax.Array  # The model's minimum.
    gain: jax.Array  # By how much it is lower there.
    bound: jax.Array  # The most that it may be, as a set's minimum is not found exactly.
    noise: jax.Array  # The excess that the samples' noise alone leaves.


def blank(x: jax.Array) -> Model:
    zero, ones = jnp.zeros((), x.dtype), jnp.ones_like(x)
    return Model(Axes.diagonal(ones), 0 * ones, zero, ones, zero + jnp.inf)


def first_units(
    x: jax.Array, gradient: jax.Array, height: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each entry, the move over which F would fall by its own size, or x's size if less.

    With them come the root of F's size, and whether x is large enough to be a guide.
    """
    top = jnp.max(jnp.abs(gradient))
    pull = jnp.where(gradient != 0, jnp.abs(gradient), jnp.where(top > 0, top, 1))
    size = jnp.maximum(jnp.abs(height), 1e-3 * jnp.max(jnp.abs(x) * pull))
    size = jnp.where(size > 0, size, jnp.max(pull))
    telling = (extent := lengths(x)) > 0.1 * size / jnp.max(pull)
    # At a minimum the gradient is mere rounding, and says nothing of how far F is flat.
    most = jnp.where(telling, extent, 1e6 * jnp.maximum(extent, 1))
    return jnp.minimum(size / pull, most), jnp.sqrt(size), telling


def guess(here: Point) -> tuple[Model, jax.Array]:
    """A model from one gradient, and the longest step to trust it for."""
    units, root, telling = first_units(here.x, here.gradient, here.height)
    model = Model(Axes.diagonal(units / root), 0 * units, 0.03 * root, units, jnp.inf * root)
    return model, jnp.where(telling, lengths(here.x / units), jnp.inf)


def probe(
    objective: Objective, here: Point, model: Model, part: jax.Array, afresh: jax.Array, much: float
) -> tuple[Model, jax.Array]:
    """Measures the curvature along each axis on `part` steps, and says if it changed `much`."""
    (axes, _, radius, units, longest), steps = model, objective.past.steps
    slopes, lanes = matmul(axes.rows, here.gradient), len(here.x) + 2
    downhill = jnp.where(slopes > 0, -radius, radius)[:, None]
    # The first two points are x itself: on at most half of the samples, and on the part.
    points = here.x + jnp.pad(downhill * axes.rows, ((2, 0), (0, 0)))
    apart = jnp.minimum(part, jnp.maximum(steps // 2, 1))
    counts = jnp.where(jnp.arange(lanes) == 0, apart, part)
    gradients = jax.vmap(objective.on(part, lanes).at)(points, counts).gradient

    worth = jnp.asarray(steps, slopes.dtype) * apart / jnp.maximum(steps - apart, 1)
    error = jnp.nan_to_num((gradients[0] - here.gradient) * jnp.sqrt(worth))
    images = (gradients[2:] - gradients[1]) / downhill
    blur = 8 * jnp.finfo(slopes.dtype).eps * jnp.abs(slopes) / radius
    axes, changed = measured(axes, images, blur, longest * units / radius, afresh, much)
    return model._replace(axes=axes, error=error), changed


def plan(
    objective: Objective, here: Point, model: Model, part: jax.Array, stretch: jax.Array
) -> tuple[Model, Plan]:
    """Minimises the model, made flatter by `stretch`, and sizes the next probes.

    They reach as far as the noise of √rows samples would move the answer. That is near enough
    for a smooth F, and far enough that many rows cross a kink.
    """
    (past, region, set_state, unflatten), axes, dtype = objective, model.axes, here.x.dtype
    few = jnp.sqrt(part.astype(dtype) / max(past.rows_per_step, 1))
    pulls = jnp.stack([here.gradient, here.gradient + model.error / jnp.sqrt(few)])
    flatter, x = axes.scaled(jnp.sqrt(stretch)), unflatten(here.x)
    # A loop, as a user's projection need not work under `vmap`.
    points, gains, bounds = jax.lax.map(
        lambda g: subproblem.solve(flatter, g, x, region, set_state), pulls
    )
    moves = jnp.stack([points[0] - here.x, points[1] - points[0]]) / stretch
    step, wobble = jax.vmap(axes.energy)(moves)
    blur = jnp.sum((jnp.finfo(dtype).eps * axes.stiffness * here.x) ** 2)

    energy = (wobble + step / 100) / len(here.x)
    energy = jnp.clip(jnp.abs(here.height) / 100, energy / 1e6, energy)
    radius = jnp.sqrt(jnp.maximum(energy, 1e4 * blur))
    longest = jnp.nan_to_num(10 * jnp.sum(lengths(moves / model.units)))
    longest += lengths(here.x / model.units) / 4
    model = model._replace(
        radius=jnp.where((radius > 0) & (radius < jnp.inf), radius, model.radius),
        longest=jnp.where(longest > 0, longest, model.longest),
    )
    return model, Plan(points[0], gains[0], bounds[0], wobble * few / past.steps / 2 + 100 * blur)
