"""Takes a good step and drops a bad one, so that one NaN sample poisons nothing."""

import jax
import jax.numpy as jnp

from nasajax._core.iteration import Iterate, Iteration
from nasajax._jax import trees
from nasajax._jax.trees import Flag, Tree, materialise
from nasajax._levels import items
from nasajax._support import checks

PATIENCE = 10  # Non-finite steps in a row that mean a broken run rather than a bad sample.


def finite(iteration: Iteration, state: Iterate) -> jax.Array:
    # One sum checks many arrays. 0 * v is NaN exactly when v is not finite.
    both = jax.tree.map(lambda x, z: x + 0 * z, state.params, state.estimate.gradient)
    states = [one.guarded(state.refinements.get(one.name)) for one in iteration.refinements]
    rest = jax.tree.leaves((state.estimate.w, states, state.model_state))
    rest = [0 * leaf for leaf in rest if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.isfinite(materialise(trees.total((both, rest))))


def commit(old: Iterate, new: Iterate, good: jax.Array, counted: Flag = True) -> Iterate:
    if old.strayed is not None:
        visits = {i: new.estimate.values[i] for i in tables(old)}
        met = jnp.array([new.strayed, *(v.strayed for v in visits.values())]).any()
        strayed = jnp.asarray(old.strayed) | counted & met
        good &= ~strayed
        written = {i: items.write(t, visits[i], counted & good) for i, t in tables(old).items()}
        old, new = (with_values(state, written)._replace(strayed=strayed) for state in (old, new))
    new = Iterate(*map(checks.carried, new, old, old._fields, strict=True))
    dropped = counted & ~good
    return trees.select(counted & good, new, old)._replace(
        iteration=old.iteration + counted,
        skipped=old.skipped + dropped,
        streak=jnp.where(counted & good, 0, old.streak + dropped),
        allocations=trees.select(counted, new.allocations, old.allocations),  # More may mend it.
    )


def tables(state: Iterate) -> dict[int, items.Table]:
    return {i: w for i, w in enumerate(state.estimate.values) if isinstance(w, items.Table)}


def with_values(state: Iterate, changed: dict[int, Tree]) -> Iterate:
    values = tuple(changed.get(i, w) for i, w in enumerate(state.estimate.values))
    return state._replace(estimate=state.estimate._replace(values=values))
