"""One estimate per item. A step reads and writes only the rows that the level above asks for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.averages import Mean

MAX_BYTES = 2**36
_MAX_RATE = 0.8
_MEMORY = 32
_PERSISTENCE = 20  # The steps for which an optimizer with momentum keeps its direction.


class Table(NamedTuple):
    rows: Tree
    visits: jax.Array  # For each item. A row that has had none holds nothing.


class Visit(NamedTuple):
    """Rows to be written to a table. It stands in for the new table until the step is judged."""

    ids: jax.Array
    rows: Tree
    visits: jax.Array
    strayed: jax.Array  # Whether an index was out of range.


class Pace(NamedTuple):
    """How fast the rows go stale. Both are in F's units, and are means over the last steps."""

    drift: jax.Array  # What one move of x does to a sample of F.
    noise: jax.Array  # How far such a sample is from F.

    def after(self, drift: jax.Array, noise: jax.Array) -> Pace:
        return trees.cast(trees.toward(self, Pace(abs(drift), abs(noise)), 1 / _MEMORY), self)

    @property
    def speed(self) -> jax.Array:
        return jnp.where(self.noise > 0, self.drift / self.noise, 1)


class Items(Node):
    static = ("count", "fresh")

    def __init__(self, count: int, rate: Scalar | None, fresh: bool | None) -> None:
        self.count, self.rate, self.fresh = count, rate, fresh

    def strayed(self, ids: jax.Array) -> jax.Array:
        return jnp.any((ids < 0) | (ids >= self.count))

    def blank(self, like: Tree) -> Table:
        rows = jax.tree.map(lambda a: jnp.zeros((self.count, *a.shape[1:]), a.dtype), like)
        return Table(rows, jnp.zeros(self.count, jnp.int32))

    def rates(self, visits: jax.Array, speed: Scalar) -> jax.Array:
        """Kalman's gain for rows that wander: their drift between two visits, over the noise."""
        if self.rate is not None:
            return jnp.maximum(self.rate, 1 / (1 + visits))
        epoch = max(self.count / len(visits), 1)
        gain = speed * (epoch * _PERSISTENCE) ** 0.5
        return jnp.maximum(jnp.minimum(gain, _MAX_RATE), (1 + visits) ** -0.75)

    def visit(
        self,
        table: Table,
        ids: jax.Array,
        sample: Tree,
        average: Mean,
        speed: Scalar,
        stacked: bool,
    ) -> tuple[Visit, Tree, jax.Array]:
        """Returns these items' new rows, the rows that the level above is to read, and the rates.

        A row that holds its own sample biases the gradient by that sample's weight. So the rows
        that are read hold far less of it, unless the old ones are stale. In a `stacked` list they
        are staler than the speed shows, as each level inherits the lag of those below.
        """
        old = jax.tree.map(lambda column: column.at[ids].get(mode="clip"), table)
        # Else XLA may read the rows again after the write, and so copy the whole table.
        old, visits = jax.lax.optimization_barrier(old)

        # An item that is asked for several times is written once, and its samples all count.
        search = "compare_all" if len(ids) <= 256 else "scan_unrolled"
        groups = jnp.searchsorted(jnp.sort(ids), ids, method=search)
        times = jnp.bincount(groups, length=len(ids))[groups].astype(visits.dtype)
        sample = jax.tree.map(lambda rows: average.pool(rows, groups, times), sample)
        rates = -jnp.expm1(times * jnp.log1p(-self.rates(visits, speed)))

        old = jax.vmap(trees.select)(visits == 0, sample, old)
        shares = rates if stacked else rates * jnp.maximum(rates, average.least_share)
        rows, read = (
            trees.add(old, jax.vmap(average.change)(old, sample, r)) for r in (rates, shares)
        )
        return Visit(ids, rows, jnp.minimum(visits + times, 2**30), self.strayed(ids)), read, rates


def write(table: Table, visit: Visit, wanted: Scalar) -> Table:
    ids = jnp.where(wanted, visit.ids, len(table.visits))
    new = Table(visit.rows, visit.visits)
    return jax.tree.map(lambda column, rows: column.at[ids].set(rows, mode="drop"), table, new)
