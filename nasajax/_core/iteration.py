"""The one iteration, (x, w, z) -> (x', w', z'), in two halves: `move` x, then `observe`.

`solve` runs the halves in that order. The Optax transformations run them the other way round,
since they learn where x went only at the next update.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._core.estimator import Estimate, Estimator, Update
from nasajax._core.refinement import Refinement
from nasajax._core.schedule import Clock, default_tau
from nasajax._core.step import Position, Step
from nasajax._jax import sharding, trees
from nasajax._jax.node import Node
from nasajax._jax.staging import Staged
from nasajax._jax.trees import Scalar, Tree, materialise
from nasajax._levels import items, nesting
from nasajax._levels.composition import Composition, Move
from nasajax._support import checks
from nasajax.sets._base import Set


class Iterate(NamedTuple):
    """All that one step hands to the next."""

    iteration: jax.Array  # Steps tried so far, warm-up included.
    skipped: jax.Array  # Those of them that were not finite, and so were dropped.
    streak: jax.Array  # Those dropped since the last good one.
    params: Tree
    estimate: Estimate
    sampler_states: Tree
    set_state: Tree
    step_state: Tree
    estimator_state: Tree
    refinements: dict[str, Tree]  # The states of those that have one, by name.
    model_state: Tree
    strayed: jax.Array | None  # Whether an item's index has been out of range.
    allocations: nesting.Allocations  # How many draws each nest takes.
    pace: items.Pace | None  # If there are tables of items.


class Inputs(NamedTuple):
    """What a step needs that depends only on its number, and so can be made ahead, in blocks."""

    clock: Clock
    drawn: Tree
    spare: jax.Array  # A random word for the estimator, the output rule and the bootstrap.
    jitter: jax.Array | None = None  # The bootstrap's factor on what the samples say.


@dataclasses.dataclass(eq=False, repr=False)
class Iteration(Node):
    """A method, bound to a problem."""

    static = ("layout",)

    levels: Composition
    region: Set
    estimator: Estimator
    step: Step
    refinements: tuple[Refinement, ...]
    tau: Staged | Scalar | None
    beta: Staged | Scalar | None
    layout: sharding.Layout

    @property
    def held(self) -> int:
        """The first iterations keep x still, and start w and z. That takes at least one."""
        return max(1, sum(one.held for one in self.refinements))

    @property
    def warm_up(self) -> int:
        """The iterations before step 0."""
        return self.held + sum(one.scouted for one in self.refinements)

    @property
    def reviewers(self) -> list[Refinement]:
        return [one for one in self.refinements if one.reviews]

    def start(self, params: Tree) -> Iterate:
        x, set_state = self.region.start(trees.widen(params))
        w = [
            trees.zeros(level.result) if level.items is None else level.items.blank(level.result)
            for level in self.levels
        ]
        estimate, zero = Estimate.of(w, trees.zeros(x)), jnp.int32(0)
        states = {one.name: one.start(x, estimate) for one in self.refinements}
        state = Iterate(
            iteration=zero,
            skipped=zero,
            streak=zero,
            params=x,
            estimate=estimate,
            sampler_states=tuple(level.start() for level in self.levels),
            set_state=set_state,
            step_state=self.step.start(x, self.region),
            estimator_state=self.estimator.start(self.levels, x),
            refinements=_kept(states),
            model_state=self.levels[0].model_state,
            strayed=jnp.array(False) if nesting.indexed(self.levels) else None,
            pace=items.Pace(estimate.objective, estimate.objective)
            if self.levels.itemised
            else None,
            allocations={
                i: one.first_allocation() for i, one in nesting.nests(self.levels).items()
            },
        )
        return self.placed(trees.strong(state), x)

    def allotted(self, state: Iterate) -> Composition:
        """The levels, with the draws that the run has chosen for each nest."""
        return nesting.allotted(self.levels, {i: a.doublings for i, a in state.allocations.items()})

    def placed(self, state: Tree, x: Tree) -> Tree:
        return sharding.like_params(state, x, self.layout)

    def clock(self, iteration: jax.Array) -> Clock:
        age, k = iteration - self.held, iteration - self.warm_up
        tau, beta = (s(jnp.maximum(k, 0)) if callable(s) else s for s in (self.tau, self.beta))
        tau = default_tau(age, self.estimator.delay(self.levels)) if tau is None else tau
        clock = Clock(iteration, age, k, tau, beta)
        for one in self.refinements:
            clock = one.schedule(clock)
        return clock

    def inputs(self, key: jax.Array, iteration: jax.Array) -> Inputs:
        drawn = self.levels.draw(key, iteration, self.estimator.draws)
        return Inputs(self.clock(iteration), *drawn)

    def steered(self, state: Iterate, clock: Clock) -> Clock:
        for one in self.refinements:
            clock = one.steer(state.refinements.get(one.name), clock)
        return clock

    def move(self, state: Iterate, x: Tree, z: Tree, clock: Clock) -> tuple[Iterate, Position]:
        """Where x goes. The state returned keeps its `params`, which `observe` reads first."""

        def unless_held(at: Position, z: Tree, region: Set, clock: Clock) -> Position:
            def move(tau: jax.Array) -> Position:
                to = self.step.move(at, z, region, clock._replace(tau=tau))
                return checks.carried(to, at, "step's position")

            held = clock.age < 0
            if region.costly:
                return jax.lax.cond(held, lambda _: at, move, clock.tau)
            if self.step.pauses:
                return move(jnp.where(held, 0, clock.tau))
            return trees.select(held, at, move(clock.tau))

        at, states = Position(x, state.step_state, state.set_state), dict(state.refinements)
        move = self._wrapped(unless_held, "move", states)
        clock = self.steered(state, clock)
        to = move(at, clock.metric.direction(z), self.region, clock)
        return state._replace(
            step_state=to.state, set_state=to.set_state, refinements=_kept(states)
        ), to

    def observe(
        self, state: Iterate, new_x: Tree, inputs: Inputs, lost: Tree = None
    ) -> tuple[Iterate, Update]:
        """Samples the levels, and carries w and z over to where x has moved."""
        sampler_states, draws, states = state.sampler_states, [], dict(state.refinements)
        for drawn in inputs.drawn:
            sampler_states, samples = self.levels.take(drawn, sampler_states, state.params)
            draws.append(samples)
        clock = self.steered(state, inputs.clock)
        move = self._describe(state, new_x, lost, inputs._replace(clock=clock))

        levels, strayed = self.allotted(state), state.strayed
        if strayed is not None:
            strayed |= nesting.strayed(levels, draws[0])
        update = self._wrapped(self.estimator.update, "update", states)(levels, move, *draws)
        if update.tau is None and inputs.jitter is not None:  # No tau holds it, so the sample must.
            jitter = jnp.where(move.age < 0, 1, inputs.jitter)
            update = update._replace(gradient=trees.scale(jitter, update.gradient))
        change = update.change(move)
        for one in self.refinements:
            change, states[one.name] = one.transform(states[one.name], change, move)
        estimate = self._plus(state.estimate, change)
        for one in self.refinements:
            states[one.name] = one.adapt(states[one.name], clock, move, update, estimate)

        if (pace := state.pace) is not None:
            noise = jnp.where(move.fresh, 0, update.objective - move.w[-1])
            pace = pace.after(trees.dot(update.gradient, move.dx), noise)
        return state._replace(
            pace=pace,
            params=new_x,
            estimate=estimate,
            sampler_states=sampler_states,
            estimator_state=update.state,
            refinements=_kept(states),
            model_state=update.model_state,
            strayed=strayed,
            allocations=nesting.allocate(levels, state.allocations, move, draws[0]),
        ), update

    def _wrapped[Result](
        self, innermost: Callable[..., Result], method: str, states: dict[str, Tree]
    ) -> Callable[..., Result]:
        """A function inside each refinement's wrapper of it. A call updates `states`."""

        def wrap(inner: Callable[..., Result], one: Refinement) -> Callable[..., Result]:
            old = states.get(one.name)

            def call(*args: Tree) -> Result:
                result, states[one.name] = getattr(one, method)(old, inner, *args)
                return result

            return call

        return functools.reduce(wrap, self.refinements, innermost)

    def _describe(self, state: Iterate, new_x: Tree, lost: Tree, inputs: Inputs) -> Move:
        clock, fresh = inputs.clock, state.iteration == state.skipped
        slow = jnp.minimum(clock.tau, (1 + jnp.maximum(clock.age, 0)) ** -0.5)
        jitter = 1 if inputs.jitter is None else inputs.jitter
        words = jnp.stack([inputs.spare, clock.age.astype(jnp.uint32)])
        return Move(
            x=state.params,
            new_x=new_x,
            dx=trees.sub(new_x, state.params),
            w=state.estimate.w,
            z=state.estimate.gradient,
            tau=jnp.where(fresh, 1, clock.tau * jitter),
            slow_tau=jnp.where(fresh, 1, slow * jitter),
            fresh=fresh,
            age=clock.age,
            key=jax.random.wrap_key_data(words, impl="threefry2x32"),
            state=state.estimator_state,
            model_state=state.model_state,
            lost=lost,
            corrected=len(self.levels),
            speed=0 if state.pace is None else state.pace.speed,
        )

    def _plus(self, old: Estimate, change: Estimate) -> Estimate:
        # A per-item level's new rows wait, in its table's place, until the step is judged.
        w = [
            dw if isinstance(dw, items.Visit) else level.admit(trees.cast(trees.add(w, dw), w))
            for level, w, dw in zip(self.levels, old.w, change.w, strict=True)
        ]
        z = trees.add(old.gradient, change.gradient)
        return Estimate.of(w, z if trees.large(z) else materialise(z))


def _kept(states: dict[str, Tree]) -> dict[str, Tree]:
    return {name: state for name, state in states.items() if state is not None}
