"""Runs a function over a grid of settings and seeds, on every core, device and host."""

import contextlib
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._checkpoints.folder import Path, as_begun
from nasajax._jax import sharding, trees
from nasajax._jax.staging import stage
from nasajax._jax.trees import Array, Count, Tree
from nasajax._support import checks, progress_bar
from nasajax._sweep import slices
from nasajax._sweep.saving import Saves

Axis = Sequence[Tree] | Array

_MAX_RUNS = 10**8


@sharding.meshless
@as_begun
def sweep(
    fn: Callable[..., Tree],
    key: jax.Array,
    seeds: int,
    *,
    checkpoint: Path | None = None,
    **axes: Axis,
) -> Tree:
    """Calls `fn(key, **point)` at every point of a grid, for each of `seeds` keys.

    `fn` is traced once and vectorised, so an axis must be something that JAX can trace: a step
    size, a risk aversion, a radius, a start, a data set. Every point sees the same keys,
    `jax.random.split(key, seeds)`. A failed run is flagged in its own result, and harms no other.

    The runs are spread over all the devices. Under `jax.distributed` every host must make the same
    call, and every host gets the whole result.

    Args:
      fn: returns any pytree of arrays, such as a `Solution`.
      key: a JAX random key.
      seeds: the runs at each point.
      checkpoint: a folder for the finished runs. After a kill, the same call does only the rest.
      **axes: each a list or array of values for the argument of that name.

    Returns:
      The pytree of `fn`, with leading axes `(*axes, seeds)`.
    """
    key, seeds = checks.random_key(key), checks.count(seeds, "seeds")
    values = {name: axis_values(axis, name) for name, axis in axes.items()}
    shape = tuple(len(jax.tree.leaves(axis)[0]) for axis in values.values())
    points = math.prod(shape)
    if points * seeds > _MAX_RUNS:
        raise ValueError(f"The sweep has {points * seeds:,} runs; the limit is {_MAX_RUNS:,}.")

    grid = list(values.values())
    point = jax.tree.map(lambda axis: jax.ShapeDtypeStruct(axis.shape[1:], axis.dtype), grid)

    def one(key: jax.Array, point: list[Tree]) -> Tree:
        return fn(key, **dict(zip(values, point, strict=True)))

    plain = not (trees.tracing() or trees.traced(key, grid))
    with sharding.each_on_one_device() if plain else contextlib.nullcontext():
        run = stage(one, key, point)
    runs, like = points * seeds, trees.without_keys(run.result)
    needed = runs * trees.nbytes(like)
    if needed > (room := checks.host_memory() * 3 // 4):
        raise ValueError(
            f"The sweep's results would take {needed / 2**30:,.1f} GiB, and there is room for "
            f"{room / 2**30:,.1f}. Return less from each run."
        )

    args = run, grid, _split(key, seeds)
    if trees.traced(args) or not plain:
        if checkpoint is not None:
            raise ValueError("checkpoint needs a plain call, outside jit, vmap and other sweeps.")
        results = _tile(jax.device_put(args), 0, runs)
    else:
        with (
            contextlib.nullcontext()
            if checkpoint is None
            else Saves(checkpoint, one, run, values, args[2]) as folder,
            progress_bar.bar(runs, "run", jax.process_index() == 0) as report,
        ):
            threads = slices.threads_for(run.operations)
            results = slices.run(_tile, args, runs, like, threads, folder, report)
    results = jax.tree.map(lambda a: a.reshape(*shape, seeds, *a.shape[1:]), results)
    # Results too large for an accelerator stay on the host.
    results = jax.device_put(results) if needed < slices.device_memory() / 2 else results
    return trees.with_keys(results, run.result)


def axis_values(axis: Axis, name: str) -> Tree:
    """Stacks an axis's values along a new first axis."""
    mend = f"Each value of {name} must be numbers of one shape. Loop in Python over anything else."
    if isinstance(axis, list | tuple | range):
        if not len(axis):
            raise ValueError(f"The axis {name} is empty. Give it at least one value.")
        if not all(isinstance(value, int | float) for value in axis):
            xp = jnp if trees.traced(axis) else np
            try:
                parts = [checks.arrays(value, name) for value in axis]
                return checks.arrays(jax.tree.map(lambda *v: xp.stack(v), *parts), name)
            except ValueError as error:
                raise ValueError(f"{error} {mend}") from error
    stacked = checks.array(axis, name, infinite=True)
    if stacked.ndim == 0 or not len(stacked):
        raise ValueError(f"The axis {name} must be a non-empty list or array, such as [{axis}].")
    return stacked


_split = jax.jit(jax.random.split, static_argnums=1)


def _tile(args: Tree, first: Count, width: int) -> Tree:
    """`width` runs in the grid's flat order. A tile that overhangs the end repeats the last."""
    run, grid, keys = args
    shape = (*(len(jax.tree.leaves(axis)[0]) for axis in grid), len(keys))

    def one(index: Count) -> Tree:
        *places, seed = jnp.unravel_index(index, shape)
        point = [
            jax.tree.map(lambda a, i=i: a[i], axis) for axis, i in zip(grid, places, strict=True)
        ]
        return trees.without_keys(run(keys[seed], point))

    if width == 1:
        return jax.tree.map(lambda leaf: leaf[None], one(first))
    return jax.vmap(one)(first + jnp.arange(width))
