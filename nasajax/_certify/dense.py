"""Newton's method, taken as far as a certificate needs."""

import dataclasses

import jax
import jax.numpy as jnp

from nasajax._certify.search import Reading, Search
from nasajax._curvature import descent, subproblem
from nasajax._curvature.descent import Descent, Memory
from nasajax._curvature.model import Model
from nasajax._jax.trees import Scalar

_LANES = 8  # A measurement of the curvature may cost as much as this many gradients.


@dataclasses.dataclass
class _Polish(Descent):
    target: Scalar | None
    share: float = 0.0  # Of the samples' noise, which is added to the target.

    def worthwhile(self, s: descent.Search) -> jax.Array:
        blur = jnp.sum((jnp.finfo(s.here.x.dtype).eps * s.model.axes.stiffness * s.here.x) ** 2)
        if self.target is not None:
            return s.plan.gain > jnp.maximum(self.target + self.share * s.plan.noise, blur / 10)
        unsure = (s.plan.gain > jnp.minimum(s.fallen / 5, s.plan.noise)) | self.steep(s)
        # A failed step near the end says no more than that the gain is small.
        unsure &= (s.since < 2) | (s.plan.gain > s.plan.noise / 10)
        # Heights on samples that change with x cannot be compared.
        return unsure & (s.plan.gain > blur) & getattr(self.objective.past, "fixed", True)

    def stepped(self, s: descent.Search, *rest: jax.Array) -> descent.Search:
        """Where steps gain slowly, it measures the curvature again, on more samples."""
        s = super().stepped(s, *rest)
        slow = (s.since >= 4) & (s.probes == 0)
        part = jnp.where(slow, jnp.minimum(4 * s.part, self.objective.past.steps), s.part)
        return s._replace(probes=s.probes + slow, part=part)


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
        return self._polish(Memory.blank(state.here.x), target).run(state)

    def polish(self, state: descent.Search) -> descent.Search:
        """Descends until what is left is nothing beside the samples' noise."""
        memory = Memory.blank(state.here.x)
        return _Polish(self.objective, memory, True, True, 0.0, share=1e-8).run(state)

    def read(self, state: descent.Search) -> Reading:
        passes = (state.spent / self.objective.past.steps).astype(jnp.float32)
        return Reading(
            state.first, state.here, state.fallen, state.plan.bound, passes, state.runaway
        )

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
