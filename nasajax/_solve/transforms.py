"""The estimator and the whole method as Optax transformations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nasajax._core.estimator import Estimate
from nasajax._core.guard import PATIENCE, commit, finite
from nasajax._core.iteration import Iterate, Iteration
from nasajax._core.step import Step
from nasajax._jax import fusion, sharding, trees
from nasajax._jax.trees import Tree
from nasajax._levels import nesting
from nasajax._levels.binding import as_levels, bind
from nasajax._levels.level import Level, Levels
from nasajax._methods.linasa import linasa
from nasajax._methods.method import Method, Setting, as_method, steps_alone
from nasajax._refinements.warm_up import WarmUp
from nasajax._run.health import Status
from nasajax._solve.solution import ADVICE
from nasajax._support import checks
from nasajax.sets._icg import bind_constraint
from nasajax.sets._product import Constraint

Samples = Sequence[Tree] | None  # An entry for each level.


def estimate_gradient(
    levels: Levels,
    tau: Setting = None,
    *,
    method: Method | None = None,
    example: Sequence[Tree] | None = None,
    model_state: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """Adds LiNASA's estimate z of the nested gradient to the incoming gradients.

    Put it first in a chain, ahead of clipping, Adam and wrappers such as `MultiSteps`:

        tx = optax.chain(nj.estimate_gradient(levels), optax.adamw(1e-3))
        updates, state = tx.update(other_gradients_or_zeros, state, params, key=key)

    `update` takes `key=`, or `samples=` with one entry for each level, or both: levels whose entry
    is None then draw from their samplers. The entries must be independent of each other.
    `optax.tree.get(state, "objective")` is the running estimate of F.

    Args:
      levels: as for `solve`.
      tau: the averaging weight, in (0, 1]: a number or a schedule. With None the levels' values
        are averaged at 0.1, and z is not, which suits an optimizer with momentum of its own.
      method: another method, such as `scsc()`, whose estimator is used in place of LiNASA's.
      example: samples shaped like those that `update` will get, for levels that have no sampler.
        Without it, their state takes its shape at the first update rather than at `init`.
      model_state: as for `solve`. Read the latest with `optax.tree.get(state, "model_state")`.
    """
    if method is not None and tau is not None:
        raise ValueError("With method=, set tau in the method, as in nasajax.scsc(tau=0.1).")
    # The optimizer that follows in the chain takes the steps.
    method = as_method(linasa(tau) if method is None else method).with_optimizer(optax.identity())
    method = method.replace(step=Step())
    return _transformation(levels, method, None, example, model_state, whole=False)


def as_optax(
    levels: Levels,
    method: Method | None = None,
    *,
    constraint: Constraint = None,
    example: Sequence[Tree] | None = None,
    model_state: Tree = None,
) -> optax.GradientTransformationExtraArgs:
    """The whole of a method, step and constraint included, as an optimizer.

    `optax.apply_updates` of its updates gives x⁺. Incoming gradients, such as a penalty's, are
    added to z before the step. The arguments are as for `solve` and `estimate_gradient`.
    """
    method = as_method(linasa() if method is None else method)
    return _transformation(levels, method, constraint, example, model_state, whole=True)


def _transformation(
    levels: Levels,
    method: Method,
    constraint: Constraint,
    example: Samples,
    model_state: Tree,
    whole: bool,
) -> optax.GradientTransformationExtraArgs:
    levels = as_levels(levels)
    warm_ups = (one for one in method.refinements if isinstance(one, WarmUp))
    method = method.adding(*(one.replace(steps=one.updates) for one in warm_ups))
    # An update has only its own samples, so there are none to look back over.
    method = steps_alone(method)

    def bound(params: Tree, samples: Samples) -> Iteration:
        composition = bind(levels, params, method.batch_for(None), samples, model_state)
        return method.bind(composition, params, bind_constraint(constraint, params), None)

    def start(params: Tree, samples: Samples) -> Iterate:
        return _start(bound(params, samples), params)

    def step(
        params: Tree, samples: Samples, updates: Tree, state: Iterate, key: jax.Array | None
    ) -> tuple[Tree, Iterate]:
        iteration = bound(params, samples)
        listed = nesting.plain(iteration.levels)[0]
        if key is None and (waiting := [one.number for one in listed if one.sampler.size]):
            raise ValueError(
                f"update needs key=, or an entry in samples= for each of levels {waiting}."
            )
        if state.sampler_states is None:
            state = _start(iteration, params)
        key = jax.random.key(0) if key is None else key
        return _compiled_update(whole, fusion.enabled(), iteration, updates, state, params, key)

    def init(params: Tree) -> Iterate:
        # Its fields are prefixes of a real state's, which is what `optax.tree.map_params` needs.
        zero: Any = jnp.int32(0)
        unshaped = Iterate._make([zero] * len(Iterate._fields))
        unshaped = unshaped._replace(params=params, estimate=Estimate(zero, zero, params))
        if not jax.tree.leaves(params):
            return unshaped
        _refuse_integers(params)
        params = checks.parameters(params)
        try:
            return sharding.across_types(start, params, _given(example, levels))
        except ValueError:
            if example is not None or not any(one.keyed for one in levels):
                raise
            # A level with no sampler may be waiting for `samples=`. If not, `update` raises again.
            return unshaped._replace(sampler_states=None)

    def update(
        updates: Tree,
        state: Iterate,
        params: Tree = None,
        *,
        key: jax.Array | None = None,
        samples: Samples = None,
        **_: object,
    ) -> tuple[Tree, Iterate]:
        if params is None:
            raise ValueError(
                "nasajax needs the parameters: call update(updates, state, params, ...)."
            )
        given = _given(samples, levels)
        _refuse_shared(samples)
        key = None if key is None else checks.random_key(key)
        updates, state = sharding.across_types(step, params, given, updates, state, key)
        if not trees.traced(state.strayed) and state.strayed:
            raise ValueError(f"An index is out of range. {ADVICE[Status.BAD_INDEX]}")
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)


def _given(samples: Samples, levels: Sequence[Level]) -> tuple[Tree, ...] | None:
    if samples is None:
        return None
    if not isinstance(samples, list | tuple) or len(samples) != len(levels):
        raise ValueError(
            f"samples must be a list with one entry for each of the {len(levels)} levels, None "
            "where a level draws its own or needs none. Levels must not share rows."
        )
    return tuple(checks.arrays(one, f"samples[{i}]", finite=False) for i, one in enumerate(samples))


def _refuse_integers(params: Tree) -> None:
    for leaf in jax.tree.leaves(params):
        if hasattr(leaf, "dtype") and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"params holds an array of {leaf.dtype}, in which optax.apply_updates would round "
                "every update away. Convert it to floats."
            )


def _refuse_shared(samples: Samples) -> None:
    drawn = [sample for sample in samples or () if sample is not None]
    if len({tuple(map(id, jax.tree.leaves(sample))) for sample in drawn}) < len(drawn):
        raise ValueError(
            "Two levels were given the same batch, which biases the gradient. Give each its own, "
            "from nasajax.split_batch."
        )


_start = jax.jit(Iteration.start)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled_update(whole: bool, fusable: bool, *args: Tree) -> tuple[Tree, Iterate]:
    return fusion.call(functools.partial(_update, whole), fusable, *args)


def _update(
    whole: bool,
    iteration: Iteration,
    updates: Tree,
    old: Iterate,
    params: Tree,
    key: jax.Array,
) -> tuple[Tree, Iterate]:
    # The state holds the previous parameters, since Adam or clipping may have changed our update.
    x, fresh = trees.widen(params), old.iteration == old.skipped
    if whole:
        x = jax.lax.cond(fresh, lambda: iteration.region.start(x)[0], lambda: x)
        old = old._replace(params=trees.select(fresh, x, old.params))
    new, _ = iteration.observe(old, x, iteration.inputs(key, old.iteration))
    state = commit(old, new, finite(iteration, new))

    z = state.estimate.gradient
    result = z if updates is None else trees.add(z, trees.cast(updates, z))
    if whole:
        moved, to = iteration.move(state, x, result, iteration.clock(state.iteration))
        state = checks.carried(moved, state, "state")
        result = trees.sub(to.x, trees.widen(params))
    # Nothing can raise here, and skipping for ever would look like convergence.
    broken = (state.streak >= PATIENCE) | (state.strayed is not None and state.strayed)
    factor = jnp.where(broken, jnp.nan, 1)
    if trees.large(x):
        # Unless the update waits for us to store the parameters, XLA copies them all first.
        state = state._replace(params=trees.materialise(state.params))
        factor += 0 * trees.total(jax.tree.map(lambda leaf: leaf.ravel()[:1], state.params))
    return trees.cast(trees.scale(factor, result), params), state
