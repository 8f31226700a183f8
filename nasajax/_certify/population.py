"""Standard errors of the optimum, where each table is a sample from a population."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from nasajax._certify import influence
from nasajax._certify.expansion import Expansion
from nasajax._certify.optimum import named, obstacle, optimum
from nasajax._certify.response import newton_step
from nasajax._certify.subject import Subject
from nasajax._curvature.axes import matmul
from nasajax._curvature.model import Objective
from nasajax._jax import sharding, trees
from nasajax._jax.loops import run_by_run
from nasajax._jax.trees import Tree
from nasajax._levels.binding import bind
from nasajax._levels.composition import BoundLevel, clamping
from nasajax._levels.level import Levels
from nasajax._levels.survey import tabled
from nasajax._support import checks
from nasajax.sets._icg import bind_constraint
from nasajax.sets._product import Constraint

_CHUNK_WORK, _CHUNK_ROWS = 2**20, 512


def standard_errors(levels: Levels, params: Tree, constraint: Constraint = None) -> Tree:
    """The standard errors of the optimum, when each table is a sample from a population.

    They are the sandwich's, through every level, with no small-sample factor: HC0 for a
    regression. Levels that share a table share its rows. A parameter that a constraint holds has
    an error of 0. One that the data do not identify has an infinite error, and a warning names it.

    Args:
      levels, constraint: as for `solve`. Each level must be deterministic, or sum or average the
        rows of a `minibatch`.
      params: an answer. The errors are those of the minimum nearest to it, which is found first.

    Returns:
      A pytree like `params`.
    """
    x, (errors, _) = _checked(levels, params, constraint)
    return ravel_pytree(x)[1](errors)


def covariance(levels: Levels, params: Tree, constraint: Constraint = None) -> jax.Array:
    """The matrix whose diagonal is the squares of the `standard_errors`.

    Its rows are in the order of `ravel_pytree(params)`. A parameter that is not identified has an
    infinite variance, and NaN for its covariances.
    """
    return _checked(levels, params, constraint)[1][1]


@sharding.automatically
def _checked(levels: Levels, params: Tree, constraint: Constraint) -> tuple[Tree, Tree]:
    params = checks.parameters(params)
    bound, region = bind(levels, params, precise=True), bind_constraint(constraint, params)
    if reason := obstacle(params, region):
        raise ValueError(f"There are no standard errors here: {reason}.")
    for i, level in enumerate(bound):
        if level.dependent or (level.sampler.size and not tabled(level)):
            raise ValueError(
                f"Standard errors are for levels that sum or average the rows of a minibatch in "
                f"memory, and levels[{i}] is not shown to. For the error that sampling leaves in "
                "an answer, pass confidence= to solve."
            )
    if not bound.rows:
        raise ValueError("No level draws from a table, so there is no population to describe.")
    x = trees.widen(params)
    subject = Subject(bound, region, jax.random.key(0), x, jnp.float32(1))
    errors, matrix, clamped = _sandwich(subject)
    if not trees.traced(errors):
        if clamped:
            raise ValueError(clamping(int(clamped)))
        if jnp.isnan(errors).any():
            raise ValueError(
                "F or its gradient is not finite at params, or at the minimum near it."
            )
        if jnp.isinf(errors).any():
            loose = jax.tree.map(jnp.isinf, ravel_pytree(x)[1](errors))
            warnings.warn(
                f"The data do not identify {named(loose)}. "
                "Columns may be collinear, or classes separated.",
                RuntimeWarning,
                stacklevel=4,
            )
    return x, (errors, matrix)


@jax.jit
@run_by_run
def _sandwich(subject: Subject) -> tuple[jax.Array, ...]:
    subject = subject.replace(x=subject.region.start(subject.x)[0])
    objective = subject.objective(subject.whole)
    expansion, response, _, found = optimum(subject, objective)
    parts = (_of_tables(objective, expansion, rows) for rows in set(subject.levels.rows))
    slopes = functools.reduce(jnp.add, parts)[:-1, :-1]
    effect = expansion.radius * response.move(response.to_slopes)
    errors, matrix = influence.deviations(effect, slopes), matmul(matmul(effect, slopes), effect.T)

    # Between separated classes Newton's method never ends: each step is as long as the last.
    step = newton_step(objective, expansion, response, found.here)
    step = jnp.abs(step) - 1e3 * jnp.finfo(errors.dtype).eps * jnp.abs(expansion.x)
    loose = response.loose | ((step > 0.3 * errors) & (errors > 0))

    matrix = jnp.where(loose | loose[:, None], jnp.nan, matrix)
    matrix = jnp.where(jnp.diag(loose), jnp.inf, matrix)
    void = jnp.where(jnp.isfinite(found.here.height) & (found.here.clamped == 0), 0, jnp.nan)
    return jnp.where(loose, jnp.inf, errors) + void, matrix + void, found.here.clamped


def _same_table(a: BoundLevel, b: BoundLevel) -> jax.Array:
    """Whether they have a column in common, other than a constant."""
    samplers: Any = a.sampler, b.sampler
    ours, theirs = (jax.tree.leaves(sampler.data) for sampler in samplers)
    pairs = [(p, q) for p in ours for q in theirs if p.size == q.size]
    same = [jnp.all(p.ravel() == q.ravel()) & jnp.any(p != p[0]) for p, q in pairs]
    return jnp.any(jnp.array([False, *same]))


def _of_tables(objective: Objective, expansion: Expansion, rows: int) -> jax.Array:
    """The covariance that comes from the tables with so many rows."""
    levels = objective.past.levels
    members = [i for i, one in enumerate(levels) if getattr(one.sampler, "rows", 0) == rows]
    same = jnp.array(
        [[i == j or _same_table(levels[i], levels[j]) for j in members] for i in members]
    )
    for _ in members:  # Tables that share with a third share with each other.
        same = jnp.any(same[:, :, None] & same, 1)
    width = max(1, min(rows, _CHUNK_ROWS, _CHUNK_WORK // max(levels[i].work for i in members)))

    def of_table(sharing: jax.Array) -> jax.Array:
        def chunk(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            numbers = index * width + jnp.arange(width)
            total = jnp.zeros((), expansion.x.dtype)
            for i, shares in zip(members, sharing, strict=True):
                # A batch that repeats one row is that row's sample of the level.
                places = jnp.minimum(numbers, rows - 1)[:, None].repeat(levels[i].sampler.size, 1)
                samples = levels[i].sampler.take(places, None, None)[1]
                total += shares * influence.pulls(objective, expansion, i, samples)
            return total, (numbers < rows) / rows

        return influence.spread(chunk, -(-rows // width), rows, rows).covariance

    def add(k: jax.Array, total: jax.Array) -> jax.Array:
        first = jnp.argmax(same[k]) == k
        return jax.lax.cond(first, lambda: total + of_table(same[k]), lambda: total)

    size = len(expansion.x) + 1
    return jax.lax.fori_loop(0, len(members), add, jnp.zeros((size, size), expansion.x.dtype))
