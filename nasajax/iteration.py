"""The one iteration, (x, w, z) -> (x', w', z'), in two halves: `move` x, then `observe`.

`solve` runs the halves in that order. The Optax transformations run them the other way round,
since they learn where x went only at the next update.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax import _trees, estimators, tuning
from nasajax._kernel import once
from nasajax._trees import Node, Scalar, Tree
from nasajax.chain import bind
from nasajax.estimators import Estimate, Sampled
from nasajax.methods import Method
from nasajax.sets._base import Set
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

    age: jax.Array  # The moves of x before this one; negative while it is held.
    tau: jax.Array
    beta: jax.Array | None
    drawn: Tree
    spare: jax.Array  # A random word for the output rule and the bootstrap.
    weight: jax.Array | None = None  # The bootstrap's factor on what the samples say.


class Iteration(Node):
    """A method, bound to a problem.

    The first `hold` iterations keep x still and only average, which starts w and z. They and any
    scouting are the warm-up, which comes before step 0.
    """

    static = ("hold", "warm_up", "reuse", "delay")

    def __init__(
        self,
        levels: Any,
        params: Tree,
        method: Method,
        region: Set,
        *,
        hold: int = tuning.WARM_UP,
        optimizer: Any = None,
        steps: Scalar | None = None,
        samples: Any = None,
    ) -> None:
        if not isinstance(method, Method):
            raise TypeError(
                f"method must be made by a call such as nasajax.linasa(), not {method!r}."
            )
        self.chain = bind(levels, params, method.batch_for(steps), samples)
        self.estimator, self.delay = method.estimator, method.estimator.delay(self.chain)
        self.tau, self.beta = method.settings(len(levels), steps, self.chain.markov)
        if optimizer is None:
            self.step = Proximal(finder(region))
        elif method.beta is None:
            self.step, self.beta = Optimizer(finder(region), optimizer, params), 1.0
            self.tau = tuning.OPTIMIZER_TAU if self.tau is None else self.tau
        else:
            raise ValueError(
                "optimizer replaces the step that beta sets. Leave out one of the two."
            )

        self.reuse = bool(self.chain.twins) and self.tau is None and self.beta is None
        self.hold = self.warm_up = hold
        if self.beta is None:
            # Correcting the estimate of F costs a product, and adds noise that averaging keeps.
            self.estimator = self.estimator.replace(outermost=False)
            self.hold = tuning.WARM_UP
            self.warm_up = self.hold + (self.tau is not None) * tuning.SCOUTING

    def start(self, params: Tree) -> Iterate:
        x, inner = self.step.start(_trees.widen(params))
        scale = tuning.start(x) if self.beta is None else None
        zero = jnp.int32(0)
        estimate = estimators.blank(self.chain, x)
        return Iterate(zero, zero, zero, x, estimate, self.chain.start(), inner, scale)

    def inputs(self, key: jax.Array, iteration: jax.Array) -> Inputs:
        k, age = iteration - self.warm_up, iteration - self.hold
        tau, beta = (s(jnp.maximum(k, 0)) if callable(s) else s for s in (self.tau, self.beta))
        if beta is None or tau is None:
            ours = tuning.default_tau(jnp.maximum(age, 0).astype(float), self.delay)
            tau = ours if tau is None else jnp.where(k < 0, ours, tau)
        # Holding weighs later samples more, as they are taken at better estimates.
        tau = jnp.where(age < 0, 2 / (iteration + 2.0), tau)
        return Inputs(age, tau, beta, *self.chain.draw(key, iteration))

    def move(self, state: Iterate, inputs: Inputs) -> tuple[Tree, Tree]:
        """Returns x⁺ and the step's new state."""
        beta = inputs.beta if state.scale is None else state.scale.beta
        z = state.estimate.gradient
        return self.step.move(state.params, z, state.inner, inputs.tau, beta, inputs.age)

    def observe(
        self, state: Iterate, moved: Tree, inputs: Inputs, given: Any = None
    ) -> tuple[Iterate, Sampled]:
        """Samples the levels at the old x, and carries w and z over to `moved`."""
        x, old, scale = state.params, state.estimate, state.scale
        chains, samples = self.chain.take(inputs.drawn, state.chains, x)
        if given is not None:
            samples = tuple(b if a is None else a for a, b in zip(given, samples, strict=True))
        fresh = state.iteration == state.skipped
        tau = inputs.tau if inputs.weight is None else inputs.tau * inputs.weight
        tau, dx = jnp.where(fresh, 1, tau), _trees.sub(moved, x)

        def track(samples: Tree) -> Any:
            return self.estimator.track(self.chain, old, x, dx, samples, tau, fresh=fresh)

        if self.reuse:
            values, sampled = _trees.mean(
                jax.vmap(track)(estimators.in_every_role(self.chain, samples))
            )
        else:
            values, sampled = track(samples)
        gradient = (
            sampled.gradient if scale is None else tuning.clip(scale, sampled.gradient, inputs.age)
        )
        estimate = Estimate(
            values[:-1], values[-1], once(_trees.toward(old.gradient, gradient, tau))
        )
        if scale is not None:
            scale = tuning.adapt(
                scale, x, dx, gradient, estimate, inputs.tau, inputs.age, self.delay
            )
        return state._replace(params=moved, estimate=estimate, chains=chains, scale=scale), sampled


def finite(state: Iterate) -> jax.Array:
    # 0 * v is NaN exactly when v is not finite, and one sum then checks many arrays.
    x, (values, objective, z) = state.params, state.estimate
    both = jax.tree.map(lambda a, b: 0 * a + b * b, x, z)
    return jnp.isfinite(
        once(_trees.total((both, _trees.scale(0, (values, objective, state.scale)))))
    )


def commit(old: Iterate, new: Iterate, good: Scalar, counted: Scalar = True) -> Iterate:
    """Takes a good step and drops a bad one, so that one NaN sample poisons nothing."""
    dropped = counted & ~good
    return _trees.select(counted & good, new, old)._replace(
        iteration=old.iteration + counted,
        skipped=old.skipped + dropped,
        streak=jnp.where(counted & good, 0, old.streak + dropped),
    )
