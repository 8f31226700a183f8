"""What a step is: the rule by which x follows z."""

from typing import NamedTuple, Self

from nasajax._core.schedule import Clock
from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Scalar, Tree
from nasajax.sets._base import Set


class Position(NamedTuple):
    """What a step changes."""

    x: Tree
    state: Tree  # The step's own.
    set_state: Tree  # Warm starts, and the count of oracle calls.
    residue: Tree = None  # What rounding has kept from x so far, if that is tracked.
    lost: Tree = None  # How much of that the last move added.

    def project(self, target: Tree, length: Scalar, region: Set, clock: Clock) -> tuple[Tree, Self]:
        """The proximal point of `target`, which a step of this `length` along -z has reached.

        That is its projection on a set, or its image under a penalty's proximal map. It comes with
        this position, whose x is unchanged but whose set has learned from the call.
        """
        target = clock.metric.prox(region, target, length, self.x)
        point, state = region.project_from(target, self.x, self.set_state, clock.age)
        return point, self._replace(set_state=state)

    def plus(self, change: Tree, kept: Scalar = 1) -> Self:
        """x + change, where a step toward a fixed point keeps only a share of the residue."""
        x, residue = trees.compensated_add(self.x, change, trees.scale(kept, self.residue))
        return self._replace(x=x, residue=residue)


class Step(Node):
    """A subclass writes `move`. While x is held, what that returns is ignored."""

    pauses = False  # Whether tau = 0 changes nothing, which holds x at less cost.

    def bind(self, x: Tree, region: Set) -> Self:
        """Readies it for parameters of these shapes, and for the constraint."""
        return self

    def start(self, x: Tree, region: Set) -> Tree:
        """The first value of its own state, if it has one."""
        return None

    def move(self, at: Position, z: Tree, region: Set, clock: Clock) -> Position:
        raise NotImplementedError(f"{type(self).__name__} must write move(at, z, region, clock).")
