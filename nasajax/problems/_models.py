"""What the objectives for users' models share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.trees import Array, Tree
from nasajax._levels.level import Level, needs
from nasajax._sampling.tables import as_rows, own

Model = Callable[..., Tree]


def with_model(model: Model, name: str, one: Level, usual: int = 2) -> Level:
    """Has the level's function get `model`, ready to call, in place of the parameters.

    The level then needs the key and the state that the model does.
    """
    if not callable(model):
        raise TypeError(f"{name} must be a function of the parameters and data, not {model!r}.")

    def fn(params: Tree, *args: Tree, **extras: Tree) -> Tree:
        def apply(*data: Tree) -> Tree:
            result = model(params, *data, **extras)
            if "state" in extras:
                if not isinstance(result, tuple) or len(result) != 2:
                    raise ValueError(f"{name} takes a state, so it must return (result, state)")
                result, extras["state"] = result
            return result

        value = one.fn(apply, *args)
        return (value, extras["state"]) if "state" in extras else value

    return one.replace(fn=fn, needs=needs(model, usual))


def per_row(apply: Model, name: str, *data: Tree) -> jax.Array:
    """The model's one number for each row, in float32 or wider."""
    values, rows = apply(*data), length(data)
    if getattr(values, "shape", None) not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{name} must give one number for each of the {rows} rows, but gave "
            f"{trees.describe(values)}; do not average it"
        )
    return trees.widen(values.reshape(rows))


def length(data: Tree) -> int:
    return len(jax.tree.leaves(data)[0])


def table(data: Tree) -> Tree:
    """Checked rows, held by JAX."""
    return jax.tree.map(own, as_rows(data))


def take(data: Tree, index: Array | tuple[Array, ...]) -> Tree:
    return jax.tree.map(lambda column: column[index], data)


def join(*parts: Tree) -> Tree:
    """Stacks batches, so that the model runs once and its batch statistics see them all."""
    return jax.tree.map(lambda *columns: jnp.concatenate(columns), *parts)
