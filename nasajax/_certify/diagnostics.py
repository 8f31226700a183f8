"""The true objective and gradient at a point, and how far the point is from stationary."""

import functools
from typing import NamedTuple

import jax

from nasajax._certify.stationarity import descent, gap, lyapunov
from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels import expectation, nesting
from nasajax._levels.binding import bind
from nasajax._levels.composition import BoundLevel, Composition, chain_rule
from nasajax._levels.level import Levels
from nasajax._levels.survey import Survey, finite
from nasajax._support import checks
from nasajax.sets._base import Set
from nasajax.sets._icg import bind_constraint
from nasajax.sets._product import Constraint


class Diagnostics(NamedTuple):
    """What `diagnose` returns."""

    objective: jax.Array  # F(x).
    gradient: Tree  # ∇F(x).
    lyapunov: jax.Array  # V = |project(x - z) - x|² + |z - ∇F(x)|².
    gradient_mapping: Tree  # beta (x - project(x - ∇F(x) / beta)).
    gap: jax.Array  # The Frank-Wolfe gap, max of <∇F(x), x - y> over the set; inf if unbounded.
    exact: jax.Array  # False if a level was sampled, or if a `domain` changed its input.


def diagnose(
    levels: Levels,
    params: Tree,
    key: jax.Array | None = None,
    *,
    constraint: Constraint = None,
    z: Tree = None,
    beta: Scalar = 1.0,
    draws: int = 65_536,
    model_state: Tree = None,
) -> Diagnostics:
    """Evaluates the nested objective at `params`. It works under `jit`, `vmap` and `sweep`.

    A level that is deterministic, or that sums or averages over the rows of a `minibatch`, is
    evaluated exactly, a chunk of rows at a time. Any other is averaged over `draws` samples.

    Args:
      levels, params, constraint, model_state: as for `solve`.
      key: for the levels that are sampled. With none, it is `jax.random.key(0)`.
      z: a run's estimate of the gradient, `solution.gradient`, for V. By default ∇F(x).
      beta: for the gradient mapping.
      draws: the samples of each level that is not exact.
    """
    params = checks.parameters(params)
    key = jax.random.key(0) if key is None else checks.random_key(key)
    if z is not None:
        z = checks.arrays(z, "z", floating=True)
        if trees.describe(z) != trees.describe(params):
            raise ValueError(f"z is {trees.describe(z)}, and must be shaped like params.")
    beta, draws = checks.positive(beta, "beta"), checks.count(draws, "draws")
    composition = bind(levels, params, state=model_state, precise=True)
    composition = nesting.nested(composition)
    if composition.itemised:
        raise ValueError(f"diagnose cannot evaluate these levels: {nesting.UNREPEATABLE}.")
    region = bind_constraint(constraint, params)
    return _diagnose(composition, region, params, key, z, beta, draws)


@functools.partial(jax.jit, static_argnums=6)
def _diagnose(
    composition: Composition,
    region: Set,
    params: Tree,
    key: jax.Array,
    z: Tree,
    beta: Scalar,
    draws: int,
) -> Diagnostics:
    x = trees.widen(params)
    # Items that read each other are drawn one at a time, and each counts as a draw.
    each = {i: -(-draws // one.fn.companions) for i, one in nesting.nests(composition).items()}
    composition = nesting.piloted(composition, x, key, min(each.values(), default=draws))
    survey = Survey(composition.replace(shared=()), key, draws)

    def choose(i: int, _: BoundLevel) -> expectation.Expect:
        steps = survey.lengths[i] or each.get(i, draws)
        return survey.replace(steps=steps).expect(i, x, steps)

    linears = expectation.compose(survey.levels, x, choose)
    objective, gradient = linears[-1].value, chain_rule(linears)
    clamped = composition.clamped([linear.value for linear in linears])
    exact = finite(composition) & (clamped == 0)
    v = lyapunov(region, x, gradient if z is None else trees.cast(z, x), gradient)
    mapping, objective = descent(region, x, gradient, 1 / beta), objective + region.penalty(x)
    return Diagnostics(objective, gradient, v, mapping, gap(region, x, gradient), exact)
