"""Inexact conditional gradient: steps that use a set's linear oracle in place of its projection."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._support import checks
from nasajax._support.counter import Counter
from nasajax.sets._base import Set, require_bounded
from nasajax.sets._product import Constraint, Product, as_set

_CALLS_TO_CONVERGE = 500


class _Search(NamedTuple):
    hint: Tree
    calls: Counter


class ICG(Set):
    """The set that it wraps, but for the means by which a run finds its nearest points."""

    costly = True

    def __init__(self, region: Any, max_calls: Scalar, tol: Scalar, delta: Scalar) -> None:
        self.region, self.max_calls, self.tol, self.delta = region, max_calls, tol, delta

    def bind(self, x: Tree) -> Self:
        return self.replace(region=require_bounded(as_set(self.region, x)))

    @property
    def projects(self) -> bool:  # type: ignore[override]
        return self.region.projects

    def nearest_hint(self, x: Tree) -> Tree:
        return self.region.nearest_hint(x)

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        return self.region.nearest(x, hint)

    def vertex_hint(self, x: Tree) -> Tree:
        return self.region.vertex_hint(x)

    def vertex(self, direction: Tree, hint: Tree, slack: Scalar) -> tuple[Tree, Tree]:
        return self.region.vertex(direction, hint, slack)

    def enter(self, x: Tree) -> tuple[Tree, Scalar]:
        return self.region.enter(x)

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        # An oracle cannot tell whether x is feasible. So walk toward x from a vertex, which
        # stays feasible whatever x is, unless the set itself has a cheap answer.
        entered, known = self.region.enter(x)
        state = self._blank(x)
        if known is True:
            return entered, state

        def walk() -> tuple[Tree, Tree]:
            vertex, hint = self.vertex(trees.scale(-1, x), state.hint, 0.0)
            return self._converge(x, vertex, _Search(hint, state.calls.plus(1)))

        return jax.lax.cond(known, lambda: (entered, state), walk)

    def direct(self, x: Tree, state: Tree) -> tuple[Set, Tree]:
        if self.region.projects and not self.region.costly:
            return self.region, self.region.nearest_hint(x)
        return self, state

    def _blank(self, x: Tree) -> _Search:
        return _Search(self.vertex_hint(x), Counter.zero())

    def _converge(self, target: Tree, x: Tree, state: _Search) -> tuple[Tree, Tree]:
        return self.replace(tol=1e-6, delta=0.0).search(target, x, state, _CALLS_TO_CONVERGE)

    def project_fully(self, target: Tree, x: Tree) -> tuple[Tree, Tree]:
        return (
            super().project_fully(target, x)
            if self.projects
            else self._converge(target, x, self._blank(x))
        )

    def project_from(self, target: Tree, x: Tree, state: Tree, k: Scalar) -> tuple[Tree, Tree]:
        calls = jnp.ceil(jnp.sqrt(jnp.maximum(k + 1, 0).astype(jnp.float32)))
        return self.search(target, x, state, jnp.minimum(calls, self.max_calls))

    def search(self, target: Tree, x: Tree, state: _Search, calls: Scalar) -> tuple[Tree, Tree]:
        """Frank-Wolfe on |y - target|²/2 from y = x, with exact line search."""

        def improve(
            carry: tuple[Tree, Tree, jax.Array, jax.Array],
        ) -> tuple[Tree, Tree, jax.Array, jax.Array]:
            y, hint, t, _ = carry
            slope = trees.sub(y, target)
            vertex, hint = self.vertex(slope, hint, self.delta / (t + 2))
            edge = trees.sub(vertex, y)
            gap, length = -trees.dot(slope, edge), trees.square(edge)
            mu = jnp.clip(gap / jnp.where(length > 0, length, 1), 0, 1)
            going = gap > self.tol * trees.square(trees.sub(y, x))
            return trees.add(y, trees.scale(mu, edge)), hint, t + 1, going

        carry = (x, state.hint, jnp.int32(0), jnp.array(True))
        y, hint, made, _ = jax.lax.while_loop(lambda c: c[3] & (c[2] < calls), improve, carry)
        return y, _Search(hint, state.calls.plus(made))

    def reproject(self, x: Tree, state: Tree) -> tuple[Tree, Tree]:
        entered, known = self.region.enter(x)
        return (entered if known is True else x), state


def icg(
    constraint: Constraint, *, max_calls: Scalar = 100, tol: Scalar = 0.1, delta: Scalar = 0.0
) -> ICG:
    """Makes a constraint projection-free: steps use only its `lmo`.

    Step k takes min(⌈√k⌉, max_calls) Frank-Wolfe steps on the proximal problem, with exact line
    search (Xiao, Balasubramanian and Ghadimi, arXiv 2202.04296). A constraint with no `project`
    gets these defaults by itself.

    Args:
      constraint: a bounded set, or any object with `.lmo`.
      max_calls: the cap on oracle calls in one step.
      tol: stop early once the inner gap is below `tol * beta * |u - x|²`. The test is relative,
        so it holds in any units. 0 gives the theorem's full count.
      delta: lets call t of a step be off by `beta * diameter² * delta / (t + 2)`, which the
        iterative oracles of `NuclearBall` and `Spectraplex` turn into fewer iterations.
    """
    return ICG(
        constraint,
        checks.number(max_calls, "max_calls", lambda n: n >= 1, "at least 1"),
        checks.non_negative(tol, "icg's tol"),
        checks.non_negative(delta, "delta"),
    )


def projecting(region: Set) -> Set:
    """The same set, with projections in place of ICG wherever there are any."""
    if isinstance(region, Product):
        return region.of([projecting(part) for part in region.parts])
    return region.region if isinstance(region, ICG) and region.projects else region


def bind_constraint(constraint: Constraint, x: Tree) -> Set:
    """Any constraint, ready for a run: bound to `x`, with ICG for each part that cannot project."""

    def ready(region: Set) -> Set:
        if isinstance(region, Product):
            return region.of([ready(part) for part in region.parts])
        if region.projects or isinstance(region, ICG):
            return region
        return icg(require_bounded(region))

    return ready(as_set(constraint, x))
