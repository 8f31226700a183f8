"""Runs a sweep's grid in slices that fit in memory, on every core, device and host."""

import functools
import math
import operator
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nasajax._jax import trees
from nasajax._jax.trees import Count, Tree
from nasajax._support import checks
from nasajax._sweep.saving import Saves

_CPU_TILE_RUNS, _ACCELERATOR_TILE_RUNS = 64, 2**16
_SECONDS_PER_ROUND = 1.0
# These hand work to XLA's threads and wait for it. With a run on every thread, that is for ever.
_WAITING = frozenset(
    """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product io_callback lu ormqr pure_callback
    qr schur svd triangular_solve tridiagonal tridiagonal_solve
    """.split()
)

# Maps the arguments, the number of a first run, and a width to the results of that many runs.
Tile = Callable[[Tree, Count, int], Tree]


def device_memory() -> int:
    """The bytes that one device may use."""
    devices = jax.local_devices()
    return (devices[0].memory_stats() or {}).get(
        "bytes_limit", checks.host_memory() // len(devices)
    )


def threads_for(operations: frozenset[str]) -> int:
    """XLA runs a small CPU loop on one core, so host threads keep the others busy."""
    if jax.default_backend() != "cpu":
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max((cores or 1) // jax.local_device_count() // (2 if operations & _WAITING else 1), 1)


def _agreed(*numbers: int) -> list[int]:
    """The least of each over the hosts, which must all take the same decisions."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).min(0).tolist()


@functools.partial(jax.jit, static_argnums=(0, 1, 4))
def _slice(tile: Tile, mesh: Mesh, args: Tree, first: Count, width: int) -> Tree:
    """A tile for each device of this host. The devices exchange nothing."""
    if mesh.size == 1:
        return tile(args, first, width)

    def own(args: Tree, first: Count) -> Tree:
        return tile(args, first + width * jax.lax.axis_index("runs"), width)

    specs: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec("runs")}
    return jax.shard_map(own, mesh=mesh, check_vma=False, **specs)(args, first)


@functools.lru_cache(maxsize=32)
def _memory(executable: Any) -> Any:
    """`memory_analysis`, which takes longer than a short sweep does."""
    return executable.get_compiled_memory_stats()


def _compiled(
    tile: Tile, args: Tree, runs: int, threads: int
) -> tuple[Callable[[Count], Tree], int]:
    """Returns a function that runs the slice from a given run on, and the runs in a slice."""
    mesh = Mesh(jax.local_devices(), ("runs",))
    args = jax.device_put(args, NamedSharding(mesh, PartitionSpec()) if mesh.size > 1 else None)
    workers = threads * jax.device_count()
    widest = _CPU_TILE_RUNS if jax.default_backend() == "cpu" else _ACCELERATOR_TILE_RUNS
    while True:
        (width,) = _agreed(math.ceil(runs / (workers * math.ceil(runs / workers / widest))))
        compiled = _slice.lower(tile, mesh, args, np.int32(0), width).compile()
        sizes = _memory(compiled.runtime_executable())
        needed = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
        room = (device_memory() - sizes.argument_size_in_bytes) / 2
        fitting = int(width * room / threads / max(needed, 1))
        (widest,) = _agreed(min(max(fitting, 0), width))
        if widest == width or (width == 1 and needed <= 2 * room):
            return functools.partial(compiled, args), width * mesh.size
        if width == 1:
            raise ValueError(
                f"One run of the sweep needs {(needed + sizes.argument_size_in_bytes) / 2**30:.3g}"
                f" GiB, and a device has {device_memory() / 2**30:.3g}. Make the run smaller."
            )
        widest = max(widest, 1)


def run(
    tile: Tile,
    args: Tree,
    runs: int,
    like: Tree,
    threads: int,
    folder: Saves | None,
    report: Callable[[int], object],
) -> Tree:
    """The results of all the runs, each shaped as in `like`, as NumPy arrays on every host."""
    results = jax.tree.map(lambda a: trees.aligned((runs, *a.shape), a.dtype), like)

    def keep(start: int, part: Tree) -> int:
        end = start
        for whole, rows in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
            end = min(start + len(rows), runs)
            whole[start:end] = rows[: end - start]
        return end

    done, doubted = 0, False
    if folder is not None:
        for end in folder.saves:
            done = keep(done, folder.read(end, like, rows=end - done))
        doubted = done > 0 and folder.in_doubt
    if (done == runs and not doubted) or not trees.nbytes(like):
        return results

    # The slices depend on the whole grid alone, so a resumed sweep rounds as an unbroken one does.
    (threads,), hosts, saved = _agreed(threads), jax.process_count(), done
    compute, span = _compiled(tile, args, runs, threads)

    def fetched(first: int) -> Tree:
        return jax.device_get(compute(np.int32(first)))

    if folder is not None and doubted:
        for first in {0, (done - 1) // span * span}:
            count = min(span, done - first)
            again = jax.tree.map(lambda a, n=count: a[:n], fetched(first))
            rows = operator.itemgetter(slice(first, first + count))
            folder.require_repeated(jax.tree.map(rows, results), again)
    count = threads  # The slices that each host takes in a round.
    with ThreadPoolExecutor(threads) as pool:
        while done < runs:
            count, began = min(count, math.ceil((runs - done) / span / hosts)), time.monotonic()
            firsts = done + span * (count * jax.process_index() + np.arange(count))
            parts = list(pool.map(fetched, firsts))
            if hosts > 1:
                mine = jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
                parts = [multihost_utils.process_allgather(mine, tiled=True)]
            done = functools.reduce(keep, parts, done)
            report(done)

            spent = time.monotonic() - began
            quick, due = _agreed(spent < _SECONDS_PER_ROUND / 2, folder is not None and folder.due)
            count *= 2 if quick else 1
            if folder is not None and (due or done == runs):
                folder.write(done, jax.tree.map(operator.itemgetter(slice(saved, done)), results))
                saved = done
    return results
