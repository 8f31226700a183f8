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
from nasajax._jax.trees import Tree
from nasajax.sets._base import Set

_MOST_PARAMETERS = 1024
_MOST_ATTEMPTS = 4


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
    return None


def optimum(subject: Subject, objective: Objective) -> Optimum:
    search = Dense(objective)

    def further(carry: tuple[Search, Expansion, int]) -> tuple[Search, Expansion, int]:
        """Leaves a wall behind, or it would bend the curvature along every axis that meets it."""
        found, (x, axes, radius, *_, open_), made = carry
        away = objective.unflatten(x + 4 * radius * matmul(open_, axes.rows))
        inside = ravel_pytree(objective.region.project_fully(away, objective.unflatten(x))[0])[0]
        found = search.polish(search.start(inside, found.model))
        model = found.model
        return found, refine(objective, found.here.x, model.axes, model.radius), made + 1

    first = search.start(subject.flat, subject.model)
    blank = blank_expansion(objective, subject.flat, first.model.axes)
    found, expansion, _ = jax.lax.while_loop(
        lambda c: (c[2] == 0) | ((c[2] < _MOST_ATTEMPTS) & jnp.any(c[1].open != 0)),
        further,
        (first, blank, 0),
    )
    target = found.here.x - step_lengths(objective, expansion) * found.here.gradient
    return Optimum(expansion, respond(objective, expansion, target), target, found)


def named(chosen: Tree) -> str:
    """Lists the entries of `params` at which this pytree is true."""
    names = [
        f"params{jax.tree_util.keystr(path)}{place.tolist() or ''}"
        for path, leaf in jax.tree.leaves_with_path(chosen)
        for place in np.argwhere(np.asarray(leaf))
    ]
    return ", ".join(names[:30]) + f" and {len(names) - 30} more" * (len(names) > 30)
