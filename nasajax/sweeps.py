"""Runs a function over a grid of settings and seeds, on every core."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nasajax import _inputs, _progress, _trees
from nasajax._staging import Staged, stage
from nasajax._trees import Tree

_MAX_RUNS = 10**8
_MAX_RESULT_BYTES = 2**36
_CPU_TILE_RUNS = 128
_TILE_ELEMENTS = 2**26


def sweep(fn: Callable[..., Tree], key: jax.Array, seeds: int, **axes: Any) -> Tree:
    """Calls `fn(key, **point)` at every point of a grid, for each of `seeds` keys.

    `fn` is traced once and vectorised, so an axis must be something that JAX can trace: a step
    size, a risk aversion, a radius, a start, a data set. Every point sees the same keys,
    `jax.random.split(key, seeds)`. A failed run is flagged in its own result, and harms no other.

    Args:
      fn: returns any pytree of arrays, such as a `Solution`.
      key: a JAX random key.
      seeds: the runs at each point.
      **axes: each a list or array of values for the argument of that name.

    Returns:
      The pytree of `fn`, with leading axes `(*axes, seeds)`.
    """
    key, seeds = _inputs.random_key(key), _inputs.count(seeds, "seeds")
    values = {name: axis_values(axis, name) for name, axis in axes.items()}
    shape = tuple(len(jax.tree.leaves(axis)[0]) for axis in values.values())
    points = math.prod(shape)
    if points * seeds > _MAX_RUNS:
        raise ValueError(f"The sweep has {points * seeds:,} runs; the limit is {_MAX_RUNS:,}.")

    grid = list(values.values())
    point = jax.tree.map(lambda axis: jax.ShapeDtypeStruct(axis.shape[1:], axis.dtype), grid)
    run = stage(lambda key, point: fn(key, **dict(zip(values, point, strict=True))), key, point)
    needed = points * seeds * sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(run.result))
    if needed > _MAX_RESULT_BYTES:
        raise ValueError(f"The sweep's results would take {needed / 2**30:,.0f} GiB. Return less.")

    run, grid, keys = jax.device_put((run, grid, _split(key, seeds)))
    runs = points * seeds
    if _trees.traced(run, grid, keys):
        return _assemble([_tile(run, grid, keys, 0, runs)], (*shape, seeds))
    # XLA runs a small CPU loop on one core, so host threads each take tiles of the grid.
    on_cpu = jax.default_backend() == "cpu"
    workers = _cores() if on_cpu else 1
    widest = min(_CPU_TILE_RUNS if on_cpu else runs, max(_TILE_ELEMENTS // run.largest, 1))
    width = math.ceil(runs / (workers * math.ceil(runs / workers / widest)))
    firsts = np.arange(0, runs, width, dtype=np.int32)
    compiled = _tile.lower(run, grid, keys, firsts[0], width).compile()
    tiles = []
    with ThreadPoolExecutor(workers) as pool, _progress.bar(runs, "run") as report:
        for tile in pool.map(
            lambda at: jax.block_until_ready(compiled(run, grid, keys, at)), firsts
        ):
            tiles.append(tile)
            report(len(tiles) * width)
    return _assemble(tiles, (*shape, seeds))


def axis_values(axis: Any, name: str) -> Tree:
    """Stacks an axis's values along a new first axis."""
    mend = f"Each value of {name} must be numbers of one shape. Loop in Python over anything else."
    if isinstance(axis, list | tuple | range):
        if not len(axis):
            raise ValueError(f"The axis {name} is empty. Give it at least one value.")
        if not all(isinstance(value, int | float) for value in axis):
            xp = jnp if _trees.traced(axis) else np
            try:
                parts = [_inputs.arrays(value, name) for value in axis]
                return _inputs.arrays(jax.tree.map(lambda *v: xp.stack(v), *parts), name)
            except ValueError as error:
                raise ValueError(f"{error} {mend}") from error
    stacked = _inputs.array(axis, name, infinite=True)
    if stacked.ndim == 0 or not len(stacked):
        raise ValueError(f"The axis {name} must be a non-empty list or array, such as [{axis}].")
    return stacked


_split = jax.jit(jax.random.split, static_argnums=1)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.partial(jax.jit, static_argnums=4)
def _tile(run: Staged, grid: Tree, keys: jax.Array, first: Any, width: int) -> Tree:
    """`width` runs in the grid's flat order. A tile that overhangs the end repeats the last."""
    shape = (*(len(jax.tree.leaves(axis)[0]) for axis in grid), len(keys))

    def one(index: jax.Array) -> Tree:
        *places, seed = jnp.unravel_index(index, shape)
        point = [
            jax.tree.map(lambda a, i=i: a[i], axis) for axis, i in zip(grid, places, strict=True)
        ]
        return run(keys[seed], point)

    if width == 1:
        return jax.tree.map(lambda leaf: leaf[None], one(first))
    return jax.vmap(one)(first + jnp.arange(width))


def _assemble(tiles: list[Tree], shape: tuple[int, ...]) -> Tree:
    def join(*parts: Any) -> jax.Array:
        # NumPy compiles nothing, but cannot hold keys or traced values.
        keys = jax.dtypes.issubdtype(parts[0].dtype, jax.dtypes.prng_key)
        whole = (jnp if keys or _trees.traced(parts) else np).concatenate(parts)
        return jax.device_put(whole[: math.prod(shape)].reshape(*shape, *whole.shape[1:]))

    return jax.tree.map(join, *tiles)
