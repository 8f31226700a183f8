"""How far sampling misleads, as the excess that it would leave."""

import jax
import jax.numpy as jnp

from nasajax._certify.search import Search, admitted, proximal
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.survey import Survey

_SINGLES = 32
SECTIONS = 16


def _error(search: Search, state: Tree, sample: Survey) -> jax.Array:
    here = search.read(state).here
    return search.objective._replace(past=sample).at(here.x).gradient - here.gradient


def of_sums(search: Search, state: Tree, survey: Survey) -> jax.Array:
    """That of rounding in the sums over the rows, which can hide a gradient in raw units."""
    return search.regret(state, _error(search, state, survey.replace(regrouped=True))) / 2


def typical(search: Search, state: Tree, survey: Survey) -> jax.Array:
    """That of one step's samples, with each parameter taken by itself.

    It is a trimmed mean of distances, so rare events and the one row that outweighs all others far
    up an exponential do not inflate it.
    """
    objective, here = search.objective, search.read(state).here
    lengths = admitted(objective, search.lengths(state))
    if not survey.rows_per_step:
        return jnp.zeros_like(here.height)

    def step(error: Scalar) -> jax.Array:
        return proximal(objective, here.x - lengths * (here.gradient + error), lengths, here.x)

    def distance(number: jax.Array) -> jax.Array:
        error = _error(search, state, survey.another(number, 1).replace(points=2))
        return jnp.sqrt(jnp.sum((step(error) - centre) ** 2 / lengths) / 2)

    centre = step(0)
    distances = jnp.nan_to_num(jax.lax.map(distance, jnp.arange(_SINGLES)), posinf=0)
    return jnp.mean(jnp.where(distances < distances.max(), distances, 0)) ** 2


def floor(
    search: Search, state: Tree, survey: Survey, steps: jax.Array, drawn: Scalar
) -> jax.Array:
    """That of an exact fit to `drawn` draws, from independent sections of `steps` in all."""
    height = search.read(state).here.height
    if not survey.rows_per_step:
        return jnp.zeros_like(height)
    sections = SECTIONS if search.objective.free else SECTIONS // 2
    each = -(-steps // sections)

    def regret(number: jax.Array) -> jax.Array:
        error = _error(search, state, survey.another(_SINGLES + number, each))
        return search.regret(state, error * jnp.sqrt(each / drawn).astype(error.dtype))

    regrets = jax.lax.map(regret, jnp.arange(sections))
    return jnp.nan_to_num(jnp.nanmean(jnp.where(jnp.isfinite(regrets), regrets, jnp.nan)))
