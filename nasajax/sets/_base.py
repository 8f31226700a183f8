"""What every set and penalty offers."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.trees import Array, Scalar, Tree, describe
from nasajax._support import checks


class Set(Node):
    """A closed convex set.

    A subclass writes `project`, `lmo` or both. One whose answers are found by iteration writes
    `nearest` or `vertex` instead, which take and return a hint from one call to the next.
    """

    projects = False  # Whether it can project. Writing the method says so.
    bounded = False  # Whether it has a linear oracle, likewise.
    costly = False  # Whether using it takes far more than a few passes over x.
    penalised = False  # Whether it has a `penalty`.
    separable = False  # Whether it bounds each entry by itself.

    @property
    def entrywise(self) -> bool:
        """Whether its projection and its proximal map take each entry by itself."""
        return self.separable and not self.penalised

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = vars(cls)
        for flag, plain, hinted in ("projects", "project", "nearest"), ("bounded", "lmo", "vertex"):
            if flag not in own and (plain in own or hinted in own):
                setattr(cls, flag, True)

    def bind(self, x: Tree) -> Self:
        """Checks the set against the shapes of `x`, and readies it for them."""
        return self

    def nearest_hint(self, x: Tree) -> Tree:
        return None

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        return point_like(self.project(x), x, "project"), hint

    def vertex_hint(self, x: Tree) -> Tree:
        return None

    def vertex(self, direction: Tree, hint: Tree, slack: Scalar) -> tuple[Tree, Tree]:
        """A point whose product with `direction` is within `slack` diameters² of the least."""
        return point_like(self.lmo(direction), direction, "lmo"), hint

    def penalty(self, x: Tree) -> Scalar:
        """What is added to F."""
        return 0

    def prox(self, x: Tree, length: Scalar) -> Tree:
        """The proximal map of `length` times the penalty."""
        return x

    def admitted(self, lengths: Tree) -> Tree:
        """The step lengths nearest to these, one for each entry, that keep a step exact.

        Most sets mix their entries, and so must have one length for all.
        """
        if self.entrywise:
            return lengths
        mean = jnp.exp(trees.total(jax.tree.map(jnp.log, lengths)) / trees.size(lengths))
        return jax.tree.map(lambda leaf: jnp.full_like(leaf, mean), lengths)

    def prox_by_entry(self, x: Tree, lengths: Tree) -> Tree:
        """`prox`, for lengths that are `admitted`."""
        return self.prox(x, flatten(lengths)[0])

    def enter(self, x: Tree) -> tuple[Tree, Scalar]:
        """A cheap attempt at a feasible start near `x`, and whether it is known to be one."""
        return (self.project_fully(x, x)[0], True) if self.projects else (x, False)

    def direct(self, x: Tree, state: Tree) -> tuple[Set, Tree]:
        """This set and its state, with projections in place of ICG wherever they are cheap."""
        return self, state

    # A run calls the next four. They all project, except in `ICG`.

    def start(self, x: Tree) -> tuple[Tree, Tree]:
        """A feasible point near `x`, and the state that `project_from` carries."""
        return self.project_fully(x, x)

    def project_from(self, target: Tree, x: Tree, state: Tree, k: Scalar) -> tuple[Tree, Tree]:
        """The point nearest to `target`, as well as step k needs it, given a feasible `x`."""
        return self.nearest(target, state)

    def project_fully(self, target: Tree, x: Tree) -> tuple[Tree, Tree]:
        """The same, as well as it can be found, whatever that costs."""
        return self.nearest(target, self.nearest_hint(x))

    def reproject(self, x: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Removes the rounding by which an average of feasible points can leave the set."""
        return self.nearest(x, state)

    def project(self, x: Tree) -> Tree:
        """Returns the point of the set nearest to `x`."""
        x = checks.arrays(x, "x", floating=True)
        bound = self.bind(x)
        if not bound.projects:
            raise ValueError(f"{type(self).__name__} has no projection. Use its lmo.")
        return _project(bound, x)

    def lmo(self, direction: Tree) -> Tree:
        """Returns a point of the set whose product with `direction` is least."""
        direction = checks.arrays(direction, "direction", floating=True)
        return _lmo(require_bounded(self.bind(direction)), direction)


def point_like(point: Tree, x: Tree, method: str) -> Tree:
    if describe(point) != describe(x):
        raise ValueError(
            f"The constraint's {method} turns {describe(x)} into {describe(point)}. "
            "It must return a point shaped like the parameters."
        )
    return trees.cast(point, x)


@jax.jit
def _project(bound: Set, x: Tree) -> Tree:
    wide = trees.widen(x)
    return trees.cast(bound.nearest(wide, bound.nearest_hint(wide))[0], x)


@jax.jit
def _lmo(bound: Set, direction: Tree) -> Tree:
    wide = trees.widen(direction)
    return trees.cast(bound.vertex(wide, bound.vertex_hint(wide), 0.0)[0], direction)


def require_bounded(bound: Set) -> Set:
    if not bound.bounded:
        raise ValueError(
            f"{type(bound).__name__} is unbounded here, or has no lmo, so it cannot serve "
            "projection-free steps. Give every parameter finite bounds, or project instead."
        )
    return bound


class VectorSet(Set):
    """A set that sees a pytree as one long vector."""

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        flat, unflatten = ravel_pytree(x)
        point, hint = self.nearest_vector(flat, hint)
        return unflatten(point.astype(flat.dtype)), hint

    def vertex(self, direction: Tree, hint: Tree, slack: Scalar) -> tuple[Tree, Tree]:
        flat, unflatten = ravel_pytree(direction)
        return unflatten(jnp.asarray(self.vertex_vector(flat), flat.dtype)), hint

    def nearest_vector(self, x: jax.Array, hint: Tree) -> tuple[jax.Array, Tree]:
        raise NotImplementedError

    def vertex_vector(self, direction: jax.Array) -> Array:
        raise NotImplementedError


def setting(value: Tree, name: str, **options: bool) -> Tree:
    """A set's bounds or normal. They stay in NumPy, so that they can be checked under `jit` too."""
    checked = checks.arrays(value, name, floating=True, narrow=False, **options)
    return checked if trees.traced(checked) else jax.tree.map(np.asarray, checked)


def spread(value: Tree, x: Tree, name: str) -> Tree:
    """Broadcasts a number, an array or a prefix of the pytree `x` to the shapes of `x`."""
    xp = jnp if trees.traced(value) else np
    try:
        return jax.tree.map(
            lambda v, part: jax.tree.map(lambda leaf: xp.broadcast_to(v, leaf.shape), part),
            value,
            x,
        )
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{name} is {describe(value)}, which does not fit parameters of {describe(x)}. "
            "Pass one number, or one for each parameter."
        ) from error


def flatten(tree: Tree) -> Array:
    xp = jnp if trees.traced(tree) else np
    return xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def norm(x: jax.Array, axis: int | None = None) -> jax.Array:
    """The Euclidean norm, which neither overflows nor underflows. It keeps the reduced axes."""
    top = jnp.max(jnp.abs(x), axis, keepdims=True)
    return top * jnp.sqrt(jnp.sum(jnp.square(x / jnp.where(top > 0, top, 1)), axis, keepdims=True))


def group_sums(values: jax.Array, groups: Array, count: int) -> jax.Array:
    """A scatter would keep a small loop from compiling as one kernel, so small ones use a mask."""
    if values.size * count > 2048:
        return jax.ops.segment_sum(values, groups, count)
    return jnp.where(groups[None] == jnp.arange(count)[:, None], values[None], 0).sum(1)


def unit(x: jax.Array, axis: int | None = None) -> jax.Array:
    length = norm(x, axis)
    return x / jnp.where(length > 0, length, 1)


class Everything(Set):
    """No constraint."""

    separable = True

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        return x, hint


class Penalty(Everything):
    """A convex term that is added to F, and that a proximal step handles exactly.

    A subclass writes `penalty(x)`, and `prox(x, length)`, the u that minimises
    length * penalty(u) + |u - x|² / 2.
    """

    penalised = True

    def penalty(self, x: Tree) -> Scalar:
        raise NotImplementedError(f"{type(self).__name__} must write penalty(x).")

    def prox(self, x: Tree, length: Scalar) -> Tree:
        raise NotImplementedError(f"{type(self).__name__} must write prox(x, length).")
