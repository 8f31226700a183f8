"""Arithmetic on pytrees."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Tree = Any  # A pytree, which Python's types cannot describe.
Array = jax.Array | np.ndarray
Scalar = Array | np.number | float  # A number, or a 0-d array that may be traced.
Count = jax.Array | np.integer | int
Flag = Array | np.bool | bool

LARGE = 2**16  # Above this many entries a pass costs more than its arithmetic, so make few.


def add(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(operator.add, a, b)


def sub(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(operator.sub, a, b)


def scale(factor: Scalar, a: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(factor, leaf.dtype) * leaf, a)


def toward(a: Tree, b: Tree, weight: Scalar) -> Tree:
    """Returns (1 - weight) a + weight b."""
    return add(a, scale(weight, sub(b, a)))


def compensated_add(a: Tree, change: Tree, residue: Tree) -> tuple[Tree, Tree]:
    """a + change, and what it is still owed, to be the next call's `residue` unless that is None.

    Late in a run, changes fall below float32's resolution, and would otherwise be lost whole.
    """
    if residue is None:
        return add(a, change), None
    owed = add(change, residue)
    new = add(a, owed)
    return new, sub(owed, sub(new, a))


def materialise(a: Tree) -> Tree:
    """Has a value computed once, by dividing it by 1 in a way that XLA cannot see through.

    XLA copies cheap arithmetic into each of its users, whatever `optimization_barrier` says. Along
    a chain of levels that makes compiling and running quadratic in depth. It copies no division.
    """
    return jax.tree.map(lambda v: jax.lax.div(v, jnp.where((v > 2) & (v < 1), v, 1)), a)


def fold(op: Any, x: jax.Array) -> jax.Array:
    """Reduces by `jnp.add` or `jnp.maximum`.

    XLA's CPU code reduces a short vector one element at a time, so halve it first.
    """
    x = x.ravel()
    while 5 < x.size <= 512 and x.size % 2 == 0:
        x = op(*jnp.split(x, 2))
    return op.reduce(x)


def total(a: Tree) -> jax.Array:
    sums = [fold(jnp.add, leaf) for leaf in jax.tree.leaves(a)]
    return functools.reduce(operator.add, sums) if sums else jnp.zeros(())


def dot(a: Tree, b: Tree) -> jax.Array:
    # Not a matrix product, which accelerators would take at reduced precision.
    return total(multiply(a, b))


def square(a: Tree) -> jax.Array:
    return dot(a, a)


def magnitude(a: Tree) -> jax.Array:
    """About |a|, with no square, which would leave float32's range in very large or small units."""
    return total(jax.tree.map(jnp.abs, a)) / math.sqrt(size(a))


def multiply(a: Tree, b: Tree) -> Tree:
    return jax.tree.map(operator.mul, a, b)


def shrinkage(a: Tree, bound: Scalar) -> jax.Array:
    """The factor that brings |a|² within `bound`."""
    size = square(a)
    return jnp.where(size > bound, jnp.sqrt(bound / size), 1)


def mean(a: Tree) -> Tree:
    """Averages over the leading axis."""
    return jax.tree.map(lambda leaf: jnp.mean(leaf, axis=0), a)


def first(a: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[0], a)


def select(condition: Scalar | Flag, a: Tree, b: Tree) -> Tree:
    return jax.tree.map(lambda p, q: p if p is q else jnp.where(condition, p, q), a, b)


def zeros(like: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)


def cast(a: Tree, like: Tree) -> Tree:
    def one(leaf: Any, model: Any) -> Any:
        return leaf if leaf is model and traced(leaf) else jnp.asarray(leaf, model.dtype)

    return jax.tree.map(one, a, like)


def strong(a: Tree) -> Tree:
    """Arrays of fixed dtypes, as a loop's state needs, in place of Python numbers."""
    return cast(a, abstract(a))


def wide_dtype(*dtypes: Array | DTypeLike) -> np.dtype:
    """At least float32: an average held in bfloat16 stops moving at small tau."""
    return jnp.result_type(jnp.float32, *dtypes)


def widen(a: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(leaf)), a)


def abstract(a: Tree, wide: bool = False) -> Tree:
    """Shapes and dtypes, with no values."""

    def one(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
        return jax.ShapeDtypeStruct(np.shape(leaf), wide_dtype(dtype) if wide else dtype)

    return jax.tree.map(one, a)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that JAX can adopt without a copy. NumPy fills one ten times as fast."""
    room = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, room, offset=-room.ctypes.data % 64)


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def without_keys(a: Tree) -> Tree:
    """Replaces random keys, which NumPy cannot hold, by their data."""

    def one(leaf: Any) -> Any:
        shape_only = isinstance(leaf, jax.ShapeDtypeStruct)
        return (
            jax.eval_shape(jax.random.key_data, leaf) if shape_only else jax.random.key_data(leaf)
        )

    return jax.tree.map(lambda leaf: one(leaf) if is_key(leaf) else leaf, a)


def with_keys(a: Tree, like: Tree) -> Tree:
    def one(leaf: Any, model: Any) -> Any:
        return jax.random.wrap_key_data(leaf, dtype=model.dtype) if is_key(model) else leaf

    return jax.tree.map(one, a, like)


def nbytes(a: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(a))


def size(a: Tree) -> int:
    return sum(int(np.prod(np.shape(leaf))) for leaf in jax.tree.leaves(a))


def large(a: Tree) -> bool:
    return size(a) > LARGE


def traced(*trees: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def held(a: Tree) -> Tree:
    """`stop_gradient`, which leaves what is not traced as it is."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if traced(leaf) else leaf, a)


def tracing() -> bool:
    """Whether a `jit` is tracing us, under which even a constant is traced once JAX has it."""
    return traced(jax.device_put(np.int32(0)))


def spread_out(a: Tree) -> bool:
    """Whether any array is known to lie on several devices."""
    arrays = [
        leaf for leaf in jax.tree.leaves(a) if isinstance(leaf, jax.Array) and not traced(leaf)
    ]
    return any(leaf.sharding.num_devices > 1 for leaf in arrays)


def describe(a: Tree) -> str:
    """Shows a pytree with each array's shape in its place, for error messages."""

    class Shape(str):
        __repr__ = str.__str__

    return repr(jax.tree.map(lambda leaf: Shape(f"array{np.shape(leaf)}"), a))
