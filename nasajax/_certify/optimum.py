"""The minimum nearest to an answer, on whole tables or a large sample, and how it can move."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nasajax._certify.dense import Dense
from nasajax._certify.expansion import Expansion, blank_expansion, refine
from nasajax._certify.response import Response, respond, step_lengths
from nasajax._certify.subject import Subject
from nasajax._curvature.axes import matmul
from nasajax._curvature.descent import Search
from nasajax._curvature.model import Objective
from nasajax._jax import trees
from nasajax._jax.loops import choose
from nasajax._jax.staging import calls_out
from nasajax._jax.trees import Count, Flag, Tree
from nasajax.sets._base import Set

_MOST_PARAMETERS = 1024
_MOST_ATTEMPTS = 3
_FAR = 100
_FLAT = 0.19  # A curvature under this, along an axis that was measured to have 1, is none.


class _Attempt(NamedTuple):
    search: Search
    expansion: Expansion
    endless: jax.Array  # The entries that are known to run off.
    made: Count
    again: Flag


class Optimum(NamedTuple):
    expansion: Expansion
    response: Response
    target: jax.Array  # x - L g.
    search: Search


def obstacle(x: Tree, region: Set) -> str | None:
    """What keeps this problem's minimum from being linearised, if anything."""
    if trees.size(x) > _MOST_PARAMETERS:
        return (
            f"it needs the dense curvature, whose limit is {_MOST_PARAMETERS:,} parameters, and "
            f"there are {trees.size(x):,}"
        )
    if not region.projects:
        return "the constraint has only an oracle, which does not say how its boundary lies"
    if calls_out(region):
        return "the constraint's projection calls out of JAX, and so cannot be differentiated"
    return None


def optimum(subject: Subject, objective: Objective) -> Optimum:
    """Where F falls for ever along a ray, as between separated classes, it goes far out on the ray.

    Nearer in, the wall behind it would bend the curvature along every axis that meets the wall.
    """
    search = Dense(objective)

    def attempt(a: _Attempt) -> _Attempt:
        found = search.polish(a.search)
        (x, *_), (axes, _, radius, *_) = found.here, found.model
        expansion = refine(objective, x, axes, radius)
        endless, all_endless = _rays(objective, found)
        new = endless & ~a.endless
        away = jnp.where(new, _FAR * x, x + 4 * radius * matmul(expansion.open, axes.rows))
        again = (
            (new.any() | jnp.any(expansion.open != 0)) & ~all_endless & (a.made < _MOST_ATTEMPTS)
        )
        found = choose(again, search.start(_inside(objective, away, x), None), found)
        return _Attempt(found, expansion, a.endless | endless | all_endless, a.made + 1, again)

    first = search.start(x := subject.flat, subject.model)
    blank = _Attempt(first, blank_expansion(objective, x, first.model.axes), x != x, 1, True)
    found, expansion, endless, *_ = jax.lax.while_loop(lambda a: a.again, attempt, blank)
    target = found.here.x - step_lengths(objective, expansion) * found.here.gradient
    response = respond(objective, expansion, target, _FLAT)
    loose = response.loose | (endless & response.moving)
    return Optimum(expansion, response._replace(loose=loose), target, found)


def _inside(objective: Objective, target: jax.Array, x: jax.Array) -> jax.Array:
    _, region, _, unflatten = objective
    return ravel_pytree(region.project_fully(unflatten(target), unflatten(x))[0])[0]


def _rays(objective: Objective, found: Search) -> tuple[jax.Array, jax.Array]:
    """Whether F is no higher far out along each entry's own direction, and along x's."""
    (x, _, _, height, _), (axes, _, radius, *_) = found.here, found.model
    moves = _FAR * jnp.concatenate([jnp.diag(x), x[None]])
    past = objective.past.replace(points=len(moves))
    heights = jax.vmap(lambda move: objective._replace(past=past).height(x + move))(moves)
    inside = jax.lax.map(lambda move: jnp.all(_inside(objective, x + move, x) == x + move), moves)
    # A ray says nothing if it is too short to leave the noise, as from a minimum at zero.
    long = jnp.any(jnp.abs(moves) * axes.stiffness > 10 * radius, 1)
    endless = (
        inside & long & (heights <= height + radius**2 + 8 * jnp.finfo(x.dtype).eps * abs(height))
    )
    return endless[:-1], endless[-1]


def named(chosen: Tree) -> str:
    """Lists the entries of `params` at which this pytree is true."""
    names = [
        f"params{jax.tree_util.keystr(path)}{place.tolist() or ''}"
        for path, leaf in jax.tree.leaves_with_path(chosen)
        for place in np.argwhere(np.asarray(leaf))
    ]
    return ", ".join(names[:30]) + f" and {len(names) - 30} more" * (len(names) > 30)
