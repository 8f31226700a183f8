"""Turns what users hold into arrays, or says what is wrong with it."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from nasajax._jax.node import Node
from nasajax._jax.trees import Array, Scalar, Tree, cast, describe, is_key, spread_out, traced

MAX_COUNT = 2_000_000_000  # Counters and indices are 32 bits wide.
_TRACEABLE = (jax.Array, np.ndarray, np.generic, int, float)


@functools.cache
def host_memory() -> int:
    return psutil.virtual_memory().total


def _is_table(node: object) -> bool:
    """Whether `node` is a list that spells one array, as opposed to a pytree of arrays."""
    if not isinstance(node, list):
        return False
    while isinstance(node, list | tuple) and node:
        node = node[0]
    return isinstance(node, numbers.Number | np.generic | str | list)


def _place(source: Any, index: tuple[np.intp, ...]) -> str:
    if hasattr(source, "columns"):
        return f"row {source.index[index[0]]}, column {source.columns[index[1]]!r}"
    return f"index {[int(i) for i in index]}"


def _numeric(source: Any, name: str) -> np.ndarray:
    if callable(source):
        raise ValueError(
            f"{name} is a function, not an array. Of a model, pass only the arrays, as "
            "equinox.partition or nnx.split gives them."
        )
    if hasattr(source, "columns"):
        for column, dtype in source.dtypes.items():
            if dtype.kind not in "biuf":
                raise ValueError(
                    f"{name}: column {column!r} holds {dtype}, not numbers. "
                    "Drop it, encode it, or make it the index."
                )
    try:
        values = np.asarray(source)
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Give every row the same length.") from error
    if values.dtype == object:  # Mixed and nullable columns arrive like this.
        try:
            nullable = hasattr(source, "to_numpy")
            values = source.to_numpy(float, na_value=np.nan) if nullable else values.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must hold real numbers in rows of one length.") from error
    if not any(jnp.issubdtype(values.dtype, k) for k in (jnp.floating, jnp.integer, jnp.bool_)):
        raise ValueError(f"{name} must hold real numbers, not {values.dtype}. Encode it first.")
    return values


def array(
    source: Any,
    name: str,
    *,
    floating: bool = False,
    infinite: bool = False,
    finite: bool = True,
    narrow: bool = True,
) -> Any:
    """Returns a checked array in one of JAX's dtypes. Traced values pass unchecked.

    `infinite` allows ±inf, and `finite=False` allows NaN too. `narrow=False` keeps float64 as it
    is, for a setting that may be made before x64 is switched on.
    """
    # Checking a sharded array would gather it. The run's own guards see what is wrong with it.
    if traced(source) or (isinstance(source, jax.Array) and (not finite or spread_out(source))):
        values: Any = jnp.asarray(source)
        kept = not floating or jnp.issubdtype(values.dtype, jnp.floating)
        return values if kept else values.astype(float)
    given = _numeric(source, name)
    inexact = jnp.issubdtype(given.dtype, jnp.floating)
    dtype = np.dtype(float) if floating and not inexact else given.dtype
    dtype = jax.dtypes.canonicalize_dtype(dtype) if narrow else dtype
    with np.errstate(over="ignore"):
        values = given.astype(dtype, copy=False)
    good: Any = np.True_
    if not (inexact or floating):
        good = values == given
    elif finite and not _surely_finite(values):
        good = ~np.isnan(values) if infinite else np.isfinite(values)
    if not good.all():
        index = np.unravel_index(np.argmin(good), good.shape)
        where = f" at {_place(source, index)}" if index else ""
        mend = "Remove or replace it."
        if np.isfinite(given[index]):
            mend = f"That does not fit {dtype}: rescale it, or set jax_enable_x64."
        raise ValueError(f"{name} holds {given[index]}{where}. {mend}")
    return source if isinstance(source, jax.Array) and source.dtype == dtype else values


def _surely_finite(values: np.ndarray) -> bool:
    """One quick pass, with no array of flags as long as the table."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(values.sum()))


def arrays(tree: Tree, name: str, **options: bool) -> Tree:
    """`array` over a pytree. Nested lists of numbers and DataFrames count as one array each."""
    return jax.tree.map_with_path(
        lambda path, leaf: array(leaf, name + jax.tree_util.keystr(path), **options),
        tree,
        is_leaf=_is_table,
    )


def parameters(params: Tree) -> Tree:
    params = arrays(params, "params", floating=True)
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError("params is empty. Pass the starting point, as an array or a pytree.")
    return params


def require(condition: Scalar | np.bool_, value: Tree, message: Callable[[], str]) -> Tree:
    """Returns `value` if the condition holds, and raises if not.

    A traced condition cannot raise. It turns `value` to NaN, which fails that run alone.
    """
    if traced(condition):
        return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jnp.nan), value)
    if not condition:
        raise ValueError(message())
    return value


def number(value: Scalar, name: str, valid: Callable[[Array], Array | bool], rule: str) -> Scalar:
    """Returns a 0-d float array, so that 1, 1.0 and np.float64(1) share one compilation."""
    checked = array(value, name, floating=True, narrow=False)
    if checked.ndim:
        raise ValueError(f"{name} must be one number. To try several, use nasajax.sweep.")
    checked = (jnp if traced(checked) else np).asarray(checked, float)
    return require(valid(checked), checked, lambda: f"{name} must be {rule}, but is {value}.")


def positive(value: Scalar, name: str) -> Scalar:
    return number(value, name, lambda v: v > 0, "positive")


def non_negative(value: Scalar, name: str) -> Scalar:
    return number(value, name, lambda v: v >= 0, "zero or more")


def count(value: Any, name: str, least: int = 1) -> int:
    """Returns a whole number. 1e5 is accepted, since people write it."""
    if traced(value):
        raise ValueError(f"{name} sets a shape, so it cannot be traced or swept. Loop over it.")
    whole = np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf" and value % 1 == 0
    if not whole or not least <= value <= MAX_COUNT:
        raise ValueError(
            f"{name} must be a whole number from {least} to {MAX_COUNT:,}, but is {value!r}."
        )
    return int(value)


def part[Part: Node](node: Part) -> Part:
    """Checks that what a set, a sampler or a method's part holds can be passed to `jit`."""
    if not all(isinstance(leaf, _TRACEABLE) for leaf in jax.tree.leaves(node)):
        for name, value in vars(node).items():
            if name not in node.static and not all(
                isinstance(leaf, _TRACEABLE) for leaf in jax.tree.leaves(value)
            ):
                raise TypeError(
                    f"{type(node).__name__}.{name} is a {type(value).__name__}, which JAX cannot "
                    f"trace. Make it an array, or name it in the class: static = ({name!r},)."
                )
    return node


def carried(new: Tree, old: Tree, name: str) -> Tree:
    """A state after a step, in the dtypes that it had before, as a loop needs."""
    ours, theirs = ((jax.tree.structure(t), *map(np.shape, jax.tree.leaves(t))) for t in (new, old))
    if ours != theirs:
        raise ValueError(
            f"A step turned the {name} from {describe(old)} into {describe(new)}. Each part must "
            "keep the shapes that it starts with."
        )
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if jnp.issubdtype(jnp.result_type(a), jnp.floating) > jnp.issubdtype(b.dtype, jnp.floating):
            raise ValueError(
                f"A step puts fractions in the {name}, which starts as {b.dtype}. Start it as a "
                "float, such as 0.0."
            )
    return cast(new, old)


def random_key(key: jax.Array) -> jax.Array:
    """Accepts keys from both `jax.random.key` and `jax.random.PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), np.shape(key)
    if is_key(key):
        if shape == ():
            return key
    elif dtype == np.uint32 and len(shape) == 1:
        return jax.random.wrap_key_data(key)
    raise ValueError(
        f"key must be one random key, such as jax.random.key(0), but is {key!r}. "
        "For several seeds use nasajax.sweep."
    )
