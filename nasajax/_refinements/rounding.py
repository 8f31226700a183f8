"""Compensated sums, for runs of millions of steps."""

from typing import NamedTuple

from nasajax._core.estimator import Estimate
from nasajax._core.refinement import Mover, Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._core.step import Position
from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.composition import Move
from nasajax._levels.items import Table
from nasajax._support import checks


class Residues(NamedTuple):
    x: Tree
    w: tuple[Tree, ...]
    z: Tree


class Rounding(Refinement):
    """Carries what rounding loses from x, w and z into the next step.

    Late in a run a change falls below float32's resolution, and would otherwise be lost whole.
    Above `max_size` parameters it serves w alone, which saves two copies of x.
    """

    static = ("max_size",)

    def __init__(self, max_size: int = trees.LARGE) -> None:
        self.max_size = checks.count(max_size, "Rounding's max_size", 0)

    def start(self, x: Tree, estimate: Estimate) -> Residues:
        own = trees.zeros(x) if trees.size(x) <= self.max_size else None
        w = tuple(None if isinstance(w, Table) else trees.zeros(w) for w in estimate.w)
        return Residues(own, w, own)

    def move(
        self, state: Residues, inner: Mover, at: Position, *rest: Tree
    ) -> tuple[Position, Residues]:
        to = inner(at._replace(residue=state.x), *rest)
        return to._replace(lost=trees.sub(to.residue, state.x)), state._replace(x=to.residue)

    def transform(self, state: Residues, change: Estimate, move: Move) -> tuple[Estimate, Residues]:
        def owed(old: Tree, change: Tree, residue: Tree) -> tuple[Tree, Tree]:
            if residue is None:
                return change, None
            return trees.add(change, residue), trees.compensated_add(old, change, residue)[1]

        dw, w = zip(*map(owed, move.w, change.w, state.w, strict=True), strict=True)
        dz, z = owed(move.z, change.gradient, state.z)
        return Estimate.of(dw, dz), Residues(state.x, w, z)

    def guarded(self, state: Tree) -> None:
        return None  # It is finite if x, w and z are.

    def restart(self, state: Tree, review: Review, clock: Clock) -> Tree:
        return state if review.fit is None else trees.zeros(state)
