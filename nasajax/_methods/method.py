"""A method: an estimator, a step, a schedule and a list of refinements."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nasajax._core.estimator import Estimator
from nasajax._core.iteration import Iteration
from nasajax._core.refinement import Refinement
from nasajax._core.step import Step
from nasajax._jax import sharding, trees
from nasajax._jax.node import Node
from nasajax._jax.staging import Staged, stage
from nasajax._jax.trees import Array, Scalar, Tree
from nasajax._levels import nesting
from nasajax._levels.composition import Composition
from nasajax._methods.optimizer import OptimizerStep
from nasajax._refinements import defaults
from nasajax._refinements.adapt_beta import AdaptBeta
from nasajax._support import checks
from nasajax.sets._base import Set

Setting = Scalar | Callable[[jax.Array], Scalar] | None

OPTIMIZER_TAU = 0.1  # For the levels' values, when an optimizer takes the steps.
_TRAINING_WORK = 2**19  # A network whose step would cost more keeps running means of its items.
_RULES: dict[str, tuple[Callable[[Array], Array], str]] = {
    "tau": (lambda tau: (tau > 0) & (tau <= 1), "in (0, 1]"),
    "beta": (lambda beta: beta > 0, "positive"),
}


class Method(Node):
    """An estimator and a step, with their schedule and refinements. Printing it lists them.

    Args:
      estimator: how w and z follow x.
      step: how x follows z.
      tau: a number or a schedule, or None for the default decay.
      beta: a number or a schedule, or None if `AdaptBeta` is among the refinements.
      refinements: all that is added to the estimator and the step, innermost first. With None,
        the list that suits the other arguments.
      batch: the draws that are averaged into one sample of a level.
      theory: whether tau, beta and batch, where None, are the theorems' for the run's length.
    """

    static = ("batch", "theory")

    def __init__(
        self,
        estimator: Estimator,
        step: Step,
        tau: Setting = None,
        beta: Setting = None,
        refinements: Sequence[Refinement] | None = None,
        *,
        batch: int | None = 1,
        theory: bool = False,
    ) -> None:
        self.estimator, self.step = _part(estimator, Estimator), _part(step, Step)
        self.tau, self.beta = _setting(tau, "tau"), _setting(beta, "beta")
        self.batch, self.theory = None if batch is None else checks.count(batch, "batch"), theory
        refinements = self._usual() if refinements is None else refinements
        self.refinements = tuple(_part(one, Refinement) for one in refinements)

    def _usual(self) -> list[Refinement]:
        if self.beta is None and not self.theory:
            return defaults.untuned(self.estimator, self.tau is not None)
        return defaults.published()

    def replace(self, **changes: Any) -> Self:
        """A copy with other arguments. Its list stays as it is, unless that is one of them."""
        return type(self)(**vars(self) | changes)

    def without(self, *names: str) -> Self:
        """A copy that lacks the refinements of these names."""
        known = [one.name for one in self.refinements]
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"The method has no refinement {unknown[0]!r}. It has {known}.")
        return self.replace(refinements=[one for one in self.refinements if one.name not in names])

    def adding(self, *refinements: Refinement) -> Self:
        """A copy with these refinements last, or each in the place of one with its name."""
        listed = [*self.refinements, *(_part(one, Refinement) for one in refinements)]
        return self.replace(refinements={one.name: one for one in listed}.values())

    def with_optimizer(self, optimizer: optax.GradientTransformation) -> Self:
        """The method that `optimizer=` runs: this one's estimator, with an Optax optimizer's steps.

        The refinements that suit an optimizer replace the usual ones. Those that you have added,
        changed or taken out stay so.
        """
        step = OptimizerStep(optimizer)
        if isinstance(self.step, OptimizerStep):
            return self.replace(step=step)
        if self.beta is not None:
            raise ValueError(
                "optimizer replaces the proximal step, which beta sets. Leave out one of the two."
            )
        tau_given = self.tau is not None or self.theory
        removed = {one.name for one in self._usual()} - {one.name for one in self.refinements}
        suited = defaults.for_optimizer(self.estimator, tau_given)
        return self.replace(
            step=step,
            tau=self.tau if tau_given else OPTIMIZER_TAU,
            beta=1.0,
            refinements=[one for one in suited if one.name not in removed],
        ).adding(*(one for one in self.refinements if not one.preset))

    def batch_for(self, steps: Scalar | None) -> int:
        if self.batch is None and self.theory:
            steps = checks.count(_horizon(steps), "steps, with theory=True,", 0)
            return math.ceil(math.sqrt(steps)) or 1
        return self.batch or 1

    def bind(self, levels: Composition, x: Tree, region: Set, steps: Scalar | None) -> Iteration:
        """Without `steps`, it is for the user's own loop."""
        if self.estimator.multilevel:
            budget = _TRAINING_WORK if isinstance(self.step, OptimizerStep) else math.inf
            levels = nesting.nested(levels, 0 if steps is None else budget)
        self.estimator.check(levels)
        tau, beta = self.tau, self.beta
        if self.theory and beta is None:
            beta = _setting(math.sqrt(len(levels)), "beta")
        if self.theory and tau is None:
            n = _horizon(steps) * 1.0 + (steps == 0)
            tau = (lambda k: (n + k) ** -0.6) if levels.markov else _setting(n**-0.5, "tau")
        _check_list(self.refinements, beta)
        shapes = trees.abstract(x, wide=True)
        bound = (one.bind(self.estimator, levels, shapes, region) for one in self.refinements)
        return Iteration(
            levels,
            region,
            self.estimator,
            self.step.bind(shapes, region),
            tuple(one for one in bound if one is not None),
            _staged(tau, "tau"),
            _staged(beta, "beta"),
            sharding.layout(x),
        )

    def __repr__(self) -> str:
        def shown(value: Setting, unset: str) -> object:
            unset = "the theorem's" if self.theory else unset
            return "a schedule" if callable(value) else unset if value is None else value

        rows = {
            "estimator": self.estimator,
            "step": self.step,
            "tau": shown(self.tau, "the default decay"),
            "beta": shown(self.beta, "adapted"),
            "batch": shown(self.batch, "1"),
        }
        lines = ["Method", *(f"  {name:<17}{value}" for name, value in rows.items()), "Refinements"]
        for one in self.refinements:
            settings = ", ".join(f"{k}={value}" for k, value in vars(one).items() if k != "preset")
            summary = (inspect.cleandoc(one.__doc__ or "").splitlines() or [""])[0]
            lines.append(f"  {one.name:<16} {summary}{f' ({settings})' * bool(settings)}".rstrip())
        return "\n".join(lines)


def steps_alone(method: Method) -> Method:
    return method.without(*(one.name for one in method.refinements if one.reviews))


def as_method(method: object) -> Method:
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be made by a call such as nasajax.linasa(), not {method!r}. An estimator "
            "of your own goes in nasajax.extend.Method(estimator, step)."
        )
    return method


def _part[Part: Node](part: object, kind: type[Part]) -> Part:
    if not isinstance(part, kind):
        raise TypeError(f"Expected an instance of nasajax.extend.{kind.__name__}, not {part!r}.")
    return checks.part(part)


def _check_list(refinements: Sequence[Refinement], beta: Setting) -> None:
    names = [one.name for one in refinements]
    for one in refinements:
        if names.count(one.name) > 1:
            raise ValueError(f"Two refinements are called {one.name!r}. Give one another name.")
        if missing := [name for name in one.requires if name not in names]:
            raise ValueError(
                f"The refinement {one.name!r} needs {missing[0]!r}. Keep both or neither."
            )
    if (beta is None) != any(isinstance(one, AdaptBeta) for one in refinements):
        raise ValueError(
            f"A method needs either beta or the refinement 'adapt_beta', and this has "
            f"{'neither' if beta is None else 'both'}. To refine a given beta, write for instance "
            "nasajax.linasa(beta=2).adding(nasajax.extend.Reuse())."
        )


def _horizon(steps: Scalar | None) -> Scalar:
    if steps is None:
        raise ValueError("theory=True needs the number of steps, which only solve knows. Set tau.")
    return steps


def _setting(value: Setting, name: str) -> Setting:
    if callable(value):
        return jax.tree_util.Partial(value)
    return None if value is None else checks.number(value, name, *_RULES[name])


def _staged(value: Setting, name: str) -> Staged | Scalar | None:
    if not callable(value):
        return value

    def schedule(k: jax.Array) -> jax.Array:
        result = jnp.asarray(value(k.astype(int)), float)
        if result.ndim:
            raise ValueError(
                f"The schedule for {name} returns {trees.describe(result)}, not a number."
            )
        # Schedules often begin or end at tau = 0, which merely pauses the run.
        valid = _RULES[name][0](result) | ((name == "tau") & (result == 0))
        return checks.require(valid, result, lambda: f"{name} must be {_RULES[name][1]}.")

    return stage(schedule, jax.ShapeDtypeStruct((), np.int32))
