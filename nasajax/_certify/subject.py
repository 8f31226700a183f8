"""An answer, with all that is needed to judge it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._certify.dense import Dense
from nasajax._certify.search import Search
from nasajax._certify.spectral import Spectral
from nasajax._curvature.descent import DENSE
from nasajax._curvature.model import Model, Objective
from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.staging import is_staged
from nasajax._jax.trees import Count, Tree
from nasajax._levels import nesting
from nasajax._levels.composition import Composition
from nasajax._levels.replay import Replay
from nasajax._levels.survey import Survey
from nasajax.sets._base import Set
from nasajax.sets._icg import projecting

_CHEAP = 2**27  # Operations that take some hundredths of a second.
_STREAM = 0x5EED  # Sets the survey's key apart from the run's.


@dataclasses.dataclass(eq=False, repr=False)
class Subject(Node):
    levels: Composition
    region: Set
    key: jax.Array
    x: Tree
    drawn: jax.Array  # The draws of each level that gave x, as a float.
    model: Model | None = None  # What the run has learned of the curvature.

    @property
    def cheap(self) -> int:
        """The draws of each level that cost next to nothing."""
        parts = jax.tree.leaves([one.sampler for one in self.levels], is_staged)
        work = self.levels.unbatched().work + sum(p.work for p in parts if is_staged(p))
        return max(_CHEAP // (work + 1), 16)

    def affordable(self, steps: int) -> jax.Array:
        """So many draws of each level, or fewer if they are not cheap."""
        return min(steps, self.cheap) // nesting.repeats(self.levels)

    def survey(self, steps: Count) -> Survey:
        """So many fresh draws, or whole tables where those take a few times as long at most."""
        key = jax.random.fold_in(self.key, _STREAM)
        if not isinstance(steps, int):
            steps = jnp.minimum(steps, 2**28).astype(jnp.int32)
        levels = nesting.piloted(self.levels, self.x, key, steps)
        return Survey(levels, key, steps).covering(4 * steps + self.cheap)

    @property
    def whole(self) -> Survey:
        """Every table, where the levels have nothing else to draw from."""
        return self.survey(2**31 - 1)

    def objective(self, past: Replay) -> Objective:
        region = projecting(self.region)
        hint = region.nearest_hint(self.x) if region.projects else None
        return Objective(past, region, hint, ravel_pytree(self.x)[1])

    @property
    def flat(self) -> jax.Array:
        return ravel_pytree(self.x)[0]

    @property
    def dense(self) -> bool:
        return trees.size(self.x) <= DENSE and self.region.projects

    def search(self, past: Replay) -> Search:
        return (Dense if self.dense else Spectral)(self.objective(past))

    def start(self, search: Search) -> Tree:
        return search.start(self.flat, self.model if self.dense else None)
