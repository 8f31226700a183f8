"""What `tol` and `atol` ask of an answer, and the test of them on fresh samples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify import noise
from nasajax._certify.quality import appraise
from nasajax._certify.search import Search, rounding
from nasajax._certify.stationarity import gap
from nasajax._certify.subject import Subject
from nasajax._curvature.model import Point
from nasajax._jax import trees
from nasajax._jax.loops import run_by_run
from nasajax._jax.node import Node
from nasajax._jax.trees import Count, Flag, Scalar, Tree
from nasajax._levels.survey import Survey

_LEAST_DRAWS = 2**16  # In a test, where they are cheap: fewer would miss rare events.


class Tolerance(Node):
    def __init__(self, tol: Scalar | None, atol: Scalar | None, early_finish: bool) -> None:
        """With `early_finish`, a run on tables goes to the finish after about half a pass."""
        self.tol, self.atol, self.early_finish = tol, atol, early_finish

    def unit(self, search: Search, state: Tree, survey: Survey) -> jax.Array:
        """The excess whose stationarity is 1: what one step's samples would leave.

        With no noise it is |F|. Neither need be smaller than rounding lets `tol` be met, as long
        as x is right to `tol` of its own size.
        """
        here, eps = search.read(state).here, jnp.finfo(search.read(state).here.x.dtype).eps
        size, tol = jnp.abs(here.height), 1.0 if self.tol is None else self.tol
        least = rounding(search, state, here.x) / tol / tol + (0 if survey.rows_per_step else size)
        most = search.energy(state, here.x) / 2 + eps * size
        return noise.typical(search, state, survey) + jnp.fmin(least, most).astype(size.dtype)

    def target(self, unit: jax.Array) -> jax.Array:
        """The excess that is good enough. Either tolerance will do."""
        relative = 0 * unit if self.tol is None else unit * self.tol * self.tol
        return jnp.maximum(relative, 0 if self.atol is None else self.atol).astype(unit.dtype)


class Certificate(NamedTuple):
    """What is known of a point."""

    params: Tree
    objective: jax.Array  # With any penalty.
    gradient: Tree
    excess: jax.Array
    shortfall: jax.Array  # A bound on the excess, over what is good enough.
    stationarity: jax.Array
    gap: jax.Array
    settled: Flag
    clamped: jax.Array
    runaway: Flag
    draws: Count  # Those that the checks took, of each level.
    passes: jax.Array

    @property
    def met(self) -> jax.Array:
        return self.shortfall <= 1

    @classmethod
    def blank(cls, x: Tree) -> Certificate:
        unknown, no, zero = jnp.inf + 0 * trees.square(x), jnp.array(False), jnp.int32(0)
        measures = unknown, unknown, unknown, unknown
        return cls(x, unknown, trees.zeros(x), *measures, no, zero, no, zero, jnp.float32(0))

    def of(
        self, search: Search, at: Point, bound: Scalar, unit: jax.Array, goal: Tolerance
    ) -> Certificate:
        """At this point, whose excess is at most `bound`."""
        x, gradient = map(search.objective.unflatten, (at.x, at.gradient))
        return self._replace(
            params=x,
            objective=at.height,
            gradient=gradient,
            shortfall=jnp.where(bound == 0, 0, bound / goal.target(unit)),
            stationarity=jnp.where(bound == 0, 0, jnp.sqrt(bound / unit)),
            gap=gap(search.objective.region, x, gradient).astype(unit.dtype),
            clamped=at.clamped,
        )


@jax.jit
@run_by_run
def sampled(subject: Subject, goal: Tolerance, before: Certificate) -> Certificate:
    """Tests the answer on as many fresh samples as the run has drawn, and never on few."""
    if subject.levels.consumed:  # Each of an iterator's batches is one that the run cannot have.
        steps = subject.drawn / 8 + 64
    else:
        steps = jnp.clip(subject.drawn, subject.affordable(_LEAST_DRAWS), 2**28)
    subject = subject.replace(key=jax.random.fold_in(subject.key, before.draws))
    found = appraise(subject, survey := subject.survey(steps), steps)
    search, (first, *_, runaway) = found.search, found.reading
    unit = goal.unit(search, found.state, survey)
    new = before.of(search, first, found.bound, unit, goal)
    return new._replace(
        excess=found.excess,
        gap=jnp.maximum(new.gap, found.bound),
        settled=found.settled | new.met,
        runaway=runaway,
        draws=before.draws + 2 * steps.astype(jnp.int32),
    )
