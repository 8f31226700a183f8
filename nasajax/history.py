"""The thinned record of a run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax import _inputs, _trees
from nasajax._staging import stage
from nasajax._trees import Node, Scalar, Tree

POINTS = 100
_MAX_BYTES = 2**33


class Snapshot(NamedTuple):
    """What can be recorded after a step."""

    params: Tree  # x.
    answer: Tree  # The parameters that `solve` would return if it stopped here.
    values: tuple[Tree, ...]  # w for each inner level, innermost first.
    objective: jax.Array  # The running estimate of F.
    gradient: Tree  # z.
    tau: jax.Array
    beta: jax.Array


Record = str | Sequence[str] | Callable[[Snapshot], Tree] | None


class Recorder(Node):
    """Records after every `every`-th step of a call, and after its last."""

    static = ("names", "capacity")

    def __init__(
        self, record: Record, every: int | None, steps: Scalar, example: Callable[[], Snapshot]
    ) -> None:
        self.capacity, self.every = POINTS, (steps + POINTS - 1) // POINTS + (steps == 0)
        if every is not None:
            self.every = _inputs.count(every, "every")
            self.capacity = max(-(-_inputs.count(steps, "steps, with every=,", 0) // self.every), 1)
        self.names: tuple[str, ...] = ()
        self.fn = None
        if callable(record):
            self.fn = stage(lambda snapshot: _as_dict(record(snapshot)), example())
        elif record is not None:
            self.names = (record,) if isinstance(record, str) else tuple(record)
        for name in self.names:
            if name not in Snapshot._fields:
                raise ValueError(f"record has no {name!r}. Choose from {Snapshot._fields}.")

    def entry(self, snapshot: Snapshot, due: Scalar) -> dict[str, Tree]:
        if self.fn is None:
            return {name: getattr(snapshot, name) for name in self.names}
        fn = self.fn  # It may be costly, so it runs only when due.
        return jax.lax.cond(due, fn, lambda _: _trees.zeros(fn.result), snapshot)

    def blank(self, snapshot: Snapshot) -> dict[str, Tree]:
        entry = self.entry(snapshot, False) if self.fn is None else self.fn.result
        size = self.capacity * sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(entry))
        if size > _MAX_BYTES:
            raise ValueError(f"The history would take {size / 2**30:.0f} GiB. Raise every=, or record less.")

        def unwritten(leaf: Any) -> jax.Array:
            fill = jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else 0
            return jnp.full((self.capacity, *leaf.shape), fill, leaf.dtype)

        return jax.tree.map(unwritten, entry)

    def slots(self, taken: jax.Array, steps: Scalar) -> jax.Array:
        """Where each step's entry goes; out of range for a step that is not recorded."""
        due = (taken > 0) & (taken <= steps) & ((taken % self.every == 0) | (taken == steps))
        return jnp.where(due, (taken - 1) // self.every, self.capacity)

    def marks(self, steps: Scalar) -> jax.Array:
        """The number of steps taken at each entry."""
        return jnp.minimum(jnp.arange(1, self.capacity + 1, dtype=jnp.int32) * self.every, steps)

    def length(self, steps: Scalar) -> int:
        return self.capacity if _trees.traced(steps) else int(-(-steps // self.every))


def _as_dict(entry: Tree) -> dict[str, Tree]:
    return entry if isinstance(entry, dict) else {"value": entry}
