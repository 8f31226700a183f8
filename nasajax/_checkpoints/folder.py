"""A folder of progress, written by Orbax, that only the call which made it may use.

Each save has two items. "bytes" is the arrays' bytes end to end, with keys stored as their data.
"header" is JSON: the format, each array's name with its shape and dtype, the bytes' CRC-32, and the
identity of the call. `names.py` says how arrays are named.
"""

import contextlib
import functools
import math
import os
import pathlib
import time
import zlib
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np

from nasajax._checkpoints import format_1, names
from nasajax._jax import staging, trees
from nasajax._jax.trees import Tree

FORMAT = 2
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 60.0
_TABLE_ENTRIES = 256

Path = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another call. It has been left as it was."""


def _bytes(leaf: Tree) -> np.ndarray:
    return np.ascontiguousarray(trees.without_keys(leaf)).reshape(-1).view(np.uint8)


def _checksum(leaf: Tree) -> int:
    return zlib.crc32(_bytes(leaf).data, zlib.crc32(str(np.shape(leaf)).encode()))


def _checksums(tree: Tree) -> list[int]:
    return [_checksum(leaf) for leaf in jax.tree.leaves(tree)]


@functools.cache
def _software() -> list[int | str]:
    """What, besides the user's code, decides the program that it traces to."""
    sources = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    ours = zlib.crc32(b"".join(path.read_bytes() for path in sources))
    return [ours, jax.__version__, jax.default_backend(), jax.device_count()]


def _header(program: Tree, more: Tree, named: dict[str, Tree]) -> names.Header:
    leaves = jax.tree.leaves(program)
    sums = _checksums(leaves)
    tables = sorted(
        {n for n, leaf in zip(sums, leaves, strict=True) if np.size(leaf) >= _TABLE_ENTRIES}
    )
    return {
        "format": FORMAT,
        "inputs": {"data": tables} | {name: _checksums(tree) for name, tree in named.items()},
        "software": _software(),
        "program": [staging.digest(jax.tree.structure((program, more))), *sums, *_checksums(more)],
    }


def _contents(tree: Tree, lead: tuple[int, ...] = ()) -> list[names.Entry]:
    pairs = zip(names.of(tree), jax.tree.leaves(tree), strict=True)
    return [(name, [*lead, *a.shape], str(a.dtype)) for name, a in pairs]


class Folder:
    """The saves of one call.

    Args:
      program: all that the call will run, as a pytree.
      more: the rest of what decides the result, which only the same software can compare.
      keep: how many saves to keep, or None for all.
      **named: the inputs that are compared one by one, and so can be named if they differ.
    """

    def __init__(
        self, path: Path, program: Tree, more: Tree, keep: int | None, **named: Tree
    ) -> None:
        import orbax.checkpoint as ocp  # Slow to import.

        self.ocp, self.path = ocp, pathlib.Path(os.fspath(path)).expanduser().absolute()
        self.header = _header(program, more, named)
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, enable_async_checkpointing=False)
        with self._reading():
            self.manager = ocp.CheckpointManager(self.path, options=options)
        self.saves = sorted(self.manager.all_steps())
        self.began = time.monotonic()
        self.next = self.began + _LEAST_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.manager.close()

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"The checkpoint in {self.path} {reason}. It has been left as it is. "
            "To start afresh, choose another folder or delete this one."
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, PermissionError):
            raise
        except Exception as error:
            raise self.refusal(f"is damaged ({type(error).__name__})") from error

    def _check(self, theirs: names.Header) -> None:
        ours = self.header
        if theirs["format"] != FORMAT:
            raise self.refusal(
                f"has format {theirs['format']}, and this nasajax reads 1 and {FORMAT}"
            )
        if theirs["inputs"].keys() != ours["inputs"].keys():
            raise self.refusal("is from a different problem: solve and sweep cannot share one")
        others = [name for name, sums in ours["inputs"].items() if theirs["inputs"][name] != sums]
        # After an upgrade the same code traces differently, so only the inputs can be compared.
        if theirs["software"] == ours["software"] and theirs["program"] != ours["program"]:
            others = others or ["code or settings"]
        if others:
            raise self.refusal(f"is from a different problem, with other {' and '.join(others)}")

    def read(self, number: int, like: Tree, rows: int | None = None) -> Tree:
        """A save, as NumPy arrays shaped as in `like`, or as that many `rows` of them.

        A refinement that the save lacks keeps its state from `like`. In finished runs it is zero.
        """
        args, like = self.ocp.args, trees.without_keys(like)
        with self._reading():
            saved = self.manager.restore(number, args=args.Composite(header=args.JsonRestore()))
            header = saved["header"]
            header = format_1.migrated(header) if header["format"] == 1 else header
            self._check(header)
            entries = header["contents"]
            sizes = [math.prod(shape) * np.dtype(dtype).itemsize for _, shape, dtype in entries]
            blank = args.StandardRestore([np.empty(sum(sizes), np.uint8)])
            (data,) = self.manager.restore(number, args=args.Composite(bytes=blank))["bytes"]
            if _checksum(data) != header["checksum"]:
                raise self.refusal("is damaged (its checksum fails)")
        parts = zip(np.split(data, np.cumsum(sizes)[:-1]), entries, strict=True)
        stored = {name: p.view(dtype).reshape(shape).copy() for p, (name, shape, dtype) in parts}
        stored |= format_1.converted(stored) if saved["header"]["format"] == 1 else {}
        wanted = _contents(like, () if rows is None else (rows,))
        if not names.agree(wanted, [(n, list(a.shape), str(a.dtype)) for n, a in stored.items()]):
            raise self.refusal("is from a different problem, with other shapes or types")

        def fresh(leaf: Tree, shape: list[int]) -> Tree:
            return leaf if rows is None else np.zeros(shape, leaf.dtype)

        pairs = zip(wanted, jax.tree.leaves(like), strict=True)
        arrays = [stored[n] if n in stored else fresh(leaf, shape) for (n, shape, _), leaf in pairs]
        return jax.tree.unflatten(jax.tree.structure(like), arrays)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.next

    def write(self, number: int, tree: Tree) -> None:
        before, args = time.monotonic(), self.ocp.args
        tree = trees.without_keys(tree)
        data = np.concatenate([_bytes(leaf) for leaf in jax.tree.leaves(tree)])
        header = self.header | {"contents": _contents(tree), "checksum": _checksum(data)}
        items = args.Composite(header=args.JsonSave(header), bytes=args.StandardSave([data]))
        self.manager.save(number, args=items, force=True)
        self.saves.append(number)
        # Seldom enough that saving takes a twentieth of the time, and ever more so in a long run.
        now = time.monotonic()
        wait = np.clip((now - self.began) / 20, _LEAST_SECONDS, _MOST_SECONDS)
        self.next = now + max(wait, 20 * (now - before))
