"""Sets made of other objects: a pytree of sets, or anything with `project` or `lmo`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.staging import stage
from nasajax._jax.trees import Scalar, Tree, describe
from nasajax._support import checks
from nasajax.sets._base import Everything, Set, point_like


class Projects(Protocol):
    def project(self, x: Tree, /) -> Tree: ...


class HasOracle(Protocol):
    def lmo(self, direction: Tree, /) -> Tree: ...


# A set, a penalty, an object like a set, or a pytree of those with None for the free parts.
Constraint = Projects | HasOracle | Mapping[str, "Constraint"] | Sequence["Constraint"] | None


class _Foreign(Set):
    """A user's object with `.project`, `.lmo` or both."""

    static = ("projects", "bounded")
    costly = True

    def __init__(self, source: Constraint, x: Tree) -> None:
        def staged(name: str) -> Any:
            def call(x: Tree) -> Tree:
                return point_like(getattr(source, name)(x), x, name)

            return stage(call, trees.abstract(x, wide=True)) if hasattr(source, name) else None

        self.projection, self.oracle = staged("project"), staged("lmo")
        self.projects, self.bounded = self.projection is not None, self.oracle is not None

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        return self.projection(x), hint

    def vertex(self, direction: Tree, hint: Tree, slack: Scalar) -> tuple[Tree, Tree]:
        return self.oracle(direction), hint

    def enter(self, x: Tree) -> tuple[Tree, Scalar]:
        # Given an oracle, the projection may be the very cost that the user is avoiding.
        return (x, False) if self.bounded else super().enter(x)


def _is_part(node: object) -> bool:
    return node is None or hasattr(node, "project") or hasattr(node, "lmo")


_OF_ALL_PARTS, _OF_ANY_PART = ("projects", "bounded", "separable"), ("penalised", "costly")


class Product(Set):
    """A different set for each part of a pytree, such as `{"w": L1Ball(1), "b": None}`.

    None leaves a part free. As a constraint, the bare pytree of sets does as well.
    """

    static = ("layout", *_OF_ALL_PARTS, *_OF_ANY_PART)
    layout: Any

    def __init__(self, sets: Tree) -> None:
        self.parts, self.layout = jax.tree.flatten(sets, is_leaf=_is_part)
        for part in self.parts:
            if not _is_part(part):
                raise TypeError(
                    f"A constraint needs a project or an lmo method, and {part!r} has neither. "
                    "See nasajax.sets."
                )

    def of(self, parts: list[Set]) -> Self:
        """With these bound sets for its parts."""
        flags = {name: all(getattr(part, name) for part in parts) for name in _OF_ALL_PARTS}
        flags |= {name: any(getattr(part, name) for part in parts) for name in _OF_ANY_PART}
        return self.replace(parts=parts, **flags)

    @property
    def entrywise(self) -> bool:
        return all(part.entrywise for part in self.parts)

    def penalty(self, x: Tree) -> Scalar:
        return sum(part.penalty(p) for part, p in zip(self.parts, self.split(x), strict=True))

    def prox(self, x: Tree, length: Scalar) -> Tree:
        pairs = zip(self.parts, self.split(x), strict=True)
        return self.layout.unflatten([part.prox(piece, length) for part, piece in pairs])

    def admitted(self, lengths: Tree) -> Tree:
        pairs = zip(self.parts, self.split(lengths), strict=True)
        return self.layout.unflatten([part.admitted(piece) for part, piece in pairs])

    def prox_by_entry(self, x: Tree, lengths: Tree) -> Tree:
        rows = zip(self.parts, self.split(x), self.split(lengths), strict=True)
        return self.layout.unflatten([part.prox_by_entry(*pieces) for part, *pieces in rows])

    def split(self, x: Tree) -> list[Tree]:
        return self.layout.flatten_up_to(x)

    def each(self, method: str, x: Tree, *lists: list[Tree]) -> tuple[Tree, list[Tree]]:
        """Calls a method of each part on its piece of `x`, and joins the points returned."""
        rows = zip(self.parts, self.split(x), *lists, strict=True)
        points, extras = zip(*(getattr(part, method)(*args) for part, *args in rows), strict=True)
        return self.layout.unflatten(points), list(extras)

    def bind(self, x: Tree) -> Self:
        try:
            pieces = self.split(x)
        except ValueError as error:
            raise ValueError(
                f"The constraint's parts, {self.layout}, do not match parameters of {describe(x)}. "
                "Give every part a set, or None to leave it free."
            ) from error
        return self.of([as_set(*pair) for pair in zip(self.parts, pieces, strict=True)])

    def nearest_hint(self, x: Tree) -> Tree:
        return [part.nearest_hint(p) for part, p in zip(self.parts, self.split(x), strict=True)]

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        return self.each("nearest", x, hint)

    def vertex_hint(self, x: Tree) -> Tree:
        return [part.vertex_hint(p) for part, p in zip(self.parts, self.split(x), strict=True)]

    def vertex(self, direction: Tree, hint: Tree, slack: Scalar) -> tuple[Tree, Tree]:
        return self.each("vertex", direction, hint, [slack] * len(self.parts))

    def enter(self, x: Tree) -> tuple[Tree, Scalar]:
        point, known = self.each("enter", x)
        return point, jnp.all(jnp.array(known))

    def direct(self, x: Tree, state: Tree) -> tuple[Set, Tree]:
        rows = zip(self.parts, self.split(x), state, strict=True)
        parts, states = zip(*(part.direct(*args) for part, *args in rows), strict=True)
        return self.of(list(parts)), list(states)

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        return self.each("start", x)

    def project_from(self, target: Tree, x: Tree, state: Tree, k: Scalar) -> tuple[Tree, Tree]:
        return self.each("project_from", target, self.split(x), state, [k] * len(state))

    def project_fully(self, target: Tree, x: Tree) -> tuple[Tree, Tree]:
        return self.each("project_fully", target, self.split(x))

    def reproject(self, x: Tree, state: Tree) -> tuple[Tree, Tree]:
        return self.each("reproject", x, state)


def as_set(constraint: Constraint, x: Tree) -> Set:
    """Any constraint, as a set bound to the shapes of `x`."""
    if constraint is None:
        return Everything()
    if isinstance(constraint, type):
        raise TypeError(f"The constraint is a class. Call it: {constraint.__name__}(...).")
    if isinstance(constraint, Set):
        return checks.part(constraint).bind(x)
    return _Foreign(constraint, x) if _is_part(constraint) else Product(constraint).bind(x)
