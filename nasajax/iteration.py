"""The one iteration, (x, w, z) -> (x', w', z'), in two halves: `move` x, then `observe`.

`solve` runs the halves in that order. The Optax transformations run them the other way round,
since they learn where x went only at the next update.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax import _trees, estimators, tuning
from nasajax._trees import Node, Scalar, Tree
from nasajax.chain import bind
from nasajax.estimators import Estimate, Sampled
from nasajax.methods import Method
from nasajax.sets._base import as_set
from nasajax.steps import Optimizer, Proximal, finder

PATIENCE = 10  # Non-finite steps in a row that mean a broken run rather than a bad sample.


class Iterate(NamedTuple):
    """All that one step hands to the next."""

    iteration: jax.Array  # Steps tried so far, warm-up included.
    skipped: jax.Array  # Those of them that were not finite, and so were dropped.
    streak: jax.Array  # Those dropped since the last good one.
    params: Tree
    estimate: Estimate
    chains: Tree  # The states of Markov samplers.
    inner: Tree  # The step's: warm starts, oracle counts, an optimizer's moments.
    scale: tuning.Scale | None


class Inputs(NamedTuple):
    """What a step needs that depends only on its number, and so can be made ahead, in blocks."""

    k: jax.Array  # The step's number; negative during warm-up.
    tau: jax.Array
    beta: jax.Array | None
    drawn: Tree
    spare: jax.Array  # A random word for the output rule.


class Iteration(Node):
    """A method, bound to a problem.

    The first `warm_up` iterations hold x still and only average, which starts w and z.
    """

    static = ("warm_up", "reuse")

    def __init__(
        self,
        levels: Any,
        params: Tree,
        method: Method,
        *,
        warm_up: int,
        constraint: Any = None,
        optimizer: Any = None,
        steps: Scalar | None = None,
        samples: Any = None,
    ) -> None:
        if not isinstance(method, Method):
            raise TypeError(f"method must be made by a call such as nasajax.linasa(), not {method!r}.")
        self.chain = bind(levels, params, method.batch_for(steps), samples)
        self.knobs = dict(tuning.KNOBS)
        self.estimator, self.warm_up = method.estimator, warm_up
        self.tau, self.beta = method.settings(len(levels), steps, self.chain.markov)
        self.reuse = bool(self.chain.twins) and (tuning.REUSE or self.tau is self.beta is optimizer is None)
        find = finder(as_set(constraint, params))
        if optimizer is None:
            self.step = Proximal(find)
        elif method.beta is None:
            self.step, self.beta = Optimizer(find, optimizer, params), 1.0
        else:
            raise ValueError("optimizer replaces the step that beta sets. Leave out one of the two.")

    def start(self, params: Tree) -> Iterate:
        x, inner = self.step.start(_trees.widen(params))
        scale = tuning.start(x) if self.beta is None else None
        zero = jnp.int32(0)
        estimate = estimators.blank(self.chain, x)
        return Iterate(zero, zero, zero, x, estimate, self.chain.start(), inner, scale)

    def inputs(self, key: jax.Array, iteration: jax.Array) -> Inputs:
        k = iteration - self.warm_up
        tau, beta = (
            setting(jnp.maximum(k, 0)) if callable(setting) else setting
            for setting in ((lambda k: tuning.default_tau(k,self.knobs)) if self.tau is None else self.tau, self.beta)
        )
        # Warm-up weighs later samples more, as they are taken at better estimates.
        tau = jnp.where(k < 0, 2 / (iteration + 2), tau)
        return Inputs(k, tau, beta, *self.chain.draw(key, iteration))

    def move(self, state: Iterate, inputs: Inputs) -> tuple[Tree, Tree]:
        """Returns x⁺ and the step's new state."""
        beta = inputs.beta if state.scale is None else state.scale.beta
        z = state.estimate.gradient
        return self.step.move(state.params, z, state.inner, inputs.tau, beta, inputs.k)

    def observe(
        self, state: Iterate, moved: Tree, inputs: Inputs, given: Any = None
    ) -> tuple[Iterate, Sampled]:
        """Samples the levels at the old x, and carries w and z over to `moved`."""
        x, old, scale = state.params, state.estimate, state.scale
        chains, samples = self.chain.take(inputs.drawn, state.chains, x)
        if given is not None:
            samples = tuple(b if a is None else a for a, b in zip(given, samples, strict=True))
        fresh = state.iteration == state.skipped
        tau, dx = jnp.where(fresh, 1, inputs.tau), _trees.sub(moved, x)

        def track(samples: Tree) -> Any:
            return self.estimator.track(self.chain, old, x, dx, samples, tau, fresh)

        if self.reuse:
            values, sampled = _trees.mean(jax.vmap(track)(estimators.in_every_role(self.chain, samples)))
        else:
            values, sampled = track(samples)
        gradient = sampled.gradient if scale is None else tuning.clip(scale, sampled.gradient, inputs.k, self.knobs)
        estimate = Estimate(values[:-1], values[-1], _trees.toward(old.gradient, gradient, tau))
        if scale is not None:
            scale = tuning.adapt(scale, x, dx, sampled._replace(gradient=gradient), estimate, tau, inputs.k, self.knobs)
        return state._replace(params=moved, estimate=estimate, chains=chains, scale=scale), sampled


def finite(state: Iterate) -> jax.Array:
    # 0 * v is NaN exactly when v is not finite, and one sum then checks many arrays.
    x, (values, objective, z) = state.params, state.estimate
    both = jax.tree.map(lambda a, b: 0 * a + b * b, x, z)
    return jnp.isfinite(_trees.total((both, _trees.scale(0, (values, objective, state.scale)))))


def commit(old: Iterate, new: Iterate, good: Scalar, counted: Scalar = True) -> Iterate:
    """Takes a good step and drops a bad one, so that one NaN sample poisons nothing."""
    dropped = counted & ~good
    return _trees.select(counted & good, new, old)._replace(
        iteration=old.iteration + counted,
        skipped=old.skipped + dropped,
        streak=jnp.where(counted & good, 0, old.streak + dropped),
    )
