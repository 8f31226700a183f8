"""How far an answer is above the nearest minimum, and whether more steps would mend that.

A search goes downhill from the answer, on samples that the run has not seen, or on whole tables.
The excess is how far F falls, less the part of that fall which only fits those samples' noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify import noise
from nasajax._certify.search import Reading, Search, rounding
from nasajax._certify.subject import Subject
from nasajax._curvature.model import Point
from nasajax._jax.loops import run_by_run
from nasajax._jax.trees import Tree
from nasajax._levels.survey import Survey

_SETTLED = 10  # Times an exact fit's mean excess. In one dimension, one fit in 600 is worse.
_SHORT_RUN = 4096  # A shorter run is judged on more samples than it drew.
_MOST_CHEAP_PASSES = 128


class Quality(NamedTuple):
    excess: jax.Array
    settled: jax.Array


class Appraisal(NamedTuple):
    search: Search
    state: Tree
    reading: Reading
    excess: jax.Array
    bound: jax.Array  # An upper bound on the excess, which seldom fails.
    floor: jax.Array  # The mean excess of an exact fit to the run's samples.

    @property
    def settled(self) -> jax.Array:
        return is_settled(self.excess, self.floor, self.search, self.state, self.reading.first)


def is_settled(
    excess: jax.Array, floor: jax.Array, search: Search, state: Tree, at: Point
) -> jax.Array:
    unseen = jnp.finfo(excess.dtype).eps * jnp.abs(at.height) + rounding(search, state, at.x)
    return (excess <= _SETTLED * floor * search.read(state).near + unseen) & (excess < jnp.inf)


def appraise(subject: Subject, survey: Survey, steps: jax.Array) -> Appraisal:
    """On a survey that was asked for so many `steps`."""
    search = subject.search(survey)
    state = search.advance(subject.start(search), None)
    reading = search.read(state)
    floor = noise.floor(search, state, survey, steps.astype(jnp.int32), subject.drawn)
    # Far from the minimum F may be all but flat, and the curvature's promise empty.
    most = jnp.where(reading.near, jnp.inf, reading.fallen + jnp.abs(reading.first.height))
    seen = reading.fallen + jnp.minimum(reading.gain, most)
    own = jnp.where(survey.exact, 0, floor * subject.drawn / survey.steps).astype(seen.dtype)
    # The posterior mean, if the answer's error is like an exact fit's or as large as it looks.
    prior = jnp.maximum(floor, seen - own)
    trust = jnp.where(own > 0, prior / (prior + own), 1)
    excess, bound = trust * (trust * seen + own), (jnp.sqrt(seen) + 2 * jnp.sqrt(own)) ** 2
    unknown = jnp.where(reading.runaway, jnp.inf, jnp.where(reading.first.clamped > 0, jnp.nan, 0))
    return Appraisal(search, state, reading, excess + unknown, bound + unknown, floor)


def _steps(subject: Subject) -> jax.Array:
    more = jnp.minimum(16 * subject.drawn, subject.affordable(_SHORT_RUN))
    return jnp.clip(subject.drawn, more, min(_MOST_CHEAP_PASSES * subject.cheap, 2**28))


@jax.jit
@run_by_run
def quality(subject: Subject) -> Quality:
    steps = _steps(subject)
    found = appraise(subject, subject.survey(steps), steps)
    return Quality(found.excess, found.settled)


@jax.jit
def objective(subject: Subject) -> tuple[jax.Array, jax.Array]:
    """F at the answer, and the index of a level whose `domain` changes its input there, or 0."""
    w = subject.survey(_steps(subject)).values(subject.x)
    return w[-1] + subject.region.penalty(subject.x), subject.levels.clamped(w)
