"""Samplers of the user's data, be they in memory, on disk or behind an iterator."""

import itertools
import zlib
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from nasajax._jax import trees
from nasajax._jax.trees import Array, Tree, describe
from nasajax._sampling.samplers import Sampler
from nasajax._sampling.tables import Minibatch, Rows, as_rows
from nasajax._support import checks

_PROBED_ROWS, _CHUNK_BYTES = 1024, 2**24


class Reader:
    """Reads rows on the host. Readers of the same arrays are equal, and so share a program."""

    def __init__(self, data: Tree) -> None:
        self.columns, self.layout = jax.tree.flatten(data)
        shapes: list[tuple[int, ...]] = [getattr(column, "shape", ()) for column in self.columns]
        if not shapes or any(len(shape) == 0 or 0 in shape for shape in shapes):
            raise ValueError(
                "stream needs arrays with at least one row, or an iterator of batches."
            )
        if len({shape[0] for shape in shapes}) > 1:
            raise ValueError(f"data is ragged: {shapes}. Give each array the same row count.")
        self.rows = checks.count(shapes[0][0], "the number of rows")
        probe = self.read(np.linspace(0, self.rows - 1, _PROBED_ROWS).astype(int))
        self.probe = checks.arrays(probe, "data", finite=False)
        self.identity = (
            self.layout,
            *map(id, self.columns),
            *jax.tree.leaves(trees.abstract(self.probe)),
        )

    def read(self, index: Array) -> Tree:
        # In order and once each, which disks prefer and HDF5 demands.
        wanted, places = np.unique(np.asarray(index), return_inverse=True)
        return jax.tree.unflatten(
            self.layout, [np.asarray(column[wanted])[places] for column in self.columns]
        )

    def __call__(self, index: Array) -> Tree:
        return jax.tree.map(lambda a, b: a.astype(b.dtype), self.read(index), self.probe)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reader) and self.identity == other.identity

    def checksums(self) -> list[int]:
        """The CRC-32 of each array's shape and of all its rows, as the levels get them."""
        totals = [zlib.crc32(str(tuple(column.shape)).encode()) for column in self.columns]
        stride = max(_CHUNK_BYTES * _PROBED_ROWS // trees.nbytes(self.probe), 1)
        for first in range(0, self.rows, stride):
            chunk = jax.tree.leaves(self(np.arange(first, min(first + stride, self.rows))))
            totals = [zlib.crc32(a.tobytes(), n) for a, n in zip(chunk, totals, strict=True)]
        return totals


class OnDisk(Rows):
    """Draws the rows that `Minibatch` would, and fetches them a block of steps at a time."""

    static = ("size", "reader")

    def __init__(self, data: Tree, size: int) -> None:
        self.reader, self.size = Reader(data), size

    @property
    def rows(self) -> int:
        return self.reader.rows

    def example(self, params: Tree) -> Tree:
        return self.batch_of(self.reader.probe)

    def draw(self, words: jax.Array) -> Tree:
        index = super().draw(words)
        return jax.pure_callback(self.reader, self.example(None), index, vmap_method="expand_dims")


class _Feeder:
    def __init__(self, batches: Iterator[Tree]) -> None:
        first = next(batches, None)
        if first is None:
            raise ValueError("The iterator is empty.")
        self.like = trees.abstract(checks.arrays(first, "batch", finite=False))
        self.batches = itertools.chain([first], batches)
        self.error: Exception | None = None

    def next(self) -> Tree:
        batch = next(self.batches, None)
        if batch is None:
            raise ValueError(
                "The iterator ran out. A level takes a batch for each step and 16 for the warm-up."
            )
        batch = checks.arrays(batch, "batch", finite=False, narrow=False)
        if describe(batch) != describe(self.like):
            raise ValueError(
                f"The iterator gave {describe(batch)} after {describe(self.like)}. "
                "Have it drop a short last batch."
            )
        return jax.tree.map(
            lambda a, b: np.asarray(a).astype(b.dtype, casting="same_kind"), batch, self.like
        )

    def __call__(self) -> Tree:
        # Raising here would break every later ordered callback. NaN stops the run, which raises.
        try:
            if self.error is None:
                return self.next()
        except Exception as error:
            self.error = error
        return jax.tree.map(
            lambda a: np.full(
                a.shape, np.nan if jnp.issubdtype(a.dtype, jnp.inexact) else 0, a.dtype
            ),
            self.like,
        )


class Iterated(Sampler):
    """Takes the next batch at each step. Its state is a count, which keeps the takes in order."""

    static = ("size", "feeder")
    words, consumed, markov = 0, True, False

    def __init__(self, batches: Iterator[Tree]) -> None:
        self.feeder = _Feeder(batches)
        self.size = (jax.tree.leaves(self.feeder.like)[0].shape or (1,))[0]

    def example(self, params: Tree) -> Tree:
        return self.feeder.like

    def start(self) -> Tree:
        return jnp.int32(0)

    def check(self) -> None:
        if self.feeder.error is not None:
            raise self.feeder.error

    def draw(self, words: jax.Array) -> Tree:
        return None

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return state + 1, io_callback(self.feeder, self.feeder.like, ordered=True)


def too_large(data: Tree) -> bool:
    leaves = jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list))
    held = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    return held and trees.nbytes(leaves) > checks.host_memory() / 4


def minibatch(data: Tree, size: int) -> Rows:
    """Draws `size` rows of `data`, uniformly and with replacement.

    Levels that share the sampler still draw independently. The data are copied, unless they are
    NumPy arrays or memory maps of over a quarter of the machine's memory, which are `stream`ed.

    Args:
      data: an array, DataFrame or nested list, or a tuple or dict of them. The first axis of each
        runs over the same rows.
      size: the rows in one sample. The sample has the structure of `data`.
    """
    size = checks.count(size, "minibatch size")
    return OnDisk(data, size) if too_large(data) else Minibatch(as_rows(data), size)


def stream(source: Tree | Iterable[Tree], size: int | None = None) -> Sampler:
    """Samples data that do not fit in memory.

    Rows are not checked ahead. A step that meets a NaN is skipped and counted.

    Args:
      source: with `size`, a memory map, or any array that an array of row numbers can index, or a
        tuple or dict of them. Its samples are `minibatch`'s. Without `size`, an iterable of
        shuffled batches of one shape, which `solve` alone can use, and not with a checkpoint.
      size: the rows in one sample.
    """
    if size is not None:
        return OnDisk(source, checks.count(size, "size"))
    if hasattr(source, "shape") or isinstance(source, tuple | dict):
        raise ValueError("To stream a table, give the size of a batch: stream(table, size).")
    return Iterated(iter(source))
