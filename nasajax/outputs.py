"""Which point of a run is its answer. No rule stores the path."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax import _trees
from nasajax._trees import Node, Scalar, Tree
from nasajax.iteration import Inputs, Iterate


class Answer(NamedTuple):
    params: Tree
    objective: jax.Array
    gradient: Tree


def _current(state: Iterate) -> Answer:
    return Answer(state.params, state.estimate.objective, state.estimate.gradient)


class Last(Node):
    def start(self, state: Iterate) -> Tree:
        return None

    def prepare(self, inputs: Inputs) -> Tree:
        """The part of `update` that can be done ahead, a block of steps at a time."""
        return None

    def update(self, kept: Tree, old: Iterate, new: Iterate, prepared: Tree) -> Tree:
        return kept

    def answer(self, kept: Tree, state: Iterate) -> Answer:
        return _current(state)


class Average(Last):
    """Weighs step k in proportion to about k^POWER, which forgets a poor start.

    It keeps the average's lag behind x rather than the average, whose updates would fall below
    float32's resolution within a million steps.
    """

    POWER = 1

    def start(self, state: Iterate) -> Tree:
        return _trees.zeros(_current(state)[:2])

    def prepare(self, inputs: Inputs) -> Scalar:
        return (self.POWER + 1) / (jnp.maximum(inputs.k, 0) + self.POWER + 1)

    def update(self, kept: Tree, old: Iterate, new: Iterate, prepared: Scalar) -> Tree:
        change = _trees.sub(_current(new)[:2], _current(old)[:2])
        lag = _trees.add(kept, _trees.sub(change, _trees.scale(prepared, _trees.add(kept, change))))
        return lag if new.scale is None else _trees.scale(new.scale.shrink, lag)

    def answer(self, kept: Tree, state: Iterate) -> Answer:
        params, objective = _trees.sub(_current(state)[:2], kept)
        return Answer(params, objective, state.estimate.gradient)


class Random(Last):
    """The theorems' iterate: the result of step k, with probability proportional to tau_k.

    Each step draws an exponential time of rate tau_k, and the earliest wins.
    """

    def start(self, state: Iterate) -> Tree:
        return jnp.array(jnp.inf, jnp.float32), _current(state)

    def prepare(self, inputs: Inputs) -> Scalar:
        time = -jnp.log1p(-(inputs.spare.astype(jnp.float32) + 0.5) * 2.0**-32) / inputs.tau
        return jnp.where(inputs.k < 0, jnp.inf, time).astype(jnp.float32)

    def update(self, kept: Tree, old: Iterate, new: Iterate, prepared: Scalar) -> Tree:
        return _trees.select(prepared <= kept[0], (prepared, _current(new)), kept)

    def answer(self, kept: Tree, state: Iterate) -> Answer:
        return kept[1]


def output_rule(name: Any) -> Last:
    rules = {"average": Average, "last": Last, "random": Random}
    if name not in rules:
        raise ValueError(f"output must be 'average', 'last' or 'random', but is {name!r}.")
    return rules[name]()
