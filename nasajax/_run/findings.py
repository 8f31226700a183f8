"""What a run has found, in the form in which it is judged."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify.subject import Subject
from nasajax._curvature.descent import Memory
from nasajax._curvature.model import Model
from nasajax._jax.trees import Tree
from nasajax._levels import nesting
from nasajax._levels.composition import Composition
from nasajax._run.loop import Loop, Run
from nasajax._run.reviews import Reviewed, unreviewed


class Findings(NamedTuple):
    x: Tree
    drawn: jax.Array
    model: Model | None
    model_state: Tree
    doublings: dict[int, jax.Array]  # For each nest of the run, by its number in the user's list.

    def subject(self, loop: Loop, key: jax.Array, levels: Composition | None = None) -> Subject:
        """Of the loop's levels, or of others like them."""
        # Joined outside any compiled part, from which the levels' tables would come back as copies.
        own, region = loop.iteration.levels, loop.iteration.region
        levels = own if levels is None else levels
        bound = tuple(level.replace(model_state=self.model_state) for level in levels)
        levels = nesting.nested(levels.replace(levels=bound))
        nests = nesting.nests(levels).items()
        known = {i: self.doublings[one.number] for i, one in nests if one.number in self.doublings}
        # Where the run took one draw a step, it is held to a fit to as many draws.
        fewer = max((one.fn.calls[-1] for i, one in nests if i not in known), default=1)
        drawn = self.drawn if fewer == 1 else jnp.maximum(self.drawn / fewer, 1)
        return Subject(nesting.allotted(levels, known), region, key, self.x, drawn, self.model)


@jax.jit
def findings(loop: Loop, run: Run, reviewed: Reviewed | None) -> Findings:
    iteration, iterate = loop.iteration, run.state.iterate
    answer, _, memories, *_ = reviewed or unreviewed(loop, run)
    draws = iteration.estimator.draws * max(level.batch for level in iteration.levels)
    drawn = draws * jnp.maximum(iterate.iteration, 1).astype(jnp.float32)
    models = (kept.model for kept in memories.values() if isinstance(kept, Memory))
    # A bias that the run could not afford to remove must show in its excess.
    doublings = {
        iteration.levels[i].number: one.doublings + 2 * one.short
        for i, one in iterate.allocations.items()
    }
    return Findings(answer.params, drawn, next(models, None), iterate.model_state, doublings)
