"""Sets with flat sides."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax import trees
from nasajax._jax.trees import Array, Scalar, Tree
from nasajax._support import checks
from nasajax.sets._base import Set, VectorSet, flatten, norm, setting, spread
from nasajax.sets._thresholds import onto_budget, onto_simplex


def bounds(lower: Tree, upper: Tree) -> tuple[Tree, Tree]:
    return (
        setting(-np.inf if lower is None else lower, "lower", infinite=True),
        setting(np.inf if upper is None else upper, "upper", infinite=True),
    )


def flat_bounds(lower: Tree, upper: Tree, x: Tree) -> tuple[Array, Array]:
    return flatten(spread(lower, x, "lower")), flatten(spread(upper, x, "upper"))


def ordered(lower: Array, upper: Array, value: Tree, name: str) -> Tree:
    good = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)

    def message() -> str:
        i = np.argmin(good)
        return f"{name} is empty: at entry {i}, lower is {lower[i]:g} and upper {upper[i]:g}."

    return checks.require(good.all(), value, message)


def all_finite(values: Array) -> bool:
    # Traced bounds are taken on trust; an infinite one then fails the run as non-finite.
    return trees.traced(values) or bool(np.isfinite(np.asarray(values)).all())


class Box(Set):
    """lower ≤ x ≤ upper.

    A bound is a number, an array that broadcasts, a pytree of those, or None for no bound.
    """

    static = ("bounded",)
    separable = True

    def __init__(self, lower: Tree = None, upper: Tree = None) -> None:
        self.lower, self.upper = bounds(lower, upper)
        self.bounded = True
        if np.isscalar(lower) and np.isscalar(upper):
            self.bind(np.zeros(()))  # Refuse an empty box at once.

    def bind(self, x: Tree) -> Self:
        lower, upper = flat_bounds(self.lower, self.upper, x)
        bounded = all_finite(lower) and all_finite(upper)
        return self.replace(lower=ordered(lower, upper, self.lower, "Box"), bounded=bounded)

    def _sides(self, x: Tree) -> tuple[Tree, Tree]:
        lower, upper = (trees.cast(spread(b, x, "a bound"), x) for b in (self.lower, self.upper))
        return lower, upper

    def nearest(self, x: Tree, hint: Tree) -> tuple[Tree, Tree]:
        return jax.tree.map(jnp.clip, x, *self._sides(x)), hint

    def vertex(self, direction: Tree, hint: Tree, slack: Scalar) -> tuple[Tree, Tree]:
        sides = self._sides(direction)
        return jax.tree.map(lambda d, a, b: jnp.where(d < 0, b, a), direction, *sides), hint


class Simplex(VectorSet):
    """x ≥ 0 and sum(x) = total, over all the entries of a pytree."""

    def __init__(self, total: Scalar = 1.0) -> None:
        self.total = checks.non_negative(total, "The simplex's total")

    def nearest_hint(self, x: Tree) -> Tree:
        return jnp.array(-jnp.inf, jnp.result_type(*jax.tree.leaves(x)))

    def nearest_vector(self, x: jax.Array, hint: Tree) -> tuple[jax.Array, Tree]:
        return onto_simplex(x, self.total, hint)

    def vertex_vector(self, direction: jax.Array) -> Array:
        return self.total * (jnp.arange(direction.size) == jnp.argmin(direction))


class HalfSpace(VectorSet):
    """<normal, x> ≤ offset."""

    bounded = False

    def __init__(self, normal: Tree, offset: Scalar) -> None:
        self.normal = setting(normal, "normal")
        self.offset = checks.require(
            (flatten(self.normal) != 0).any(),
            checks.number(offset, "offset", lambda _: True, "a number"),
            lambda: "HalfSpace is empty, or is everything, when its normal is zero. Change it.",
        )

    def bind(self, x: Tree) -> Self:
        return self.replace(normal=flatten(spread(self.normal, x, "normal")))

    def nearest_vector(self, x: jax.Array, hint: Tree) -> tuple[jax.Array, Tree]:
        length = norm(self.normal)
        normal = self.normal / length
        for _ in range(2):  # The second pass removes the rounding of a far point's first.
            x = x - jnp.maximum(jnp.sum(normal * x) - self.offset / length, 0) * normal
        return x, hint


class KSparse(VectorSet):
    """The hull of points with at most k entries of ±radius: |x|∞ ≤ radius and |x|₁ ≤ k radius."""

    static = ("k",)

    def __init__(self, k: int, radius: Scalar = 1.0) -> None:
        self.k, self.radius = checks.count(k, "k"), checks.non_negative(radius, "radius")

    def nearest_vector(self, x: jax.Array, hint: Tree) -> tuple[jax.Array, Tree]:
        boxed, total = jnp.clip(x, -self.radius, self.radius), self.k * self.radius
        shrunk = jnp.sign(x) * onto_budget(jnp.abs(x), 0, self.radius, total)
        return jnp.where(jnp.abs(boxed).sum() <= total, boxed, shrunk), hint

    def vertex_vector(self, direction: jax.Array) -> Array:
        _, largest = jax.lax.top_k(jnp.abs(direction), min(self.k, direction.size))
        return self.radius * jnp.zeros_like(direction).at[largest].set(
            -jnp.sign(direction[largest])
        )
