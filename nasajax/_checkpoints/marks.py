"""What a save records of its call, and when two such records are of the same problem.

Each kind of mark is a tuple that JSON can hold. Its `matches` is told whether the software is the
same, in which case equal inputs have equal bits and equal code has equal traces.
"""

import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._checkpoints import sums
from nasajax._jax import staging, trees
from nasajax._jax.trees import Tree

TABLE_ENTRIES = 256  # An array with this many is data, which probes see only a part of.
_PILES = 127
_LAST_BITS = 1e-5  # The tails of `jax.random.normal` differ by half this between versions.
# Smooth functions that agree at random points agree everywhere. With these they need not.
_BRANCHES = frozenset(
    """
    abs argmax argmin ceil clamp cond custom_jvp_call custom_vjp_call dynamic_slice eq floor gather
    ge gt io_callback le lt max min ne pure_callback reduce_max reduce_min rem round select_n sign
    sort top_k while
    """.split()
)


class Exact(NamedTuple):
    """A setting, or a checksum. One that is not `lasting` may change with the software."""

    value: Any
    lasting: bool = True

    def matches(self, other: Self, same_software: bool) -> bool:
        return self.value == other.value or not (same_software or self.lasting)


class Values(NamedTuple):
    """An array. Other software may compute its last bits otherwise, as in `jax.random.normal`."""

    shape: list[int]
    checksum: int
    sketch: list[list[float]] | None = None
    precision: float = 0.0

    @classmethod
    def of(cls, leaf: Tree) -> Self:
        mark, array = sums.checksum(leaf), np.asarray(trees.without_keys(leaf))
        if not jnp.issubdtype(dtype := array.dtype, jnp.floating):
            return cls(list(array.shape), mark)
        if not np.isfinite(array).all():
            array = np.nan_to_num(array.astype(float), nan=0.5, posinf=1.5, neginf=-1.5)
        precision = max(_LAST_BITS, 2 * float(jnp.finfo(dtype).eps))
        return cls(list(array.shape), mark, sums.sketch(array, _PILES).tolist(), precision)

    def matches(self, other: Self, same_software: bool) -> bool:
        if self.checksum == other.checksum:
            return True
        if same_software or self.shape != other.shape or not (self.sketch and other.sketch):
            return False
        (ours, norms), (theirs, _) = np.array(self.sketch), np.array(other.sketch)
        return bool(np.all(np.abs(ours - theirs) <= self.precision * _scales(norms)))


class Code(NamedTuple):
    """The trace of some code, and its numbers. They show changes too small or too rare to probe."""

    trace: str
    operations: int | None  # A checksum of their names alone, which few upgrades change.
    numbers: list[list[float]]  # Each small array's.
    tables: list[Values]
    rewritable: bool = False  # Whether probes can tell another trace from another function.
    lasting: bool = True

    @classmethod
    def of(cls, tree: Tree, probed: bool = False, without: Collection[str] = ()) -> Self:
        """Of a pytree that may hold staged functions, less their jitted calls of this name."""
        names, arrays = [], []
        for path, leaf in jax.tree.leaves_with_path(tree, staging.is_staged):
            own, values = staging.contents(leaf, without)
            names += [jax.tree_util.keystr(path), *own]
            arrays += trees.without_keys(values)
        large = {id(a): a for a in arrays if np.size(a) >= TABLE_ENTRIES}
        small = [np.ravel(a) for a in arrays if id(a) not in large]
        return cls(
            staging.digest(jax.tree.structure(tree)),
            zlib.crc32(" ".join(names).encode()),
            [a.view(a.real.dtype).astype(float).tolist() for a in small if a.size],
            [Values.of(a) for a in large.values()],
            probed and _BRANCHES.isdisjoint(names),
        )

    def matches(self, other: Self, same_software: bool) -> bool:
        if not (same_software or self.lasting):
            return True
        tables = [[Values(*table) for table in side.tables] for side in (self, other)]
        for these, those in (tables, tables[::-1]):
            if not all(any(a.matches(b, same_software) for b in those) for a in these):
                return False
        ours, theirs = self.numbers, other.numbers
        if same_software and self.trace == other.trace:
            order = [[table.checksum for table in side] for side in tables]
            return str(ours) == str(theirs) and order[0] == order[1]  # As text, NaN equals NaN.
        if same_software:
            return self.rewritable and other.rewritable and _sizes(ours) == _sizes(theirs)
        if self.operations and (self.operations, len(ours)) == (other.operations, len(theirs)):
            return all(_close(a, b, _LAST_BITS) for a, b in zip(ours, theirs, strict=True))
        # A library's own numbers come and go, but one that has moved a little is the user's.
        gone, new = _only_in(ours, theirs), _only_in(theirs, ours)
        return not any(_close(a, b, 0.1) for a in gone for b in new)


def _scales(sizes: np.ndarray) -> np.ndarray:
    """An entry may be small by cancellation, and is then rounded as its neighbours are."""
    return np.maximum(sizes, np.median(sizes))


def _close(a: Sequence[float], b: Sequence[float], share: float) -> bool:
    errors = share * _scales(np.abs(np.nan_to_num(a, posinf=0, neginf=0)))
    return len(a) == len(b) and np.allclose(a, b, 0, errors, equal_nan=True)


def _only_in(these: list[list[float]], those: list[list[float]]) -> list[tuple[float, ...]]:
    ours, theirs = set(map(tuple, these)), set(map(tuple, those))
    return [a for a in ours - theirs if not any(_close(a, b, _LAST_BITS) for b in theirs - ours)]


def _sizes(arrays: list[list[float]]) -> set[float]:
    """What a rewrite keeps of numbers. It may negate or invert any, and bring in 0, 1 and 2."""
    return {min(abs(v), 1 / abs(v)) for array in arrays for v in array if v} | {0.5, 1.0}


class Readings(NamedTuple):
    """What some code computes. Each site has a row of sums for each probe, and one of errors."""

    sites: dict[str, tuple[list[list[float]], list[float]]]

    def matches(self, other: Self, same_software: bool) -> bool:
        misses = 0
        for site in self.sites.keys() & other.sites.keys():
            (ours, own), (theirs, their) = self.sites[site], other.sites[site]
            if np.shape(ours) != np.shape(theirs):
                return False
            with np.errstate(invalid="ignore"):  # What is not finite is no evidence.
                gaps = np.abs(np.subtract(ours, theirs))
                misses += int(np.any((gaps > np.add(own, their)) & (gaps < np.inf), 1).sum())
        return misses < 2  # Rounding may put one probe on the other side of a kink.


Mark = Exact | Values | Code | Readings
Marks = dict[str, list[Mark]]  # By the name that a refusal gives them.
Stored = dict[str, list[list[Any]]]


def values(tree: Tree) -> list[Mark]:
    return [Values.of(leaf) for leaf in jax.tree.leaves(tree)]


def joined(parts: Iterable[Marks]) -> Marks:
    whole: Marks = {}
    for part in parts:
        for name, marks in part.items():
            whole[name] = [*whole.get(name, []), *marks]
    return whole


def stored(marks: Marks) -> Stored:
    tagged = {name: [[type(m).__name__, *m] for m in group] for name, group in marks.items()}
    return json.loads(json.dumps(tagged))


def difference(ours: Stored, theirs: Stored, same_software: bool) -> str | None:
    """The first name whose marks differ. A name that only one release knows is no difference."""
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Exact, Values, Code, Readings)}

    def match(a: list[Any], b: list[Any]) -> bool:
        return a[0] == b[0] and kinds[a[0]](*a[1:]).matches(kinds[b[0]](*b[1:]), same_software)

    for name, marks in ours.items():
        others = theirs.get(name, marks)
        if len(marks) != len(others) or not all(map(match, marks, others, strict=True)):
            return name
    return None
