"""Steps: how x follows z.

The proximal step minimises <z, u - x> + beta/2 |u - x|² over the set, which is to find the
point u of the set nearest to x - z/beta. A `Finder` does that: by projection, by inexact
conditional gradient, or by a different means for each part of a pytree.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from nasajax import _inputs, _trees
from nasajax._staging import stage
from nasajax._trees import Node, Scalar, Tree
from nasajax.sets._base import Product, Set, as_set, require_bounded

_CALLS_TO_CONVERGE = 500


class Calls(NamedTuple):
    """A count of calls, in two words because N^1.5 outgrows one."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def zero(cls) -> "Calls":
        return cls(jnp.uint32(0), jnp.uint32(0))

    def plus(self, calls: Scalar) -> "Calls":
        low = self.low + jnp.asarray(calls, jnp.uint32)
        return Calls(self.high + (low < self.low), low)


class Finder(Node):
    """Finds the nearest point by projection."""

    def __init__(self, region: Set) -> None:
        self.region = region

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        """Returns a feasible point near `x`, and the finder's state."""
        return self.region.nearest(x, self.region.nearest_hint(x))

    def find(self, target: Tree, x: Tree, state: Tree, k: Scalar) -> tuple[Tree, Tree]:
        return self.region.nearest(target, state)

    @property
    def penalised(self) -> bool:
        return self.region.penalised

    @property
    def separable(self) -> bool:
        return self.region.separable

    def penalty(self, x: Tree) -> Scalar:
        return self.region.penalty(x)

    def shrink(self, x: Tree, length: Scalar) -> Tree:
        return self.region.shrink(x, length)

    def tidy(self, x: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Removes the rounding by which an average of feasible points can leave the set."""
        return self.region.nearest(x, state)

    def settle(self, target: Tree, x: Tree) -> tuple[Tree, Tree]:
        """The nearest point as well as it can be found, whatever that costs, for diagnostics."""
        return self.region.nearest(target, self.region.nearest_hint(x))


class _Search(NamedTuple):
    hint: Tree
    calls: Calls


class ICG(Set, Finder):
    """Finds it by inexact conditional gradient. As a set, it is the set that it wraps."""

    costly, penalised, separable = True, False, False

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

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        # An oracle cannot tell whether x is feasible. So walk toward x from a vertex, which
        # stays feasible whatever x is, unless the set itself has a cheap answer.
        entered, known = self.region.enter(x)
        state = self._blank(x)
        if known is True:
            return entered, state

        def walk() -> tuple[Tree, Tree]:
            vertex, hint = self.vertex(_trees.scale(-1, x), state.hint, 0.0)
            return self._converge(x, vertex, _Search(hint, state.calls.plus(1)))

        return jax.lax.cond(known, lambda: (entered, state), walk)

    def _blank(self, x: Tree) -> _Search:
        return _Search(self.vertex_hint(x), Calls.zero())

    def _converge(self, target: Tree, x: Tree, state: _Search) -> tuple[Tree, Tree]:
        return self.replace(tol=1e-6, delta=0.0).search(target, x, state, _CALLS_TO_CONVERGE)

    def settle(self, target: Tree, x: Tree) -> tuple[Tree, Tree]:
        return (
            super().settle(target, x)
            if self.projects
            else self._converge(target, x, self._blank(x))
        )

    def find(self, target: Tree, x: Tree, state: Tree, k: Scalar) -> tuple[Tree, Tree]:
        calls = jnp.ceil(jnp.sqrt(jnp.maximum(k + 1, 0).astype(jnp.float32)))
        return self.search(target, x, state, jnp.minimum(calls, self.max_calls))

    def search(self, target: Tree, x: Tree, state: _Search, calls: Scalar) -> tuple[Tree, Tree]:
        """Frank-Wolfe on |y - target|²/2 from y = x, with exact line search."""

        def improve(carry: Any) -> Any:
            y, hint, t, _ = carry
            slope = _trees.sub(y, target)
            vertex, hint = self.vertex(slope, hint, self.delta / (t + 2))
            edge = _trees.sub(vertex, y)
            gap, length = -_trees.dot(slope, edge), _trees.square(edge)
            mu = jnp.clip(gap / jnp.where(length > 0, length, 1), 0, 1)
            going = gap > self.tol * _trees.square(_trees.sub(y, x))
            return _trees.add(y, _trees.scale(mu, edge)), hint, t + 1, going

        carry = (x, state.hint, jnp.int32(0), jnp.array(True))
        y, hint, made, _ = jax.lax.while_loop(lambda c: c[3] & (c[2] < calls), improve, carry)
        return y, _Search(hint, state.calls.plus(made))

    def tidy(self, x: Tree, state: Tree) -> tuple[Tree, Tree]:
        entered, known = self.region.enter(x)
        return (entered if known is True else x), state


def icg(constraint: Any, *, max_calls: Scalar = 100, tol: Scalar = 0.1, delta: Scalar = 0.0) -> ICG:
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
        _inputs.number(max_calls, "max_calls", lambda n: n >= 1, "at least 1"),
        _inputs.non_negative(tol, "icg's tol"),
        _inputs.non_negative(delta, "delta"),
    )


class _Parts(Finder):
    """The problem separates over a product of sets, so each part has a finder of its own."""

    region: Product

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        return self.region.each("start", x)

    def find(self, target: Tree, x: Tree, state: Tree, k: Scalar) -> tuple[Tree, Tree]:
        return self.region.each("find", target, self.region.split(x), state, [k] * len(state))

    def tidy(self, x: Tree, state: Tree) -> tuple[Tree, Tree]:
        return self.region.each("tidy", x, state)

    def settle(self, target: Tree, x: Tree) -> tuple[Tree, Tree]:
        return self.region.each("settle", target, self.region.split(x))


def finder(region: Set) -> Finder:
    if isinstance(region, Finder):
        return region
    if isinstance(region, Product):
        return _Parts(region.replace(parts=[finder(part) for part in region.parts]))
    return Finder(region) if region.projects else icg(region)


class Position(NamedTuple):
    """What a step changes."""

    x: Tree
    residue: Tree  # What rounding has kept from x, or None if that is not tracked.
    state: Tree  # The step's own.


class Proximal(Node):
    """u = project(x - z/beta), and x⁺ = x + tau (u - x). Step k < 0 is warm-up, and stays put."""

    finder: Finder  # Set once the constraint is known.

    @property
    def costly(self) -> bool:
        parts = jax.tree.leaves(self.finder, is_leaf=lambda node: getattr(node, "costly", False))
        return any(isinstance(part, Set) for part in parts)

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        """A feasible start, and the step's state: the finder's, and whatever else it keeps."""
        x, found = self.finder.start(x)
        return x, (found, self.memory(x))

    def memory(self, x: Tree) -> Tree:
        return None

    def nearest(self, target: Tree, length: Scalar, at: Position, k: Scalar) -> tuple[Tree, Tree]:
        """The proximal point, and the finder's new state."""

        def find() -> tuple[Tree, Tree]:
            return self.finder.find(self.finder.shrink(target, length), at.x, at.state[0], k)

        return jax.lax.cond(k < 0, lambda: (at.x, at.state[0]), find) if self.costly else find()

    def move(self, at: Position, z: Tree, tau: Scalar, beta: Scalar, k: Scalar) -> Position:
        u, found = self.nearest(_trees.sub(at.x, _trees.scale(1 / beta, z)), 1 / beta, at, k)
        tau = jnp.where(k < 0, 0, tau)
        way = _trees.scale(tau, _trees.sub(u, at.x))
        return Position(*_trees.accrue(at.x, way, _trees.scale(1 - tau, at.residue)), (found, None))

    def polish(self, x: Tree, z: Tree, state: Tree, beta: Scalar, k: Scalar) -> Tree:
        """One whole step, which ends exactly on an active constraint, or at a penalty's zeros."""
        return Proximal.move(self, Position(x, None, state), z, 1.0, beta, k).x

    def tidy(self, x: Tree, state: Tree) -> Tree:
        return self.finder.tidy(x, state[0])[0]


class Gradient(Proximal):
    """x⁺ = project(x - z tau/beta). A whole step along a z that is no average would be biased."""

    def move(self, at: Position, z: Tree, tau: Scalar, beta: Scalar, k: Scalar) -> Position:
        length = jnp.where(k < 0, 0, tau / beta)
        target, residue = _trees.accrue(at.x, _trees.scale(-length, z), at.residue)
        u, found = self.nearest(target, length, at, k)
        return Position(_trees.select(k < 0, at.x, u), residue, (found, None))


class Normalised(Gradient):
    """The gradient step, cut to a `radius`. With None, that is the recent mean of its lengths."""

    def __init__(self, radius: Scalar | None) -> None:
        self.radius = radius

    def memory(self, x: Tree) -> Tree:
        return jnp.zeros_like(_trees.square(x))

    def move(self, at: Position, z: Tree, tau: Scalar, beta: Scalar, k: Scalar) -> Position:
        u, residue, (found, _) = super().move(at, z, tau, beta, k)
        length = jnp.sqrt(_trees.square(_trees.sub(u, at.x)))
        usual = _trees.toward(at.state[1], length, 1 / jnp.clip(k + 1, 1, 10))
        radius = usual if self.radius is None else self.radius
        share = jnp.where(length > radius, radius / length, 1)
        return Position(_trees.toward(at.x, u, share), residue, (found, usual))


class _Bearing(NamedTuple):
    """Running means, from which to tell what part of z the set blocks."""

    z: Tree
    gradient: jax.Array  # Of the square of what the optimizer is given.
    update: jax.Array  # Of the square of what it returns.


class Optimizer(Proximal):
    """x⁺ = project(x + update), where an Optax optimizer makes the update from z.

    An optimizer that rescales each entry would turn the part of z that the set blocks into a move
    along the set, and settle at the wrong point. So that part is taken out first.
    """

    def __init__(self, finder: Finder, optimizer: optax.GradientTransformation, x: Tree) -> None:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError("optimizer must be an Optax optimizer, such as optax.adam(1e-3).")
        x = _trees.abstract(x, wide=True)
        self.finder, self.init = finder, stage(optimizer.init, x)
        self.update = stage(optimizer.update, x, self.init.result, x)

    def memory(self, x: Tree) -> Tree:
        zero = jnp.zeros_like(_trees.square(x))
        return self.init(x), None if self.finder.separable else _Bearing(
            _trees.zeros(x), zero, zero
        )

    def move(self, at: Position, z: Tree, tau: Scalar, beta: Scalar, k: Scalar) -> Position:
        found, (moments, bearing) = at.state
        rate = (jnp.maximum(k, 0) + 1.0) ** -0.5
        if bearing is not None:
            mean = _trees.toward(bearing.z, z, rate)
            length = 10 * jnp.sqrt(bearing.update / bearing.gradient)  # Ten steps ahead.
            ahead = _trees.sub(at.x, _trees.scale(jnp.where(length > 0, length, 0), mean))
            inside, found = self.finder.find(ahead, at.x, found, k)
            blocked = _trees.scale(jnp.where(length > 0, 1 / length, 0), _trees.sub(inside, ahead))
            z = _trees.sub(z, blocked)
        update, changed = self.update(z, moments, at.x)
        update = _trees.cast(update, at.x)
        if bearing is not None:
            sizes = _trees.square(z), _trees.square(update)
            bearing = _Bearing(mean, *_trees.toward(bearing[1:], sizes, rate))
        target, residue = _trees.accrue(at.x, update, at.residue)
        moved, found = self.finder.find(target, at.x, found, k)
        new = Position(moved, residue, (found, (_trees.cast(changed, moments), bearing)))
        return _trees.select(k < 0, at, new)
