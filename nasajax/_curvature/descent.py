"""Newton's method on a run's own samples, until what is left is far below their noise.

No step is taken unless it lowers F on all the samples. Between measurements of the curvature,
BFGS learns from each step tried, and a trust region holds the steps once one has failed.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from nasajax._curvature import model as models
from nasajax._curvature.axes import after_step, lengths
from nasajax._curvature.model import Model, Objective, Plan, Point
from nasajax._jax.loops import choose
from nasajax._jax.trees import Flag

DENSE = 256  # The most parameters for which a dense metric is worth its cost.
SIGNIFICANT, _LEFT = 12, 0.05  # Over the noise, a gain worth a step at a pause, and at the end.
_MOST_PASSES, _PASSES_PER_PROBE = 100, 4
ROWS_FOR_CURVATURE = 32  # For each parameter, at least.
# A search may cost this many passes, and this many rows more, which a short run needs.
_BUDGET, _ALLOWANCE = 48, 2**18
FAR = 1e15  # The stated limit on the norm of x.


class Memory(NamedTuple):
    """What one search hands to the next."""

    model: Model
    points: jax.Array  # Where the last search ended, and where the first began.
    heights: jax.Array  # F there, on the samples of the time.

    @classmethod
    def blank(cls, x: jax.Array) -> Memory:
        return cls(models.blank(x), jnp.stack([x, x]), jnp.full(2, jnp.inf, x.dtype))


class Search(NamedTuple):
    here: Point
    first: Point  # Where the search began.
    model: Model
    plan: Plan
    part: jax.Array  # The steps whose samples give the curvature.
    trust: jax.Array  # The longest step, in the model's units.
    stretch: jax.Array  # Grows while steps fall short, as on an exponential.
    spent: jax.Array  # In steps' samples.
    fallen: jax.Array  # By how much the steps have lowered F.
    passes: jax.Array
    probes: jax.Array  # The most that may yet come before the next pass.
    misses: jax.Array  # The steps that have failed.
    since: jax.Array  # The passes since the last probe.
    back: jax.Array  # Which of the memory's points the next pass tries, from 1; or 0.
    held: jax.Array  # Whether `trust` holds the probes too.
    stale: jax.Array  # Whether the last probe was held, or far from here.
    moved: jax.Array

    @property
    def runaway(self) -> jax.Array:
        """Whether F seems to have no lower bound: it falls far out, or to the edge of overflow."""
        height, size, most = self.here.height, lengths(self.here.x), jnp.finfo(self.trust.dtype).max
        falling = (self.plan.gain > 1e-3 * jnp.abs(height)) & (size > FAR)
        return (height < 0) & (falling | (size > most**0.4) | (-height > most / 1e6))


@dataclasses.dataclass
class Descent:
    objective: Objective
    memory: Memory
    last: Flag  # If not, the search stops at once where x is about as good as the samples.
    ample: Flag  # Whether the samples are enough that their exact fit is no overfit.
    most_probes: ClassVar[int] = 3  # In a row, while the curvature keeps changing,
    much: ClassVar[float] = 8  # by this factor.

    def run(self, search: Search, wanted: Flag = True) -> Search:
        past = self.objective.past
        budget = search.spent + 1.0 * _BUDGET * past.steps + _ALLOWANCE / max(past.rows_per_step, 8)

        def going(s: Search) -> Flag:
            within = (s.passes < search.passes + _MOST_PASSES) & (s.spent < budget)
            return wanted & within & self._useful(s)

        def iterate(s: Search) -> Search:
            # Under `vmap` both sides of a branch run, so neither part reads samples out of turn.
            s = jax.lax.cond(s.probes == 0, self._try_step, lambda s: s, s)
            s = jax.lax.cond(s.probes > 0, self.probe, lambda s: s, s)
            model, plan = models.plan(self.objective, s.here, s.model, s.part, s.stretch)
            s = s._replace(model=model, plan=plan)
            doubt = s.stale & ~self._useful(s)
            return s._replace(probes=s.probes + doubt * self.most_probes, held=s.held & ~doubt)

        return jax.lax.while_loop(going, iterate, search)

    def start(self, x: jax.Array) -> Search:
        past, zero, no = self.objective.past, jnp.zeros((), x.dtype), jnp.array(False)
        here, plan = self.objective.blank(x), Plan(x, zero, zero, zero)
        least = -(-ROWS_FOR_CURVATURE * len(x) // max(past.rows_per_step, 1))
        part = jnp.clip(past.steps // 32, least, jnp.maximum(past.steps // 2, 1))
        sizes, counts = (zero + jnp.inf, zero + 1, zero, zero), [jnp.int32(0)] * 5
        return Search(here, here, self.memory.model, plan, part, *sizes, *counts, *[no] * 3)

    def _useful(self, s: Search) -> Flag:
        return (s.passes == 0) | (s.probes > 0) | (s.back > 0) | self.worthwhile(s)

    def worthwhile(self, s: Search) -> Flag:
        """Whether to try the planned step."""
        enough = jnp.where(self.last & self.ample, _LEFT, jnp.where(s.moved, 1, SIGNIFICANT))
        return (s.plan.gain > enough * s.plan.noise) | self.steep(s)

    def steep(self, s: Search) -> Flag:
        """Far up an exponential one row outweighs the rest, so that any gain looks like noise."""
        least = jnp.maximum(jnp.abs(s.here.height) / 8, s.plan.noise / 1000)
        return self.ample & (s.plan.gain > least)

    def probe(self, s: Search) -> Search:
        model = s.model._replace(longest=jnp.where(s.held, s.trust / 30, s.model.longest))
        part, size = s.part * (s.probes > 0), len(s.here.x)
        model, changed = models.probe(self.objective, s.here, model, part, s.held, self.much)
        # A product by a matrix is some eight times as quick as that many by a vector.
        spent = s.spent + part * (size + 1.0) / 8 + size**2 / 64
        probes = changed * (s.probes - 1)
        return s._replace(model=model, probes=probes, since=0 * s.since, spent=spent, stale=s.held)

    def _try_step(self, s: Search) -> Search:
        """Makes a pass at the planned point, or at first where x is."""
        old, target, steps = s.here, s.plan.target, self.objective.past.steps
        share = jnp.fmin(s.trust / lengths((target - old.x) / s.model.units), 1)
        trial = jnp.where(share < 1, old.x + share * (target - old.x), target)
        trial = jnp.where(s.back > 0, self.memory.points[s.back - 1], trial)
        new = self.objective.on(steps * (s.probes == 0)).at(trial)
        finite = jnp.isfinite(new.height + jnp.sum(0 * new.gradient))
        arrived, stepped = self._arrived(s, new, finite), self.stepped(s, new, finite, share)
        after = choose((s.passes == 0) | (s.back > 0), arrived, stepped)
        return after._replace(passes=s.passes + 1, spent=s.spent + steps)

    def _arrived(self, s: Search, new: Point, finite: jax.Array) -> Search:
        """After a pass at the run's answer, or at a remembered point if that answer looks poor."""
        (claimed, original), first = self.memory.heights, s.back == 0
        better = finite & ((s.back == 2) | ~(new.height > s.here.height)) & ~first
        here, unknown = choose(better | first, new, s.here), ~first | (s.model.radius == 0)
        model, trust = choose(unknown, models.guess(here), (s.model, s.trust))
        worse = ~unknown & ~(here.height - claimed < jnp.abs(claimed))
        # A few samples may be separable, or have no minimum. Their fit lies so far out that the
        # start is nearer.
        overfit = here.height - claimed > 10 * jnp.abs(claimed)
        overfit |= (claimed < -100 * jnp.abs(original)) & ~(here.height < 10 * jnp.abs(original))
        overfit &= (s.back == 1) & (original < 100 * jnp.abs(here.height))
        back = (worse + 2 * overfit).astype(s.back.dtype)
        due = (back == 0) & (~first | (finite & (unknown | self.last)))
        probes = (due * self.most_probes * (1 + unknown)).astype(s.probes.dtype)
        s = s._replace(here=here, model=model, trust=trust, probes=probes, back=back)
        origin = choose(first, new, s.first)
        return s._replace(held=trust < jnp.inf, moved=s.moved | better, first=origin)

    def stepped(self, s: Search, new: Point, finite: jax.Array, share: jax.Array) -> Search:
        """Moves to the new point if F is lower there, and learns from it either way."""
        old, (_, gain, _, noise), steps = s.here, s.plan, self.objective.past.steps
        step, change, size = new.x - old.x, new.gradient - old.gradient, jnp.abs(old.height)
        bend, modelled = jnp.sum(change * step), s.model.axes.energy(step) / s.stretch / share
        # Near the end F is flat to rounding, and only its slopes still tell points apart.
        fall, by_slopes = old.height - new.height, share * gain + (modelled - bend) / 2
        blurred = jnp.abs(fall - by_slopes) <= 32 * jnp.finfo(step.dtype).eps * size
        fall, ratio = jnp.where(blurred, by_slopes, fall), bend / modelled
        enough = jnp.minimum(share * gain, size + gain / 1e4) / 20
        taken = finite & (fall > enough) & ((old.clamped > 0) | (new.clamped == 0))

        far = (gain > noise * steps / s.part) | self.steep(s) | ~(jnp.abs(fall) < size / 8)
        good, fresh = taken & (ratio < 1.5) & (far | (ratio > 0.5)), s.since == 0
        # Only the first step after a probe says whether the probe had enough samples.
        wider = fresh & ~good & (s.stretch == 1) & (s.part < steps)
        widest = jnp.where(s.part < steps // 2, steps // 2, steps)
        overdue = s.since >= _PASSES_PER_PROBE
        again = jnp.where(far, taken & ((good & fresh & (ratio > 0.3)) | overdue), wider)
        short = taken & far & (share == 1) & (ratio < jnp.where(s.stretch > 1, 1, 0.8))

        length = lengths(step / s.model.units)
        shorter = jnp.fmin(length, s.trust) / jnp.where(-fall < 10 * size, 3, 10)
        trust = jnp.where(taken, jnp.maximum(s.trust, 4 * length), shorter)
        axes = after_step(s.model.axes, step, change).scaled(jnp.where(taken, 1, 0.7))
        return s._replace(
            here=choose(taken, new, old),
            model=s.model._replace(axes=axes),
            part=jnp.where(wider, jnp.minimum(4 * s.part, widest), s.part),
            trust=trust,
            fallen=s.fallen + jnp.where(taken, fall, 0),
            stretch=jnp.where(short, 2 * s.stretch, 1),
            probes=(again * self.most_probes).astype(s.probes.dtype),
            misses=s.misses + ~taken,
            since=s.since + 1,
            held=(trust < jnp.inf) & far & (s.held | ~taken),
            stale=s.stale | (taken & far) | overdue,
            moved=s.moved | taken,
        )
