"""Spectral projected gradient (Birgin, Martínez and Raydan), for where Newton's method cannot go.

It works in a metric of low rank, and needs no step size. Each round takes the gradient on all the
samples at one point. It then minimises a model: F on a part of the samples, tilted to have that
gradient there. Where a round gains little, the part grows until it is the whole.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify.search import Reading, Search, admitted, proximal
from nasajax._certify.stationarity import gap
from nasajax._curvature.descent import FAR
from nasajax._curvature.equilibration import Equilibration
from nasajax._curvature.low_rank import LowRank
from nasajax._curvature.model import Point
from nasajax._curvature.subproblem import nearing
from nasajax._jax import trees
from nasajax._jax.trees import Flag, Scalar
from nasajax.sets._base import norm

_MODEL_ROWS = 200  # For each parameter.
_ROUND_STEPS, _ROUGH_STEPS = 100, 30
_ROUND_GAIN = 4e-4
_MEMORY = 10
_IDLE_ROUNDS = 5
_MOST_ROUNDS = 10  # In one call.
_FLATTEST = 1e3
_FEEBLE = 0.5  # A step that changes the gradient by a smaller share than this is too short.


class _Rated(NamedTuple):
    point: Point
    gain: jax.Array


class Progress(NamedTuple):
    metric: LowRank
    first: Point
    best: _Rated  # On all the samples.
    trial: jax.Array  # What the next round evaluates.
    stride: jax.Array  # The model reads one in this many samples.
    step: jax.Array
    longest: jax.Array  # The longest step that has served, which shows how flat F may be.
    flattest: jax.Array  # The same, from the moves of whole rounds.
    idle: jax.Array  # Rounds since the last gain.
    passes: jax.Array


class _Walk(NamedTuple):
    here: _Rated
    trial: jax.Array
    tilt: jax.Array
    step: jax.Array
    longest: jax.Array
    recent: jax.Array  # The last few heights; a step need only beat the worst.
    short: jax.Array  # The last few short spectral steps.
    made: jax.Array
    closest: _Rated


def _blur(point: Point) -> jax.Array:
    return 32 * jnp.finfo(point.height.dtype).eps * jnp.abs(point.height)


def _alike(slopes: jax.Array) -> jax.Array:
    """Whether the entries are of about one size. If not, a set's one scale hides most of them."""
    logs = jnp.log(jnp.abs(slopes) / trees.magnitude(slopes) * len(slopes) ** 0.5)
    return ~(jnp.mean(logs, where=slopes != 0) < -2.5)


class Spectral(Search):
    def start(self, x: jax.Array, known: jax.Array | None) -> Progress:
        """What is `known` is a step length for each entry."""
        past, one, zero = self.objective.past, jnp.ones((), x.dtype), jnp.int32(0)
        if known is None:
            part = jnp.minimum(past.steps, past.steps // 16 + 64)
            free = self.objective.region.entrywise
            metric = Equilibration(self.objective.on(part), x, free).from_scratch()
        else:
            metric = LowRank(jnp.sqrt(admitted(self.objective, known)), None, one, None)
        rows = min(_MODEL_ROWS * len(x) + 4096, 2**30)
        stride = jnp.maximum(past.steps // -(-rows // max(past.rows_per_step, 1)), 1)
        blank = self.objective.blank(x)._replace(height=one * jnp.inf)
        best, stride = _Rated(blank, blank.height), stride.astype(jnp.int32)
        steps = one / 4, one, 0 * one
        return Progress(metric, blank, best, x, stride, *steps, zero, jnp.float32(0))

    def advance(self, state: Progress, target: Scalar | None) -> Progress:
        rough, fixed = target is None, getattr(self.objective.past, "fixed", True)
        rounds, steps = (1 + fixed, _ROUGH_STEPS) if rough else (_MOST_ROUNDS, _ROUND_STEPS)
        aim = 0 if target is None else target

        def going(carry: tuple[Progress, jax.Array]) -> jax.Array:
            s, made = carry
            return (
                (made < rounds)
                & (s.idle < _IDLE_ROUNDS)
                & ((s.passes == 0) | (self._gain(s) > aim))
            )

        def one(carry: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
            s, made = carry
            return self._round(s, aim, steps * ((made + 1 < rounds) | (not rough))), made + 1

        return jax.lax.while_loop(going, one, (state, jnp.int32(0)))[0]

    def read(self, state: Progress) -> Reading:
        first, here, gain = state.first, state.best.point, self._gain(state)
        # Near the end F is flat to rounding, and only its slopes still tell points apart.
        fall = first.height - here.height
        by_slopes = jnp.sum((first.gradient + here.gradient) * (first.x - here.x)) / 2
        fall = jnp.where(
            self.objective.free & (jnp.abs(fall - by_slopes) < _blur(first)), by_slopes, fall
        )
        runaway = (here.height < 0) & (norm(here.x)[0] > FAR)
        near = self.objective.region.entrywise or _alike(first.gradient * state.metric.scales)
        return Reading(first, here, jnp.maximum(fall, 0), gain, state.passes, near, runaway)

    def bound(self, state: Progress, gain: jax.Array, unit: jax.Array) -> jax.Array:
        """The metric may hide flat directions. Whole rounds' moves show them, as does the gap."""
        (_, region, _, unflatten), here = self.objective, state.best.point
        most = gap(region, unflatten(here.x), unflatten(here.gradient)).astype(gain.dtype)
        least = jnp.where(most < jnp.inf, most * jnp.fmin(most / unit, 1), 0)
        return jnp.fmax(gain + state.best.gain * state.flattest, least)

    def lengths(self, state: Progress) -> jax.Array:
        return 1 / state.metric.diagonal()

    def energy(self, state: Progress, move: jax.Array) -> jax.Array:
        return state.metric.energy(move)

    def regret(self, state: Progress, error: jax.Array) -> jax.Array:
        here, metric = state.best.point, state.metric
        a, b = (self._step(metric, here.x, here.gradient + e, 1) for e in (0, error))
        return metric.energy(a - b) / 2

    def _gain(self, state: Progress) -> jax.Array:
        return state.best.gain * state.longest

    def _step(self, metric: LowRank, x: jax.Array, gradient: jax.Array, step: Scalar) -> jax.Array:
        return self._aimed(metric, x, gradient, step)[1]

    def _aimed(
        self, metric: LowRank, x: jax.Array, gradient: jax.Array, step: Scalar
    ) -> tuple[jax.Array, jax.Array]:
        """A step's end before the proximal map, and after."""

        def nearest(target: jax.Array) -> jax.Array:
            return proximal(self.objective, target, step * metric.scales**2, x)

        target = x - step * metric.direction(gradient)
        target = target if self.objective.free else metric.shifted(nearest, target, x)
        return target, nearest(target)

    def _rated(self, metric: LowRank, point: Point) -> _Rated:
        """With the gain of one step in the metric."""
        (_, region, _, unflatten), x = self.objective, point.x
        if self.objective.free:
            return _Rated(
                point, jnp.sum(metric.flattened(metric.of_slope(point.gradient)) ** 2) / 2
            )
        target, u = self._aimed(metric, x, point.gradient, 1)
        normal = (x - u) / metric.scales**2 - point.gradient
        normal = normal if metric.rank is None else (target - u) / metric.scales**2
        gain = nearing(region, unflatten(x), unflatten(u), normal)
        return _Rated(point, metric.energy(u - x) / 2 + gain)

    def _round(self, s: Progress, target: Scalar, steps: Scalar) -> Progress:
        old, new = s.best, self._rated(s.metric, self.objective.at(s.trial))
        first, (before, after) = s.passes == 0, (old.point.height, new.point.height)
        lower, level = after + _blur(new.point) < before, after <= before + _blur(old.point)
        gained = (lower | (level & (new.gain < old.gain))) & jnp.isfinite(new.gain)
        best = trees.select(gained | first, new, old)
        stride = jnp.where(best.gain < old.gain / 4, s.stride, jnp.maximum(s.stride // 4, 1))
        idle = jnp.where(gained | (s.stride > 1), 0, s.idle + 1)
        # With no gain on all the samples, go on from the trial: the same start would end alike.
        origin = trees.select((s.stride == 1) & jnp.isfinite(after + new.gain), new, best)

        dx, dg = new.point.x - old.point.x, new.point.gradient - old.point.gradient
        flatness = jnp.where(lower & ~first, s.metric.energy(dx) / jnp.sum(dx * dg), 0)
        s = s._replace(flattest=jnp.fmax(s.flattest, jnp.fmin(flatness, _FLATTEST**2)))

        s = s._replace(first=trees.select(first, new.point, s.first), best=best, stride=stride)
        goal = jnp.where(stride > 1, jnp.maximum(target / 4, _ROUND_GAIN * best.gain), target)
        walk = self._walk(s, origin, goal, steps * (self._gain(s) > target))
        here, closest = walk.here.point, walk.closest.point
        trial = jnp.where(here.height + _blur(here) >= closest.height, closest.x, here.x)
        passes = (s.passes + 1 + walk.made / stride).astype(jnp.float32)
        return s._replace(
            trial=trial, step=walk.step, longest=walk.longest, idle=idle, passes=passes
        )

    def _walk(self, s: Progress, anchor: _Rated, goal: Scalar, steps: Scalar) -> _Walk:
        """Minimises the model. Its first evaluation is at the anchor, and sets the tilt."""
        part, metric, origin = (
            self.objective.on(self.objective.past.steps // s.stride),
            s.metric,
            anchor.point,
        )

        def iterate(w: _Walk) -> _Walk:
            first, here, new = w.made == 0, w.here.point, part.at(w.trial)
            tilt = jnp.where(first, origin.gradient - new.gradient, w.tilt)
            height = new.height + jnp.sum(tilt * (new.x - origin.x))
            new = new._replace(gradient=new.gradient + tilt, height=height)
            rated, recent = self._rated(metric, new), jnp.where(first, height, w.recent)

            dx, dg = new.x - here.x, new.gradient - here.gradient
            allowed = recent.max() + _blur(new) + 1e-4 * jnp.sum(here.gradient * dx)
            accept = first | ((height <= allowed) & jnp.isfinite(rated.gain))
            blurred = w.here.gain * w.longest < _blur(new)
            step, short = _spectral_step(metric, dx, dg, w.step, w.short, blurred)
            step = jnp.where(first, w.step, jnp.where(accept, step, jnp.fmin(step, w.step / 4)))
            served = accept & (rated.gain < w.here.gain) & ~first
            longest = jnp.clip(served * w.step, w.longest, _FLATTEST)

            to = trees.select(accept, rated, w.here)
            recent = jnp.where(accept, jnp.roll(recent, 1).at[0].set(height), recent)
            trial = self._step(metric, to.point.x, to.point.gradient, step)
            closest = trees.select(first | (to.gain < w.closest.gain), to, w.closest)
            return _Walk(to, trial, tilt, step, longest, recent, short, w.made + 1, closest)

        blank, x = jnp.full(_MEMORY, jnp.inf, origin.x.dtype), origin.x
        walk = _Walk(anchor, x, 0 * x, s.step, s.longest, blank, blank[:3], jnp.int32(0), anchor)
        return jax.lax.while_loop(
            lambda w: (w.made < steps) & (w.here.gain * w.longest > goal), iterate, walk
        )


def _spectral_step(
    metric: LowRank, dx: jax.Array, dg: jax.Array, step: jax.Array, short: jax.Array, blurred: Flag
) -> tuple[jax.Array, jax.Array]:
    """Barzilai and Borwein's long step, or a recent short one where the two disagree."""
    # Entries at a bound do not count, unless a stiff direction needs them to cancel.
    held = (dx == 0) & (metric.rank is None or metric.rank == 0)
    moved = metric.flattened(metric.of_slope(jnp.where(held, 0, dg)))
    curve = jnp.sum(dx * dg)
    long, brief = metric.energy(dx) / curve, curve / jnp.sum(moved**2)
    convex = (curve > 0) & jnp.isfinite(long)
    short = jnp.where(convex, jnp.roll(short, 1).at[0].set(brief), short)
    grown = jnp.where(jnp.any(dg != 0), 4, jnp.where(jnp.any(dx != 0), 16, 2)) * step
    chosen = jnp.where(brief < 0.5 * long, short.min(), long)
    # Rounding in the gradient makes short steps look stiff, and would keep them short for ever.
    feeble = blurred & (step**2 < _FEEBLE**2 * long * brief)
    return jnp.where(convex, jnp.maximum(chosen, 2 * step * feeble), grown), short
