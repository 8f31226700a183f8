"""Finishes a run on finite tables, by passes over them that also certify where it ends.

Newton's method does it where it can. Where that stalls, as among rounded kinks, spectral steps
take over, and Newton's method then judges their result.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._certify import noise
from nasajax._certify.dense import Dense
from nasajax._certify.quality import is_settled
from nasajax._certify.search import Search
from nasajax._certify.spectral import Spectral
from nasajax._certify.subject import Subject
from nasajax._certify.tolerance import Certificate, Tolerance
from nasajax._jax import trees
from nasajax._jax.loops import repeat, run_by_run, when
from nasajax._jax.trees import Count, Flag, Tree
from nasajax.sets._base import Everything

_MARGIN = 4  # The target moves a little with x, so a search aims this far under it.
_NARROW = 32


class _Progress(NamedTuple):
    state: Tree  # The search's.
    found: Certificate
    target: jax.Array
    lengths: jax.Array
    going: Flag


def finish(subject: Subject, goal: Tolerance, wanted: Flag, passes: Count) -> Certificate:
    """If it is `wanted`, each search takes up to about so many `passes`."""

    def search(kind: type[Search], found: Certificate, known: Tree, *aim: Tree) -> _Progress:
        def one(progress: _Progress) -> _Progress:
            return _round(kind, subject, goal, found.passes, passes, progress, *aim)

        first = _begin(kind, subject, found, known)
        return repeat(lambda progress: wanted & progress.going, one, first)

    def attempt(carry: tuple[Certificate, int, Flag]) -> tuple[Certificate, int, Flag]:
        _, found, target, lengths, _ = search(Dense, carry[0], subject.model)
        stalled = (carry[1] == 0) & short(found)
        found = when(stalled, lambda f: search(Spectral, f, lengths, target / 100).found, found)
        return found, carry[1] + 1, stalled

    def short(found: Certificate) -> Flag:
        return wanted & ~found.met & ~found.runaway & (found.clamped == 0)

    first: tuple[Certificate, int, Flag] = _blank(subject.x), 0, True
    if not subject.dense or _wide(subject):
        found = search(Spectral, first[0], None).found
        first = found, 0, short(found)
        if not subject.dense:
            return found
    return repeat(lambda carry: carry[2], attempt, first)[0]


def _wide(subject: Subject) -> bool:
    """Whether the rows are so few that a dense step within the set costs thousands of passes."""
    size, rows = trees.size(subject.x), sum(subject.levels.rows)
    return type(subject.region) is not Everything and size > _NARROW and 0 < rows < size**2 / 16


_blank = jax.jit(Certificate.blank)


@functools.partial(jax.jit, static_argnums=0)
def _begin(kind: type[Search], subject: Subject, found: Certificate, known: Tree) -> _Progress:
    x = subject.replace(x=found.params).flat
    state = kind(subject.objective(subject.whole)).start(x, known)
    # The first round only measures, as the target depends on what it finds.
    return _Progress(state, found, jnp.full((), jnp.inf, x.dtype), x, jnp.array(True))


@functools.partial(jax.jit, static_argnums=0)
def _round(kind: type[Search], *args: Tree) -> _Progress:
    return run_by_run(functools.partial(_advance, kind))(*args)


def _advance(
    kind: type[Search],
    subject: Subject,
    goal: Tolerance,
    before: jax.Array,
    most: Count,
    old: _Progress,
    aim: jax.Array | None = None,
) -> _Progress:
    """With an `aim`, that is the target, and the certificate is left for another search to make."""
    search = kind(subject.objective(survey := subject.whole))
    state = search.advance(old.state, old.target / _MARGIN if aim is None else aim)
    _, here, fallen, gain, passes, _, runaway = search.read(state)
    last = search.read(old.state)
    gaining = (last.passes == 0) | (gain < last.gain / 2) | (fallen - last.fallen > gain / 10)
    going = gaining & (passes < most) & ~runaway & jnp.isfinite(here.height)
    found = old.found._replace(passes=before + passes, runaway=runaway)
    if aim is not None:
        found = found._replace(params=search.objective.unflatten(here.x))
        return old._replace(state=state, found=found, going=going & (gain > aim))

    unit = goal.unit(search, state, survey)
    ending = (gain <= goal.target(unit)) | ~going
    gain += jax.lax.cond(ending, lambda: noise.of_sums(search, state, survey), lambda: 0 * gain)
    bound = search.bound(state, gain, unit)
    found = found.of(search, here, bound, unit, goal)
    settled = found.met | is_settled(bound, unit / subject.drawn, search, state, here)
    found = found._replace(excess=jnp.fmin(bound, found.gap), settled=settled)
    target = goal.target(unit) * jnp.fmin(gain / bound, 1)
    going = (going | ((target < old.target / 2) & (passes < most))) & ~found.met
    return _Progress(state, found, target, search.lengths(state), going)
