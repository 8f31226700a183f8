"""Summaries of arrays: exact checksums, and weighted sums that rounding barely moves."""

import zlib
from collections.abc import Iterator

import jax
import numpy as np

from nasajax._jax import trees
from nasajax._jax.trees import Array, Tree

_CHUNK_ENTRIES = 2**20


def as_bytes(leaf: Tree) -> np.ndarray:
    return np.ascontiguousarray(trees.without_keys(leaf)).reshape(-1).view(np.uint8)


def checksum(leaf: Tree) -> int:
    return zlib.crc32(as_bytes(leaf).data, zlib.crc32(str(np.shape(leaf)).encode()))


def checksums(tree: Tree) -> list[int]:
    return [checksum(leaf) for leaf in jax.tree.leaves(tree)]


def words(count: int, seed: int, first: int = 0) -> np.ndarray:
    """Random 32-bit words by SplitMix64. Unlike a library's, they stay the same in any version."""
    z = (np.arange(first, first + count, dtype=np.uint64) + (seed << 40) + 1) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    return ((z ^ z >> 27) * 0x94D049BB133111EB >> 32).astype(np.uint32)


def uniform(count: int, seed: int, first: int = 0) -> np.ndarray:
    """Those words, as numbers between -1 and 1."""
    return (words(count, seed, first) + 0.5) / 2**31 - 1


def _chunks(flat: np.ndarray, width: int) -> Iterator[tuple[int, np.ndarray]]:
    rows = _CHUNK_ENTRIES // width
    for row in range(0, -(-flat.size // width), rows):
        chunk = flat[row * width : (row + rows) * width].astype(float)
        yield row, np.append(chunk, np.zeros(-chunk.size % width)).reshape(-1, width)


def sketch(values: Array, width: int) -> np.ndarray:
    """Deals the entries into up to `width` piles. Returns a random sum of each, and its norm."""
    flat = np.ravel(values)
    totals = np.zeros((2, min(width, flat.size)))
    for row, chunk in _chunks(flat, totals.shape[1] or 1):
        weights = uniform(len(chunk), 0, row)
        totals += (weights + np.sign(weights)) / 2 @ chunk, np.einsum("ij,ij->j", chunk, chunk)
    return np.stack([totals[0], np.sqrt(totals[1])])
