"""What an estimator is: the rule by which the levels' values w and the gradient z follow x."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Tree
from nasajax._levels.composition import Composition, Draw, Linear, Move, chain_rule


class Estimate(NamedTuple):
    """w and z, or a change in them."""

    values: tuple[Tree, ...]  # w for each inner level, innermost first.
    objective: jax.Array  # w for the outermost level, which estimates F.
    gradient: Tree  # z.

    @property
    def w(self) -> tuple[Tree, ...]:
        return *self.values, self.objective

    @classmethod
    def of(cls, w: Sequence[Tree], z: Tree) -> Self:
        return cls(tuple(w[:-1]), w[-1], z)


class Update(NamedTuple):
    """What an estimator makes of one step.

    w⁺ = w + changes
    z⁺ = (1 - tau) z + tau gradient + shift, or with no tau, the gradient itself
    """

    changes: tuple[Tree, ...]
    gradient: Tree
    tau: jax.Array | None
    shift: Tree
    objective: jax.Array  # A sample of F.
    model_state: Tree
    state: Tree  # The estimator's own.

    @classmethod
    def of(
        cls,
        linears: Sequence[Linear],
        changes: Sequence[Tree],
        tau: jax.Array | None,
        shift: Tree = None,
        state: Tree = None,
    ) -> Self:
        """The update whose gradient is the product of these levels' Jacobians."""
        pairs, last = zip(linears, changes, strict=True), linears[-1]
        changes = tuple(linear.visit or change for linear, change in pairs)
        return cls(changes, chain_rule(linears), tau, shift, last.value, last.model_state, state)

    def change(self, move: Move) -> Estimate:
        # While x is held, even a z that is no average has nothing to lose by being one.
        tau = jnp.where(move.age < 0, move.tau, 1) if self.tau is None else self.tau
        dz = trees.scale(tau, trees.sub(self.gradient, move.z))
        return Estimate.of(self.changes, dz if self.shift is None else trees.add(dz, self.shift))


class Estimator(Node):
    """A subclass writes `update`, and sets those of these flags that do not fit it."""

    draws = 1  # The independent samples of each level that a step takes.
    momentum = True  # Whether z is an average, so that its updates have a tau.
    late = False  # Whether it samples the gradient at the old x.
    repeats = False  # Whether it evaluates one sample at two points.
    per_item = False  # Whether it can leave per-item levels to their own rule.
    multilevel = (
        True  # Whether conditional levels are joined to the level above, to lose their bias.
    )
    independent = True  # Whether a step's error is independent of the last step's.
    curvature = False  # Whether, with no settings, it gets the refinements that learn F's.

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def start(self, levels: Composition, x: Tree) -> Tree:
        """The first value of its own state, if it keeps more than w and z."""
        return None

    def update(self, levels: Composition, move: Move, *draws: Draw) -> Update:
        raise NotImplementedError(f"{self.name} must write update(levels, move, samples).")

    def delay(self, levels: Composition) -> int:
        """How many averages stand between a move of x and the outermost level's input."""
        return 0

    def check(self, levels: Composition) -> None:
        """Raises if a level cannot serve what is declared."""
        for level in levels:
            i = level.number
            for blocked, reason in (
                (level.sampler.markov, "a Markov chain's next point depends on its last"),
                (level.sampler.supplied, "samples= gives it only one"),
                (level.items is not None, "a per-item level has only the items asked of it"),
            ):
                if blocked and self.draws > 1:
                    raise ValueError(
                        f"{self.name} needs a second, independent draw, and levels[{i}] cannot "
                        f"give one: {reason}. linasa() needs one draw."
                    )
            if level.items is not None and not self.per_item:
                raise ValueError(f"{self.name} has no rule for levels[{i}], which is per-item.")
            if self.repeats and "io_callback" in level.fn.operations:
                raise ValueError(
                    f"{self.name} evaluates each sample at two points, and levels[{i}] calls "
                    "io_callback, so it may not repeat itself. linasa() evaluates once."
                )
