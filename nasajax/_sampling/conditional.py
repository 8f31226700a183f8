"""Samplers whose draw depends on the sample of the level above."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax.trees import Tree
from nasajax._sampling.random import uniform_index
from nasajax._sampling.samplers import Sampler
from nasajax._sampling.tables import Minibatch, as_rows, own
from nasajax._support import checks, labels


class Case(NamedTuple):
    """A sample of groups. Users' functions see only its `row`."""

    number: Tree
    row: Tree


def shown(sample: Tree) -> Tree:
    return sample.row if isinstance(sample, Case) else sample


class Keys(Sampler):
    """A key that stands for `size` samples, one for each row that the level above drew."""

    static = ("size",)

    def __init__(self, size: int) -> None:
        self.size = size


class Given(Sampler):
    def __init__(self, conditional: Callable[[jax.Array, Tree], Tree]) -> None:
        self.conditional = jax.tree_util.Partial(conditional)


def given(draw: Callable[[jax.Array, Tree], Tree]) -> Sampler:
    """A sampler for conditional nesting, E_a f(E[g | a]).

    The level above then gets for its `y` the mean of this level given its own sample. Multilevel
    Monte Carlo chooses how many draws that takes.

    Args:
      draw: `draw(key, above) -> sample`, where `above` is the sample of the level above. If that is
        a batch, draw once for each of its rows.
    """
    if not callable(draw):
        raise TypeError(f"given needs a function draw(key, above), but got {draw!r}.")
    return Given(lambda key, above: draw(key, shown(above)))


class Members:
    """Draws rows of given groups."""

    def __init__(self, groups: labels.Groups) -> None:
        self.order, self.starts, self.sizes = (
            own(as_rows(column)) for column in (groups.order, groups.starts, groups.sizes)
        )

    def draw(self, key: jax.Array, groups: jax.Array, count: int) -> jax.Array:
        """`count` rows of each group, uniformly and with replacement."""
        words = jax.random.bits(key, (2, len(groups), count), jnp.uint32)
        places = uniform_index(self.sizes[groups, None].astype(jnp.uint32), *words)
        return self.order[self.starts[groups, None] + places.astype(self.starts.dtype)]


def grouped(data: Tree, by: ArrayLike, size: int) -> tuple[Sampler, Sampler]:
    """Samplers for a table whose rows are grouped by case, in groups of any sizes.

    Args:
      data: as for `minibatch`.
      by: each row's case, in any codes and any order.
      size: the cases in one sample.

    Returns:
      `(rows, cases)`, for an inner level and the level above it. `cases` draws `size` cases, each
      as likely as any other, and gives the first row of each, from which to read what is the same
      throughout a case. `rows` gives a random row of each of those cases.
    """
    data, size = as_rows(data), checks.count(size, "size")
    groups = labels.Groups(by, "by", len(jax.tree.leaves(data)[0]))
    first, members = groups.order[groups.starts], Members(groups)
    cases = Case(np.arange(len(first), dtype=np.int32), jax.tree.map(lambda a: a[first], data))
    data = jax.tree.map(own, data)

    def draw(key: jax.Array, above: Tree) -> Tree:
        if not isinstance(above, Case):
            raise ValueError("the level above must draw from the cases that grouped returned")
        rows = members.draw(key, above.number, 1)[:, 0]
        return jax.tree.map(lambda column: column[rows], data)

    return Given(draw), Minibatch(cases, size)
