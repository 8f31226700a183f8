"""Reads the result of a sweep: as a labelled table, or as intervals over its seeds."""

from __future__ import annotations  # Or `inspect` would look up names that are imported late.

import collections
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from nasajax._certify.intervals import t_quantile
from nasajax._jax import trees
from nasajax._jax.trees import Array, Tree
from nasajax._run.health import Status
from nasajax._solve.solution import Solution
from nasajax._sweep.sweeps import Axis, axis_values

if TYPE_CHECKING:
    import pandas as pd

_MAX_COLUMNS = 10_000


def table(result: Tree, /, **axes: Axis) -> pd.DataFrame:
    """One row for each run of a sweep, and one column for each number that it returned.

        grid = nj.sweep(run, key, seeds=32, beta=betas)
        nj.table(grid, beta=betas).groupby("beta").mean()

    Args:
      result: what `sweep` returned. A `Solution` gives its status, quality, counts and params.
      **axes: the axes given to `sweep`, in its order, as labels. With "seed", the index.
    """
    import pandas as pd  # Slow to import, and needed nowhere else.

    labels = {name: _labels(axis, name) for name, axis in axes.items()}
    shape = tuple(map(len, labels.values()))
    summary = jax.tree.map(_summary, result, is_leaf=lambda node: isinstance(node, Solution))
    leaves = [(path, np.asarray(leaf)) for path, leaf in jax.tree.leaves_with_path(summary)]
    if not leaves or any(a.ndim <= len(shape) or a.shape[: len(shape)] != shape for _, a in leaves):
        raise ValueError(
            f"The axes {list(axes)} have lengths {shape}, but the result is "
            f"{trees.describe(summary)}. Pass the same axes as to sweep, in the same order."
        )
    shape = leaves[0][1].shape[: len(shape) + 1]
    if sum(leaf.size for _, leaf in leaves) > _MAX_COLUMNS * np.prod(shape):
        raise ValueError(
            f"The table would have over {_MAX_COLUMNS:,} columns. Pass part of the result."
        )

    columns = {}
    for path, leaf in leaves:
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "value"
        for place in np.ndindex(leaf.shape[len(shape) :]):
            columns[f"{name}{list(place) or ''}"] = leaf[(..., *place)].ravel()
    index = pd.MultiIndex.from_product(
        [*labels.values(), range(shape[-1])], names=[*labels, "seed"]
    )
    return pd.DataFrame(columns, index if labels else index.get_level_values(0))


def _labels(axis: Axis, name: str) -> Any:
    """The values as the user wrote them if they are scalars, or else their positions."""
    if isinstance(axis, list | tuple) and all(isinstance(value, str) for value in axis):
        return axis
    leaves = jax.tree.leaves(axis_values(axis, name))
    scalars = len(leaves) == 1 and leaves[0].ndim == 1 and not isinstance(next(iter(axis)), dict)
    return np.asarray(axis) if scalars else range(len(leaves[0]))


def _summary(node: object) -> object:
    if not isinstance(node, Solution):
        return node
    status = np.array([member.name.lower() for member in Status])[np.asarray(node.status)]
    fields = ("objective", "excess", "settled", "steps", "samples", "skipped", "params")
    return collections.OrderedDict(status=status, **{name: getattr(node, name) for name in fields})


def seed_interval(values: Tree, confidence: float = 0.95, *, axis: int = 0) -> tuple[Tree, Tree]:
    """Student's interval for the mean over the seeds of a sweep, as `(lower, upper)`.

    It covers the mean of what the runs return. That is the optimum only if one run's bias is small
    beside the interval, so prefer a few long runs to many short ones.

    Args:
      values: a pytree from `sweep`, such as `grid.params` or `grid.objective`.
      confidence: the nominal coverage.
      axis: the axis of seeds, which is the number of axes that were swept.
    """

    def side(sign: int, leaf: Array) -> np.ndarray:
        leaf = np.asarray(leaf, float)
        seeds = leaf.shape[axis]
        if seeds < 2:
            raise ValueError(f"An interval needs two seeds or more, but axis {axis} has {seeds}.")
        error = leaf.std(axis, ddof=1) / np.sqrt(seeds)
        return leaf.mean(axis) + sign * t_quantile(confidence, seeds - 1) * error

    lower, upper = (jax.tree.map(functools.partial(side, sign), values) for sign in (-1, 1))
    return lower, upper
