"""Which point of a run is its answer. No rule stores the path."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._core.iteration import Inputs, Iterate, Iteration
from nasajax._core.step import Position
from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Scalar, Tree


class Answer(NamedTuple):
    params: Tree
    objective: jax.Array
    gradient: Tree


def _current(state: Iterate) -> Answer:
    return Answer(state.params, state.estimate.objective, state.estimate.gradient)


class Last(Node):
    on_path = True  # Whether the answer is one of the iterates, which no review may replace.

    def start(self, state: Iterate) -> Tree:
        return None

    def prepare(self, inputs: Inputs) -> Tree:
        """The part of `update` that can be done ahead, a block of steps at a time."""
        return None

    def update(
        self, iteration: Iteration, kept: Tree, old: Iterate, new: Iterate, prepared: Tree
    ) -> Tree:
        return kept

    def answer(self, kept: Tree, state: Iterate) -> Answer:
        return _current(state)

    def corrected(self, iteration: Iteration, answer: Answer, state: Iterate) -> Answer:
        return answer

    def final(self, iteration: Iteration, kept: Tree, state: Iterate) -> Answer:
        """The answer, with the work that is done once."""
        answer = self.corrected(iteration, self.answer(kept, state), state)
        return answer._replace(params=iteration.region.reproject(answer.params, state.set_state)[0])


class Average(Last):
    """Weighs step k in proportion to k, which forgets a poor start.

    It keeps the average's lag behind x rather than the average, whose updates would fall below
    float32's resolution within a million steps.
    """

    static = ("with_gradient",)
    on_path = False

    def __init__(self, iteration: Iteration) -> None:
        self.with_gradient = any(one.reads_mean_gradient for one in iteration.refinements)

    def _parts(self, state: Iterate) -> Tree:
        return _current(state)[: 3 if self.with_gradient else 2]

    def start(self, state: Iterate) -> Tree:
        return trees.zeros(self._parts(state))

    def prepare(self, inputs: Inputs) -> Scalar:
        # Late in a run one step's weight would be lost in rounding, so it is saved up over a few
        # steps, in which x has barely moved.
        age = jnp.maximum(inputs.clock.age, 0)
        stride = jnp.clip(jnp.minimum(age >> 21, 0.1 / inputs.clock.tau), 1, 1024).astype(age.dtype)
        return jnp.where(age % stride == 0, 2 * stride / (age + 2.0), 0)

    def update(
        self, iteration: Iteration, kept: Tree, old: Iterate, new: Iterate, prepared: Scalar
    ) -> Tree:
        change = trees.sub(self._parts(new), self._parts(old))
        lag = trees.add(kept, trees.sub(change, trees.scale(prepared, trees.add(kept, change))))
        for one in iteration.refinements:
            if (reach := one.reach(new.refinements)) is not None:
                metric = iteration.steered(new, iteration.clock(new.iteration)).metric
                lag = trees.scale(trees.shrinkage(metric.of_move(lag[0]), reach), lag)
        return lag

    def answer(self, kept: Tree, state: Iterate) -> Answer:
        return Answer(*(*trees.sub(self._parts(state), kept), state.estimate.gradient)[:3])

    def corrected(self, iteration: Iteration, answer: Answer, state: Iterate) -> Answer:
        clock = iteration.steered(state, iteration.clock(state.iteration - 1))
        for one in iteration.refinements:
            at = Position(answer.params, state.step_state, state.set_state)
            z = clock.metric.direction(answer.gradient)
            answer = answer._replace(params=one.finish(at, z, iteration.region, clock))
        return answer


class Random(Last):
    """The theorems' iterate: the result of step k, with probability proportional to tau_k.

    Each step draws an exponential time of rate tau_k, and the earliest wins.
    """

    def start(self, state: Iterate) -> Tree:
        return jnp.array(jnp.inf, jnp.float32), _current(state)

    def prepare(self, inputs: Inputs) -> Scalar:
        time = -jnp.log1p(-(inputs.spare.astype(jnp.float32) + 0.5) * 2.0**-32) / inputs.clock.tau
        return jnp.where(inputs.clock.age < 0, jnp.inf, time).astype(jnp.float32)

    def update(
        self, iteration: Iteration, kept: Tree, old: Iterate, new: Iterate, prepared: Scalar
    ) -> Tree:
        return trees.select(prepared <= kept[0], (prepared, _current(new)), kept)

    def answer(self, kept: Tree, state: Iterate) -> Answer:
        return kept[1]


def output_rule(name: str, iteration: Iteration) -> Last:
    rules = {"average": Average(iteration), "last": Last(), "random": Random()}
    if name not in rules:
        raise ValueError(f"output must be 'average', 'last' or 'random', but is {name!r}.")
    return rules[name]
