"""Proves that a level sums or averages over its rows, so that a pass over a table is exact."""

import functools
from typing import Any

import jax

from nasajax._jax import additivity
from nasajax._levels.composition import BoundLevel


def rowwise(level: BoundLevel) -> bool:
    """Whether G, or exp G in log space, is c(x, y) + Σ h(x, y, row), and so is its derivative.

    The level's sampler must be a `Rows`. Only shapes and structure are read, so False means
    unproved, and an array that the level closes over may hold anything.
    """
    if level.sampler.size == 1:
        return True
    if level.dependent or level.ask is not None:  # Its other arguments follow the rows.
        return False
    return _proved(level.fn.program, level.sampler.size, level.average.logarithmic)


def separate(level: BoundLevel) -> bool:
    """Whether a per-item level's row is shown to read no item's request but its own."""
    return _separate(level.fn.program, len(jax.tree.leaves(level.result)[0]))


@functools.lru_cache(maxsize=64)
def _separate(program: Any, size: int) -> bool:
    *_, sample, state = program.inputs.children()
    rows = [size] * sample.children()[1].num_leaves + [None] * state.num_leaves
    forms = additivity.outputs(program, rows, alike=False)
    values, _ = jax.tree.unflatten(program.outputs, range(len(forms)))
    return not any(isinstance(forms[i], additivity.Pooled) for i in jax.tree.leaves(values))


@functools.lru_cache(maxsize=64)
def _proved(program: Any, size: int, logarithmic: bool) -> bool:
    *_, sample, state = program.inputs.children()
    forms = additivity.outputs(program, [size] * sample.num_leaves + [None] * state.num_leaves)
    values, _ = jax.tree.unflatten(program.outputs, range(len(forms)))
    wanted = additivity.LOG if logarithmic else additivity.SUM
    return all(
        forms[i] is wanted or isinstance(forms[i], additivity.Free) for i in jax.tree.leaves(values)
    )
