"""Newton's method, taken as far as a certificate needs."""

import dataclasses

import jax
import jax.numpy as jnp

from nasajax._certify.search import Reading, Search
from nasajax._curvature import descent, subproblem
from nasajax._curvature.descent import Descent, Memory
from nasajax._curvature.model import Model, Point
from nasajax._jax.trees import Flag, Scalar

_LANES = 8  # A measurement of the curvature may cost as much as this many gradients.
_FURTHER = 20


@dataclasses.dataclass
class _Polish(Descent):
    target: Scalar | None
    share: float = 0.0  # Of the samples' noise, which is added to the target.

    most_probes, much = 6, 2.5

    def worthwhile(self, s: descent.Search) -> Flag:
        _, gain, _, noise = s.plan
        blur = jnp.sum((jnp.finfo(gain.dtype).eps * s.model.axes.stiffness * s.here.x) ** 2)
        # Near the end, steps that keep failing have met rounding or a kink.
        hopeful = (s.misses < (2 if self.target is None else 8)) | (gain > noise)
        if self.target is not None:
            return hopeful & (gain > jnp.maximum(self.target + self.share * noise, blur / 10))
        unsure = (hopeful & (gain > jnp.minimum(s.fallen / 5, noise))) | self.steep(s)
        # Heights on samples that change with x cannot be compared.
        return unsure & (gain > blur) & getattr(self.objective.past, "fixed", True)

    def probe(self, s: descent.Search) -> descent.Search:
        """The first probes are of a guessed length, so they are never the last."""
        # Probes held to x's own size would miss an entry that has yet to leave zero.
        further = 1 if self.share or self.objective.region.bounded else _FURTHER
        new = super().probe(s._replace(model=s.model._replace(longest=further * s.model.longest)))
        return new._replace(stale=new.stale | (s.model.longest == jnp.inf))

    def stepped(
        self, s: descent.Search, new: Point, finite: jax.Array, share: jax.Array
    ) -> descent.Search:
        """Where steps gain slowly, it measures the curvature again, on more samples."""
        after = super().stepped(s, new, finite, share)
        slow = (after.since >= 4) & (after.probes == 0)
        part = jnp.where(slow, jnp.minimum(4 * after.part, self.objective.past.steps), after.part)
        # A failed step shortens the axes, and the gain would then look smaller than it is.
        stale = after.stale | (after.misses > s.misses) | (self.share > 0)
        return after._replace(probes=after.probes + slow, part=part, stale=stale)


class Dense(Search):
    def _polish(self, memory: Memory, target: Scalar | None) -> _Polish:
        return _Polish(self.objective, memory, last=True, ample=True, target=target)

    def start(self, x: jax.Array, known: Model | None) -> descent.Search:
        memory, past = Memory.blank(x), self.objective.past
        memory = memory if known is None else memory._replace(model=known)
        s = self._polish(memory, None).start(x)
        least = descent.ROWS_FOR_CURVATURE * len(x) // max(past.rows_per_step, 1) + 256
        part = jnp.maximum(past.steps // -(-max(len(x), 4 * _LANES) // _LANES), least)
        return s._replace(part=jnp.minimum(part, past.steps).astype(jnp.int32))

    def advance(self, state: descent.Search, target: Scalar | None) -> descent.Search:
        polish = self._polish(Memory.blank(state.here.x), target)
        return polish.run(state._replace(misses=0 * state.misses))

    def polish(self, state: descent.Search) -> descent.Search:
        """Descends until what is left is nothing beside the samples' noise."""
        polish = _Polish(self.objective, Memory.blank(state.here.x), True, True, 0.0, share=1e-8)
        return polish.run(state._replace(part=0 * state.part + self.objective.past.steps))

    def read(self, state: descent.Search) -> Reading:
        passes = (state.spent / self.objective.past.steps).astype(jnp.float32)
        steep = self._polish(Memory.blank(state.here.x), None).steep(state)
        near = ~steep & (state.misses < 4) & (state.stretch == 1)
        found = state.first, state.here, state.fallen, state.plan.bound
        return Reading(*found, passes, near, state.runaway)

    def lengths(self, state: descent.Search) -> jax.Array:
        return state.model.axes.stiffness**-2

    def energy(self, state: descent.Search, move: jax.Array) -> jax.Array:
        return state.model.axes.energy(move)

    def regret(self, state: descent.Search, error: jax.Array) -> jax.Array:
        (_, region, set_state, unflatten), here = self.objective, state.here
        axes, x = state.model.axes, unflatten(here.x)
        u, gain, _ = subproblem.solve(axes, here.gradient + error, x, region, set_state)
        # The gain that the true gradient gives u is what the false one does, less the error's part.
        lost = state.plan.gain - gain - jnp.sum(error * (u - here.x))
        return jnp.maximum(lost, axes.energy(u - state.plan.target) / 2)
