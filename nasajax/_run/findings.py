"""What a run has found, in the form in which it is judged."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify.subject import Subject
from nasajax._curvature.descent import Memory
from nasajax._curvature.model import Model
from nasajax._jax.trees import Tree
from nasajax._run.loop import Loop, Run
from nasajax._run.reviews import Reviewed, unreviewed


class Findings(NamedTuple):
    x: Tree
    drawn: jax.Array
    model: Model | None
    model_state: Tree

    def subject(self, loop: Loop, key: jax.Array) -> Subject:
        # Joined outside any compiled part, from which the levels' tables would come back as copies.
        levels, region = loop.iteration.levels, loop.iteration.region
        bound = tuple(level.replace(model_state=self.model_state) for level in levels)
        return Subject(levels.replace(levels=bound), region, key, self.x, self.drawn, self.model)


@jax.jit
def findings(loop: Loop, run: Run, reviewed: Reviewed | None) -> Findings:
    iteration, iterate = loop.iteration, run.state.iterate
    answer, _, memories, *_ = reviewed or unreviewed(loop, run)
    draws = iteration.estimator.draws * max(level.batch for level in iteration.levels)
    drawn = draws * jnp.maximum(iterate.iteration, 1).astype(jnp.float32)
    models = (kept.model for kept in memories.values() if isinstance(kept, Memory))
    return Findings(answer.params, drawn, next(models, None), iterate.model_state)
