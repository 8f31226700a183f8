"""Steers how XLA compiles a small loop. Nothing here changes a result.

XLA's CPU runtime launches a kernel per operation, and on short vectors the launches cost five
times the arithmetic. XLA can compile a whole loop as one function, and does so by itself under
a size threshold that we cannot set per call. We ask for it with the attribute that its own pass
uses. That code generator lacks sorts, scatters, library calls and threads, so we ask only when
every operation is small and of a kind that it has.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from nasajax._jax import lanes
from nasajax._jax.staging import equations
from nasajax._jax.trees import Tree

# From 4,096 elements XLA hands reductions to a library.
_MAX_ELEMENTS = 4095
_CONTROL = frozenset(
    "jit closed_call custom_jvp_call custom_vjp_call scan while cond xla_metadata_value".split()
)
_LOOKUPS = frozenset("gather dynamic_slice slice squeeze".split())  # May read a large table.
_PLAIN = lanes.ELEMENTWISE | frozenset(
    """
    argmax argmin bitcast_convert_type broadcast_in_dim concatenate dot_general dynamic_update_slice
    iota pad polynomial random_bits random_fold_in random_split random_unwrap random_wrap reduce_and
    reduce_max reduce_min reduce_or reduce_sum reshape rev split stack tile unstack
    """.split()
)
# Runs go in the lanes of vector registers if they are this many, with vectors this short.
_LEAST_LANES, _LONGEST_IN_LANES = 8, 24

# Maps whether to fuse, and then a loop's arguments, to its results.
Loop = Callable[..., Tree]


def enabled() -> bool:
    """NASAJAX_FUSION=0 is the off switch, for a JAX on which the attribute misbehaves."""
    return os.environ.get("NASAJAX_FUSION") != "0"


def _worked_on(equation: core.JaxprEqn) -> list[Any]:
    """The shapes and dtypes of the arrays whose size matters."""
    name = equation.primitive.name
    if name not in _PLAIN | _LOOKUPS:
        return []
    return [a.aval for a in equation.outvars + ([] if name in _LOOKUPS else equation.invars)]


def _fits(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in _CONTROL or name == "transpose":  # vmap transposes a whole block of draws.
        return not equation.effects
    if name not in _PLAIN | _LOOKUPS:
        return False
    for aval in _worked_on(equation):
        narrow = jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4
        if narrow or math.prod(aval.shape) > _MAX_ELEMENTS:
            return False
    return name != "dot_general" or _by_vector(equation)


def _by_vector(product: Any) -> bool:
    """Whether a product has one dtype, and a vector on one side. Others go to a library."""
    summed, batch = product.params["dimension_numbers"]
    free = (
        math.prod(n for axis, n in enumerate(side.aval.shape) if axis not in (*a, *b))
        for side, a, b in zip(product.invars, summed, batch, strict=True)
    )
    return min(free) == 1 and len({a.aval.dtype for a in product.invars + product.outvars}) == 1


def _kernel(fn: Callable[..., Tree]) -> Callable[..., Tree]:
    # Marking a result marks the call that made it.
    return lambda *args: set_xla_metadata(
        jax.jit(fn)(*args), xla_cpu_small_call="true", inlineable="false"
    )


def scan(
    step: Callable[..., Tree], fixed: Tree, carry: Tree, rows: Tree, fusable: bool
) -> tuple[Tree, Tree]:
    """`lax.scan` of `step(fixed, carry, row)`, which must close over no traced value.

    A loop that may be sharded is not `fusable`, as a kernel cannot hold a collective.
    """
    traced_once = jax.jit(step)

    def batch(width: int, batched: Tree, fixed: Tree, carry: Tree, rows: Tree) -> Tree:
        def one(tree: Tree, mapped: Tree, axes: int) -> Tree:
            return jax.tree.map(
                lambda a, own: jax.ShapeDtypeStruct(a.shape[own + axes :], a.dtype), tree, mapped
            )

        shapes = map(one, (fixed, carry, rows), batched, (0, 0, 1), strict=True)
        jaxpr = traced_once.trace(*shapes).jaxpr.jaxpr
        longest = max(math.prod(var.aval.shape) for var in jaxpr.outvars)
        fits = all(map(_fits, equations(jaxpr)))
        largest = max(math.prod(a.shape) for e in equations(jaxpr) for a in _worked_on(e))
        if fits and _LEAST_LANES <= (room := _MAX_ELEMENTS // largest) < width:
            return _in_groups(batch, room, width, batched, fixed, carry, rows)
        if width < _LEAST_LANES or longest > _LONGEST_IN_LANES or not fits:
            return _vmapped(_scanned(traced_once), width, batched, fixed, carry, rows)

        def last(a: jax.Array, own: bool) -> jax.Array:
            return jnp.moveaxis(a, 0, -1) if own else a

        fixed, carry, rows = jax.tree.map(last, [fixed, carry, rows], list(batched))
        carry = jax.tree.map(
            lambda a, own: a if own else jnp.broadcast_to(a[..., None], (*a.shape, width)),
            carry,
            batched[1],
        )
        mapped = batched[0], jax.tree.map(lambda _: True, carry), batched[2]
        results = scan(lanes.across(traced_once, mapped, width), fixed, carry, rows, True)
        return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), results)

    return _fused_if_it_fits(_scanned(traced_once), fusable, batch)(fixed, carry, rows)


def _in_groups(
    batch: Callable[..., Tree], room: int, width: int, batched: Tree, *args: Tree
) -> Tree:
    """Takes the runs `room` or fewer at a time, since all together would be too large to fuse."""
    size = math.ceil(width / math.ceil(width / room))
    runs = jnp.minimum(jnp.arange(math.ceil(width / size) * size), width - 1).reshape(-1, size)

    def group(index: jax.Array) -> Tree:
        own = jax.tree.map(lambda a, mapped: a[index] if mapped else a, list(args), list(batched))
        return batch(size, batched, *own)

    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:width], jax.lax.map(group, runs))


def _scanned(step: Callable[..., Tree]) -> Loop:
    def loop(fused: bool, fixed: Tree, carry: Tree, rows: Tree) -> Tree:
        # From JAX 0.12 a loop is fused only if its body is, or has few operations.
        body = _kernel(step) if fused else step
        return jax.lax.scan(functools.partial(body, fixed), carry, rows)

    return loop


def call(fn: Callable[..., Tree], fusable: bool, *args: Tree) -> Tree:
    """`fn(*args)`, which must close over no traced value, for use in a loop that is not ours."""
    return _fused_if_it_fits(lambda _, *args: fn(*args), fusable and jax.device_count() == 1)(*args)


def _vmapped(loop: Loop, width: int, batched: Tree, *args: Tree) -> Tree:
    # vmap changes both the sizes and the operations, so decide again.
    axes = jax.tree.map(lambda mapped: 0 if mapped else None, tuple(batched))
    return _fused_if_it_fits(
        lambda fused, *args: jax.vmap(functools.partial(loop, fused), axes)(*args), True
    )(*args)


def _fused_if_it_fits(
    loop: Loop, fusable: bool, batch: Callable[..., Tree] | None = None
) -> Callable[..., Tree]:
    if jax.default_backend() != "cpu" or not fusable:
        return functools.partial(loop, False)

    @jax.custom_batching.custom_vmap
    def decide(*args: Tree) -> Tree:
        fused = jax.jit(functools.partial(loop, True))
        if not all(map(_fits, equations(fused.trace(*args).jaxpr.jaxpr))):
            return loop(False, *args)
        # XLA aborts on a kernel with an unused argument, so the kernel returns them all, and is
        # not shown which are constants, which it would copy in.
        keep = jax.lax.optimization_barrier
        return keep(_kernel(lambda *args: keep((fused(*args), args)))(*keep(args)))[0]

    @decide.def_vmap
    def _(*args: Tree) -> tuple[Tree, Tree]:
        results = (batch or functools.partial(_vmapped, loop))(*args)
        return results, jax.tree.map(lambda _: True, results)

    return decide
