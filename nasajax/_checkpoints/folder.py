"""A folder of progress, written by Orbax, that only the call which made it may use.

Each save has two items. "bytes" is the arrays' bytes end to end, with keys stored as their data.
"header" is JSON: the format, each array's name with its shape and dtype, the bytes' CRC-32, and the
marks of the call. `names.py` says how arrays are named, and `marks.py` how calls are compared.
"""

import contextlib
import functools
import math
import os
import pathlib
import platform
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax

from nasajax._checkpoints import format_1, marks, names, sums
from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.nesting import RUNNING_MEANS

FORMAT = 2
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 60.0

Path = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A checkpoint is damaged, or belongs to another call. It has been left as it was."""


class Call(NamedTuple):
    """How a folder knows the call that it belongs to."""

    kind: str
    marks: marks.Marks
    marks_at: Callable[[Tree], marks.Marks]  # Those that depend on what is saved.
    format_1: Callable[[names.Header, Tree], str | None]  # Names what differs from such a save.


@functools.cache
def _sources() -> int:
    paths = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def _software() -> list[int | str]:
    """What, besides the user's code, decides its traces and its last bits."""
    device = f"{platform.machine()} {jax.local_devices()[0].device_kind}"
    versions = [library.__version__ for library in (jax, np, optax)]
    modes = sorted(name for name, on in jax.config.values.items() if on is True and name[-1] == "3")
    return [_sources(), *versions, device, jax.device_count(), *modes]


def _contents(tree: Tree, lead: tuple[int, ...] = ()) -> list[names.Entry]:
    pairs = zip(names.of(tree), jax.tree.leaves(tree), strict=True)
    return [(name, [*lead, *a.shape], str(a.dtype)) for name, a in pairs]


class Folder:
    """The saves of one call. It keeps the last `keep` of them, or with None all."""

    def __init__(self, path: Path, call: Call, keep: int | None) -> None:
        import orbax.checkpoint as ocp  # Slow to import.

        self.ocp, self.path = ocp, pathlib.Path(os.fspath(path)).expanduser().absolute()
        self.call, self.software, self.marks = call, _software(), marks.stored(call.marks)
        self.last: names.Header = {}  # The header of the save that was read last.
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
        except CheckpointError, PermissionError:
            raise
        except Exception as error:
            raise self.refusal(f"is damaged ({type(error).__name__})") from error

    def require_same(self, difference: str | None) -> None:
        if difference is not None:
            raise self.refusal(f"is from a different problem, with other {difference}")

    def _compare(self, ours: marks.Stored, header: names.Header, entry: str) -> None:
        with self._reading():
            same_software = header["software"] == self.software
            self.require_same(marks.difference(ours, header[entry], same_software))

    def stored_header(self, number: int) -> names.Header:
        args = self.ocp.args.Composite(header=self.ocp.args.JsonRestore())
        with self._reading():
            return self.manager.restore(number, args=args)["header"]

    def _header(self, number: int) -> names.Header:
        header = self.stored_header(number)
        if header["format"] not in (1, FORMAT):
            raise self.refusal(
                f"has format {header['format']}, and this nasajax reads 1 and {FORMAT}"
            )
        header = format_1.migrated(header) if header["format"] == 1 else header
        if header["kind"] != self.call.kind:
            raise self.refusal("is from a different problem: solve and sweep cannot share one")
        if header["format"] == FORMAT:
            self._compare(self.marks, header, "marks")
        return header

    def read(self, number: int, like: Tree, rows: int | None = None) -> Tree:
        """A save, as NumPy arrays shaped as in `like`, or as that many `rows` of them.

        A refinement that the save lacks keeps its state from `like`. In finished runs it is zero.
        """
        args, like = self.ocp.args, trees.without_keys(like)
        with self._reading():
            self.last = header = self._header(number)
            entries = header["contents"]
            sizes = [math.prod(shape) * np.dtype(dtype).itemsize for _, shape, dtype in entries]
            blank = args.StandardRestore([np.empty(sum(sizes), np.uint8)])
            (data,) = self.manager.restore(number, args=args.Composite(bytes=blank))["bytes"]
            if sums.checksum(data) != header["checksum"]:
                raise self.refusal("is damaged (its checksum fails)")
        parts = zip(np.split(data, np.cumsum(sizes)[:-1]), entries, strict=True)
        stored = {name: p.view(dtype).reshape(shape).copy() for p, (name, shape, dtype) in parts}
        wanted = _contents(like, () if rows is None else (rows,))
        stored = format_1.converted(stored, wanted) if header["format"] == 1 else stored
        if not names.agree(wanted, [(n, list(a.shape), str(a.dtype)) for n, a in stored.items()]):
            named = self.call.format_1(header, None) if header["format"] == 1 else None
            self.require_same(named or "shapes or types")

        def fresh(leaf: Tree, shape: list[int]) -> Tree:
            return leaf if rows is None else np.zeros(shape, leaf.dtype)

        pairs = zip(wanted, jax.tree.leaves(like), strict=True)
        arrays = [stored[n] if n in stored else fresh(leaf, shape) for (n, shape, _), leaf in pairs]
        tree = jax.tree.unflatten(jax.tree.structure(like), arrays)
        if header["format"] == 1:
            self.require_same(self.call.format_1(header, tree))
        else:
            self._compare(marks.stored(self.call.marks_at(tree)), header, "marks_at")
        return tree

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.next

    def write(self, number: int, tree: Tree) -> None:
        before, args = time.monotonic(), self.ocp.args
        tree = trees.without_keys(tree)
        data = np.concatenate([sums.as_bytes(leaf) for leaf in jax.tree.leaves(tree)])
        header = {
            "format": FORMAT,
            "kind": self.call.kind,
            "software": self.software,
            "running_means": RUNNING_MEANS.get(),
            "marks": self.marks,
            "marks_at": marks.stored(self.call.marks_at(tree)),
            "contents": _contents(tree),
            "checksum": sums.checksum(data),
        }
        items = args.Composite(header=args.JsonSave(header), bytes=args.StandardSave([data]))
        self.manager.save(number, args=items, force=True)
        self.saves.append(number)
        # Seldom enough that saving takes a twentieth of the time, and ever more so in a long run.
        now = time.monotonic()
        wait = np.clip((now - self.began) / 20, _LEAST_SECONDS, _MOST_SECONDS)
        self.next = now + max(wait, 20 * (now - before))


def as_begun[**Args, Result](call: Callable[Args, Result]) -> Callable[Args, Result]:
    """Has a call with `checkpoint=` keep running means of its items, if the run began with them.

    All runs of format 1 did. It decides the shapes of the state, so it must be known first.
    """

    @functools.wraps(call)
    def wrapped(*args: Args.args, **options: Args.kwargs) -> Result:
        path: Any = options.get("checkpoint")
        if path is None or not os.path.isdir(os.path.expanduser(path)):
            return call(*args, **options)
        with Folder(path, Call("", {}, lambda _: {}, lambda *_: None), None) as folder:
            header = folder.stored_header(folder.saves[-1]) if folder.saves else {}
        with RUNNING_MEANS.set(header.get("format") == 1 or header.get("running_means", False)):
            return call(*args, **options)

    return wrapped
