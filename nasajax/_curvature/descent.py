"""Newton's method on a run's own samples, until what is left is far below their noise.

The gradient comes from all the samples, and the curvature from a part of them. The difference
between the two gradients is a draw of the noise. No step is taken unless it lowers F on them all.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._core.step import Position
from nasajax._curvature import subproblem
from nasajax._curvature.axes import Axes, after_step, lengths, matmul, measured
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.trees import Count, Flag, Tree
from nasajax._levels.replay import Replay
from nasajax.sets._base import Set

_MOST_PASSES, _MOST_PROBES, _PASSES_PER_PROBE = 100, 3, 4
SIGNIFICANT, _LEFT = 12, 0.05  # A gain worth a step at a pause, and at the end, over the noise.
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
    """What one search hands to the next."""

    axes: Axes
    error: jax.Array  # A draw of the error in one step's gradient.
    radius: jax.Array  # The length of a probe in the metric. It is zero while nothing is known.
    units: jax.Array  # Of each entry, for lengths that must not depend on the metric.
    longest: jax.Array  # Such a length, which no probe should pass.
    best: jax.Array  # Where the last search ended,
    height: jax.Array  # and F there.


class Plan(NamedTuple):
    target: jax.Array  # The model's minimum.
    gain: jax.Array  # What it expects there.
    noise: jax.Array  # The excess that the samples' noise alone leaves.


class Search(NamedTuple):
    here: Point
    model: Model
    plan: Plan
    trust: jax.Array  # The longest step, in `units`. It is infinite until the model is in doubt.
    held: jax.Array  # Whether it holds the probes too.
    stretch: jax.Array  # Grows while steps fall short, as on an exponential.
    part: jax.Array  # The steps whose samples give the curvature.
    probes: jax.Array  # The most that may yet come before the next pass.
    since: jax.Array  # The passes since the last probe.
    passes: jax.Array
    spent: jax.Array  # In steps' samples.
    stale: jax.Array  # Whether the last probe was far from here, or held back by `trust`.
    back: jax.Array  # Whether the next pass tries where the last search ended.
    moved: jax.Array


def blank(x: jax.Array) -> Model:
    zero = jnp.zeros((), x.dtype)
    return Model(
        Axes.diagonal(jnp.ones_like(x)), 0 * x, zero, 0 * x + 1, zero + jnp.inf, x, zero + jnp.inf
    )


def first_lengths(
    x: jax.Array, gradient: jax.Array, height: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each entry, the move over which F would fall by its own size, or x's own if that is less.

    With them come the root of F's size, and whether x is large enough to say anything.
    """
    top = jnp.max(jnp.abs(gradient))
    pull = jnp.where(gradient != 0, jnp.abs(gradient), jnp.where(top > 0, top, 1))
    size = jnp.maximum(jnp.abs(height), 1e-3 * jnp.max(jnp.abs(x) * pull))
    size = jnp.where(size > 0, size, jnp.max(pull))
    telling = (extent := lengths(x)) > 0.1 * size / jnp.max(pull)
    return jnp.minimum(size / pull, jnp.where(telling, extent, jnp.inf)), jnp.sqrt(size), telling


@dataclasses.dataclass
class Descent:
    """The parts of one search."""

    past: Replay
    region: Set
    at: Position
    last: Flag  # If not, the search stops at once where x is about as good as the samples.
    ample: Flag  # Whether the samples are enough that their exact fit is no overfit.

    def run(self, model: Model, wanted: Flag) -> Search:
        x, steps = ravel_pytree(self.at.x)[0], self.past.steps
        zero, none, no = jnp.zeros((), x.dtype), jnp.int32(0), jnp.array(False)
        here = Point(
            x, tuple(trees.zeros(level.result) for level in self.past.levels), 0 * x, zero, no
        )
        part = jnp.maximum(steps // 32, -(-_ROWS_FOR_CURVATURE * len(x) // self.rows_per_step))
        part = jnp.minimum(part, self.half)
        s = Search(
            here,
            model,
            Plan(x, zero, zero),
            zero + jnp.inf,
            no,
            zero + 1,
            part,
            none,
            none,
            none,
            zero,
            no,
            no,
            no,
        )

        def going(s: Search) -> jax.Array:
            within = (s.passes < _MOST_PASSES) & (s.spent < _BUDGET * self.steps + _ALLOWANCE)
            return wanted & within & self.useful(s)

        def iterate(s: Search) -> Search:
            # Under `vmap` both sides of a branch run, so neither part reads samples out of turn.
            s = jax.lax.cond(s.probes == 0, self.try_step, lambda s: s, s)
            s = self.plan(jax.lax.cond(s.probes > 0, self.probe, lambda s: s, s))
            doubt = s.stale & ~self.useful(s)
            return s._replace(probes=s.probes + doubt * _MOST_PROBES, held=s.held & ~doubt)

        s = jax.lax.while_loop(going, iterate, s)
        return s._replace(model=s.model._replace(best=s.here.x, height=s.here.height))

    @property
    def steps(self) -> jax.Array:
        return jnp.asarray(self.past.steps, jnp.result_type(*jax.tree.leaves(self.at.x)))

    @property
    def half(self) -> jax.Array:
        return jnp.maximum(self.past.steps // 2, 1)

    @property
    def rows_per_step(self) -> int:
        return max(self.past.rows_per_step, 1)

    def tree(self, flat: jax.Array) -> Tree:
        return ravel_pytree(self.at.x)[1](flat)

    def useful(self, s: Search) -> jax.Array:
        enough = jnp.where(self.last & self.ample, _LEFT, jnp.where(s.moved, 1, SIGNIFICANT))
        due = (s.passes == 0) | (s.probes > 0) | s.back
        return due | (s.plan.gain > enough * s.plan.noise) | self.steep(s)

    def steep(self, s: Search) -> jax.Array:
        """Far up an exponential one row outweighs the rest, so that any gain looks like noise."""
        return self.ample & (
            s.plan.gain > jnp.maximum(jnp.abs(s.here.height) / 8, s.plan.noise / 1000)
        )

    def evaluate(self, past: Replay, x: jax.Array, counted: Count | None = None) -> Point:
        w, gradient = past(self.tree(x), counted)
        height = w[-1] + self.region.penalty(self.tree(x))
        admitted = tuple(level.admit(value) for level, value in zip(past.levels, w, strict=True))
        before, after = ravel_pytree(w)[0], ravel_pytree(admitted)[0]
        clamped = jnp.any(jnp.abs(after - before) > 1e-3 * jnp.abs(before))
        return Point(x, admitted, ravel_pytree(gradient)[0], height.astype(x.dtype), clamped)

    def probe(self, s: Search) -> Search:
        """Measures the curvature along each axis, and draws the noise."""
        here, (axes, _, radius, units, longest, _, _), size = s.here, s.model, len(s.here.x)
        slopes = matmul(axes.rows, here.gradient)
        blur = 8 * jnp.finfo(slopes.dtype).eps * jnp.abs(slopes) / radius
        downhill = jnp.where(slopes > 0, -radius, radius)[:, None]
        points = here.x + jnp.pad(downhill * axes.rows, ((2, 0), (0, 0)))
        apart = jnp.minimum(s.part, self.half)
        counts = jnp.where(jnp.arange(size + 2) == 0, apart, s.part)
        few = self.past.replace(steps=s.part * (s.probes > 0), points=size + 2)
        gradients = jax.vmap(lambda *lane: self.evaluate(few, *lane).gradient)(points, counts)
        error = (gradients[0] - here.gradient) * jnp.sqrt(
            apart * self.steps / jnp.maximum(self.steps - apart, 1)
        )
        held = s.held
        longest = jnp.where(held, s.trust / 30, longest) * units / radius
        axes, changed = measured(
            axes, (gradients[2:] - gradients[1]) / downhill, blur, longest, held
        )
        return s._replace(
            model=s.model._replace(axes=axes, error=jnp.nan_to_num(error)),
            probes=changed * (s.probes - 1),
            since=0 * s.since,
            spent=s.spent + s.part * (size + 1.0) / 8 + size**2 / 64,
            stale=held,
        )

    def plan(self, s: Search) -> Search:
        """Minimises the model, with the gradient as it is and with noise added."""
        here, axes, eps = s.here, s.model.axes, jnp.finfo(s.here.x.dtype).eps
        # Probes reach as far as the noise of √rows samples would move the answer. That is near
        # enough for a smooth F, and far enough that many rows cross a kink.
        few = jnp.sqrt(s.part.astype(here.x.dtype) / self.rows_per_step)
        pulls = jnp.stack([here.gradient, here.gradient + s.model.error / jnp.sqrt(few)])
        long, x = axes.scaled(jnp.sqrt(s.stretch)), self.tree(here.x)
        points, gains = jax.vmap(
            lambda pull: subproblem.solve(long, pull, x, self.region, self.at.set_state)
        )(pulls)
        moves = jnp.stack([points[0] - here.x, points[1] - points[0]]) / s.stretch
        step, wobble = jax.vmap(axes.energy)(moves)
        blur = jnp.sum((eps * axes.stiffness * here.x) ** 2)
        energy = (wobble + step / 100) / len(here.x)
        energy = jnp.clip(jnp.abs(here.height) / 100, energy / 1e6, energy)
        radius = jnp.sqrt(jnp.maximum(energy, 1e4 * blur))
        radius = jnp.where((radius > 0) & (radius < jnp.inf), radius, s.model.radius)
        longest = (
            jnp.nan_to_num(10 * jnp.sum(lengths(moves / s.model.units)))
            + lengths(here.x / s.model.units) / 4
        )
        longest = jnp.where(longest > 0, longest, s.model.longest)
        plan = Plan(points[0], gains[0], wobble * few / self.steps / 2 + 100 * blur)
        return s._replace(model=s.model._replace(radius=radius, longest=longest), plan=plan)

    def try_step(self, s: Search) -> Search:
        """Makes a pass at the planned point, moves there if F falls, and learns from the result."""
        old, model, plan, first = s.here, s.model, s.plan, s.passes == 0
        share = jnp.fmin(s.trust / lengths((plan.target - old.x) / model.units), 1)
        trial = jnp.where(share < 1, old.x + share * (plan.target - old.x), plan.target)
        past = self.past.replace(steps=self.past.steps * (s.probes == 0))
        new = self.evaluate(past, jnp.where(s.back, model.best, trial))

        step, change = new.x - old.x, new.gradient - old.gradient
        bend, modelled = jnp.sum(change * step), model.axes.energy(step) / s.stretch
        # Near the end F is flat to rounding, and only its slopes still tell points apart.
        fall, by_slopes = old.height - new.height, share * plan.gain + (modelled / share - bend) / 2
        rounding = 32 * jnp.finfo(step.dtype).eps * jnp.abs(old.height)
        fall = jnp.where(jnp.abs(fall - by_slopes) <= rounding, by_slopes, fall)
        finite, tried = jnp.isfinite(new.height + jnp.sum(0 * new.gradient)), ~first & ~s.back
        lower = jnp.where(
            s.back,
            ~(new.height > old.height),
            fall > jnp.minimum(share * plan.gain, jnp.abs(old.height) + plan.gain / 1e4) / 20,
        )
        taken, ratio = (
            finite & lower & (old.clamped | ~new.clamped) & ~first,
            bend / modelled * share,
        )

        far = (plan.gain > plan.noise * self.steps / s.part) | self.steep(s)
        far |= ~(jnp.abs(fall) < jnp.abs(old.height) / 8)
        good = taken & (ratio < 1.5) & (far | (ratio > 0.5))
        # Only the first step after a probe says whether its samples were enough.
        wider = tried & ~good & (s.since == 0) & (s.stretch == 1) & (s.part < self.past.steps)
        short = taken & tried & far & (share == 1) & (ratio < jnp.where(s.stretch > 1, 1, 0.8))
        axes = after_step(model.axes, step * tried, change).scaled(
            jnp.where(tried & ~taken, 0.7, 1)
        )

        here = choose(taken | first, new, old)
        unknown, (units, root, telling) = (
            (model.radius == 0) | s.back,
            first_lengths(here.x, here.gradient, here.height),
        )
        guess = model._replace(
            axes=Axes.diagonal(units / root),
            radius=0.03 * root,
            units=units,
            longest=jnp.inf * root,
        )
        back = first & ~unknown & ~(new.height - model.height < jnp.abs(model.height))
        size, length = lengths(jnp.stack([here.x / units, step / model.units]))
        trust = jnp.select(
            [unknown & telling, unknown | first, taken],
            [size, jnp.inf, jnp.maximum(s.trust, 4 * length)],
            jnp.fmin(length, s.trust) / jnp.where(-fall < 10 * jnp.abs(old.height), 3, 10),
        )
        again = (
            taken & far & ((good & (s.since == 0) & (ratio > 0.3)) | (s.since >= _PASSES_PER_PROBE))
        )
        again = jnp.where(
            first, finite & (unknown | self.last) & ~back, again | (wider & ~far) | s.back
        )
        return Search(
            here=here,
            model=choose(unknown, guess, model._replace(axes=axes)),
            plan=plan,
            trust=trust,
            held=(trust < jnp.inf) & (unknown | (far & (s.held | ~taken))),
            stretch=jnp.where(short, 2 * s.stretch, 1),
            part=jnp.where(
                wider,
                jnp.minimum(4 * s.part, jnp.where(s.part < self.half, self.half, self.past.steps)),
                s.part,
            ),
            probes=(again * _MOST_PROBES * (1 + unknown)).astype(jnp.int32),
            since=s.since + ~first,
            passes=s.passes + 1,
            spent=s.spent + self.steps + 64,
            stale=s.stale | (taken & far) | (s.since >= _PASSES_PER_PROBE),
            back=back,
            moved=s.moved | taken,
        )
