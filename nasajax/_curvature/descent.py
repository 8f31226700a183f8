"""Newton's method on a run's own samples, until what is left is far below their noise.

The gradient comes from all the samples, and the curvature from a part of them. The difference
between the two gradients is a draw of the noise. No step is taken unless it lowers F on them all.
"""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._curvature import subproblem
from nasajax._curvature.axes import Axes, lengths, matmul, measured
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.trees import Count, Flag, Tree
from nasajax._levels.replay import Replay
from nasajax.sets._base import Set

DEBUG = os.environ.get("DBG")
_MOST_PASSES, _MOST_PROBES = 100, 3
_ROWS_FOR_CURVATURE = 32  # For each parameter, at least.
# A search may cost this many passes, and this many steps' samples more, which a short run needs.
_BUDGET, _ALLOWANCE = 16, 2**15


class Point(NamedTuple):
    x: jax.Array
    w: tuple[Tree, ...]
    gradient: jax.Array
    height: jax.Array  # F, with any penalty.
    clamped: jax.Array  # Whether a level's `domain` changed its input, so that this is not F.


class Model(NamedTuple):
    """What is known of F's curvature and noise."""

    axes: Axes
    error: jax.Array  # A draw of the error in one step's gradient.
    radius: jax.Array  # The length of a probe in the metric. It is zero while nothing is known.
    longest: jax.Array  # The Euclidean length that no probe should pass.
    best: jax.Array  # Where the last search ended,
    height: jax.Array  # and F there.


class Plan(NamedTuple):
    trial: jax.Array
    gain: jax.Array  # What the model expects of it.
    noise: jax.Array  # The excess that the samples' noise alone leaves.


class Search(NamedTuple):
    here: Point
    model: Model
    plan: Plan
    gained: jax.Array
    stretch: jax.Array  # Grows while steps fall short, as on an exponential.
    part: jax.Array  # The steps whose samples give the curvature.
    passes: jax.Array
    probes: jax.Array  # The most that may yet come before the next pass.
    spent: jax.Array
    back: jax.Array  # Whether the next pass tries where the last search ended.


def blank(x: jax.Array) -> Model:
    zero = jnp.zeros((), x.dtype)
    return Model(Axes.diagonal(jnp.ones_like(x)), jnp.zeros_like(x), zero, zero, x, zero + jnp.inf)


def first_lengths(x: jax.Array, gradient: jax.Array, height: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Axes in the right units, along each of which F would fall by its own size; and its root."""
    top = jnp.max(jnp.abs(gradient))
    pull = jnp.where(gradient != 0, jnp.abs(gradient), jnp.where(top > 0, top, 1))
    size = jnp.maximum(jnp.abs(height), 1e-3 * jnp.max(jnp.abs(x) * pull))
    root = jnp.sqrt(jnp.where(size > 0, size, jnp.max(pull)))
    return root / pull, root


def descend(
    past: Replay, region: Set, set_state: Tree, x: Tree, model: Model, wanted: Flag, last: Flag, ample: Flag
) -> Search:
    """Unless this is the `last` review, it stops at once if x is about as good as the samples."""
    start, unflatten = ravel_pytree(x)
    size, eps, per_step = len(start), jnp.finfo(start.dtype).eps, max(past.rows_per_step, 1)
    steps, half = past.steps.astype(start.dtype), jnp.maximum(past.steps // 2, 1)

    def evaluate(past: Replay, x: jax.Array, counted: Count | None = None) -> Point:
        w, gradient = past(unflatten(x), counted)
        height = w[-1] + region.penalty(unflatten(x))
        admitted = tuple(level.admit(value) for level, value in zip(past.levels, w, strict=True))
        clamped = jnp.any(jnp.abs(ravel_pytree(trees.sub(admitted, w))[0]) > 1e-3 * jnp.abs(ravel_pytree(w)[0]))
        return Point(x, admitted, ravel_pytree(gradient)[0], height.astype(x.dtype), clamped)

    def steep(s: Search) -> jax.Array:
        # Far up an exponential one row outweighs the rest, so that any gain looks like noise.
        return ample & (s.plan.gain > jnp.abs(s.here.height) / 8) & (s.plan.gain > s.plan.noise / 100)

    def probe(s: Search) -> Search:
        here, part, (axes, _, radius, longest, _, _) = s.here, s.part, s.model
        downhill = jnp.where(matmul(axes.rows, here.gradient) > 0, -radius, radius)[:, None]
        points = here.x + jnp.pad(downhill * axes.rows, ((2, 0), (0, 0)))
        apart = jnp.minimum(part, half)
        counts = jnp.where(jnp.arange(size + 2) == 0, apart, part)
        few = past.replace(steps=part * (s.probes > 0), points=size + 2)
        gradients = jax.vmap(lambda *lane: evaluate(few, *lane).gradient)(points, counts)
        error = (gradients[0] - here.gradient) * jnp.sqrt(apart * steps / jnp.maximum(steps - apart, 1))
        axes, changed = measured(axes, (gradients[2:] - gradients[1]) / downhill, longest / radius, lengths(here.x) / radius)
        if DEBUG: jax.debug.print("   probe part {} radius {} change {} long {} len {} own {} x {}", part, radius, changed, longest, lengths(axes.rows)[-3:]*radius, jnp.sum(s.model.axes.rows*(gradients[2:] - gradients[1]) / downhill,1)[-3:], here.x[-2:])
        spent = s.spent + part * (size + 1) / 8 + size**2 / 64
        return s._replace(model=s.model._replace(axes=axes, error=error), probes=changed * (s.probes - 1), spent=spent)

    def plan(s: Search) -> Search:
        here, axes = s.here, s.model.axes
        # Probes reach as far as the noise of √rows samples would move the answer. That is near
        # enough for a smooth F, and far enough that many rows cross a kink.
        few = jnp.sqrt(s.part.astype(start.dtype) / per_step)
        pulls = jnp.stack([here.gradient, here.gradient + s.model.error / jnp.sqrt(few)])
        long = axes.scaled(jnp.sqrt(s.stretch))
        points, gains = jax.vmap(
            lambda pull: subproblem.solve(long, pull, unflatten(here.x), region, set_state)
        )(pulls)
        moves = jnp.stack([points[0] - here.x, points[1] - points[0]]) / s.stretch
        step, wobble = jax.vmap(axes.energy)(moves)
        blur = jnp.sum((eps * axes.stiffness * here.x) ** 2)
        energy = (wobble + step / 100) / size
        energy = jnp.clip(jnp.abs(here.height) / 100, energy / 1e6, energy)
        radius = jnp.sqrt(jnp.maximum(energy, 1e4 * blur))
        radius = jnp.where((radius > 0) & (radius < jnp.inf), radius, s.model.radius)
        model = s.model._replace(radius=radius, longest=10 * jnp.sum(lengths(moves)) + lengths(here.x) / 4)
        noise = wobble * few / steps / 2 + 100 * blur
        return s._replace(model=model, plan=Plan(jnp.where(s.back, model.best, points[0]), gains[0], noise))

    def try_step(s: Search) -> Search:
        old, new, first = s.here, evaluate(past.replace(steps=past.steps * (s.probes == 0)), s.plan.trial), s.passes == 0
        step = new.x - old.x
        bend = jnp.sum((new.gradient - old.gradient) * step)
        modelled = s.model.axes.energy(step) / s.stretch
        # Near the end F is flat to rounding, and only its slopes still tell points apart.
        fall, by_slopes = old.height - new.height, s.plan.gain + (modelled - bend) / 2
        fall = jnp.where(jnp.abs(fall - by_slopes) <= 32 * eps * jnp.abs(old.height), by_slopes, fall)
        finite = jnp.isfinite(new.height + jnp.sum(0 * new.gradient))
        taken, ratio = finite & (old.clamped | ~new.clamped) & jnp.where(s.back, ~(new.height > old.height), fall > s.plan.gain / 20) & ~first, bend / modelled
        far = (s.plan.gain > s.plan.noise * steps / s.part) | steep(s)
        wrong = ~first & ~s.back & (s.stretch == 1) & ~((ratio < 1.5) & (far | (ratio > 0.5)))
        wider = wrong & (s.part < past.steps)
        if DEBUG: jax.debug.print("{} n {} F {} exp {} fall {} noise {} ratio {} stretch {}", s.passes, past.steps, new.height, s.plan.gain, fall, s.plan.noise, ratio, s.stretch)

        # The least point along the step, if F were a parabola there.
        better = jnp.where(taken, jnp.clip(1 / jnp.maximum(ratio, 0), 0.25, 4), jnp.clip(jnp.nan_to_num(s.plan.gain / (2 * s.plan.gain - fall)), 0.1, 0.5))
        stretch = jnp.where(taken & far & (ratio < 0.8), 2 * s.stretch, 1)
        factor = jnp.where(first | s.back | (stretch > 1), 1, jnp.where(taken & (s.stretch > 1), 1, jnp.minimum(better * s.stretch, jnp.where(taken, 4, 1))))
        model = s.model._replace(axes=s.model.axes.scaled(jnp.sqrt(factor)))
        diagonal, root = first_lengths(new.x, new.gradient, new.height)
        guess = model._replace(axes=Axes.diagonal(diagonal), radius=0.03 * root, longest=jnp.inf * root)
        unknown = model.radius == 0
        back = first & ~(new.height - model.height < jnp.abs(model.height)) & ~unknown
        again = jnp.where(first, finite & (unknown | last) & ~back, (taken & far) | wider | s.back)
        return Search(
            choose(taken | first, new, old),
            choose(unknown, guess, model),
            s.plan,
            s.gained + jnp.where(taken, jnp.nan_to_num(fall, nan=jnp.inf), 0),
            stretch,
            jnp.where(wider, jnp.minimum(4 * s.part, jnp.where(s.part < half, half, past.steps)), s.part),
            s.passes + 1,
            (again * _MOST_PROBES * (1 + unknown)).astype(jnp.int32),
            s.spent + steps + 64,
            back,
        )

    def iterate(s: Search) -> Search:
        # Under `vmap` both sides of a branch run, so each part above reads no samples out of turn.
        s = jax.lax.cond(s.probes == 0, try_step, lambda s: s, s)
        return plan(jax.lax.cond(s.probes > 0, probe, lambda s: s, s))

    def going(s: Search) -> jax.Array:
        enough = jnp.where(last & ample, 0.05, jnp.where(s.gained == 0, 12, 1)) * s.plan.noise
        useful = (s.passes == 0) | (s.probes > 0) | s.back | (s.plan.gain > enough) | steep(s)
        return wanted & useful & (s.passes < _MOST_PASSES) & (s.spent < _BUDGET * steps + _ALLOWANCE)

    zero = jnp.zeros((), start.dtype)
    here = Point(start, tuple(trees.zeros(level.result) for level in past.levels), 0 * start, zero, jnp.array(False))
    part = jnp.maximum(past.steps // 32, -(-_ROWS_FOR_CURVATURE * size // per_step))
    first = Search(here, model, Plan(start, zero, zero), zero, zero + 1, jnp.minimum(part, half), jnp.int32(0), jnp.int32(0), zero, jnp.array(False))
    s = jax.lax.while_loop(going, iterate, first)
    return s._replace(model=s.model._replace(best=s.here.x, height=s.here.height))
