"""Evaluates the parts of a problem at fixed points, which no release may move.

A probe is a jitted `read(part, x, words, shake)`, which returns named results. Each is taken twice,
the second time with its inputs shaken by a little more than rounding. The difference tells how far
other software may be from it, however ill-conditioned the code is.
"""

import collections
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._checkpoints import sums
from nasajax._checkpoints.marks import Marks, Readings
from nasajax._core.iteration import Inputs, Iteration
from nasajax._jax import sharding, staging, trees
from nasajax._jax.trees import Flag, Tree
from nasajax._levels.composition import Composition
from nasajax._methods.optimizer import OptimizerStep
from nasajax.sets._base import Set
from nasajax.sets._icg import ICG
from nasajax.sets._product import Product

Results = dict[str, list[Tree]]
Sites = dict[str, tuple[Tree, float]]  # By name, a centre and a radius.

_RADII = 1.0, 10.0, 1e2, 1e4, 1e6
_PROBES, _PILES, _PERIOD = 4, 7, 4099


def _size(x: Tree) -> float:
    squares = sum(float(np.square(a, dtype=float).sum()) for a in jax.tree.leaves(x))
    return (squares / trees.size(x)) ** 0.5


def around(start: Tree) -> Sites:
    start = jax.device_get(trees.widen(start))
    far = {f"{radius:g} away": (start, radius) for radius in _RADII}
    return {"near": (start, 0.1 * _size(start) or 0.03)} | far


def beside(x: Tree, start: Tree) -> Sites:
    """Not at x itself, which may lie on a kink."""
    x, start = jax.device_get((x, trees.widen(start)))
    return {"near": (x, 0.01 * (max(_size(x), _size(start)) or 1))}


def pattern(like: Tree, seed: int) -> Tree:
    """Fixed numbers between -1 and 1."""
    leaves, structure = jax.tree.flatten(like)
    numbers = (sums.uniform(min(a.size, _PERIOD), seed, i * _PERIOD) for i, a in enumerate(leaves))
    pairs = zip(numbers, leaves, strict=True)
    return jax.tree.unflatten(structure, [np.resize(n.astype(a.dtype), a.shape) for n, a in pairs])


def _point(centre: Tree, radius: float, seed: int, shake: float) -> Tree:
    def one(x: np.ndarray, way: np.ndarray, tremor: np.ndarray) -> np.ndarray:
        # Half go upward in every entry, for code that needs positive parameters.
        return np.asarray((x + radius * (np.abs(way) if seed % 2 else way)) * (1 + shake * tremor))

    return jax.tree.map(one, centre, pattern(centre, seed), pattern(centre, seed + 1000))


def sketched(results: list[Tree]) -> np.ndarray:
    """Sums and norms, by pile."""
    parts = [jax.tree.leaves(jax.device_get(trees.without_keys(part))) for part in results]
    flat = (np.concatenate([np.ravel(np.real(a)) for a in part or [0.0]]) for part in parts)
    return np.hstack([sums.sketch(part, _PILES) for part in flat])


def readings(read: Any, part: Tree, like: Tree, sites: Sites, words: int = 1) -> Marks:
    """What `read` finds of a part. A part with side effects is never run."""

    def arguments(site: str, seed: int, shake: float) -> tuple[Tree, ...]:
        x = sharding.placed_like(_point(*sites[site], seed, shake), like)
        return part, x, sums.words(words, seed), np.float32(shake)

    def take(site: str, seed: int, shake: float) -> dict[str, np.ndarray]:
        results = read(*arguments(site, seed, shake))
        # Far out, a slope such as 1 - tanh² is nothing but rounding.
        wanted = (name for name in results if site == "near" or not name.startswith("derivatives"))
        return {name: sketched(results[name]) for name in wanted}

    jaxpr = read.trace(*arguments("near", 0, 0.0)).jaxpr.jaxpr
    if any(equation.primitive.name == "io_callback" for equation in staging.equations(jaxpr)):
        return {}
    # Sets are found by iteration, which a release may stop elsewhere.
    shake = max(staging.rounding(jaxpr) ** (2 / 3), 1e-4 * (read is of_set))
    found = collections.defaultdict[str, dict[str, Any]](dict)
    for number, site in enumerate(sites):
        seeds = range(number * _PROBES, (number + 1) * _PROBES)
        with warnings.catch_warnings(action="ignore"):
            try:
                pairs = [(take(site, seed, 0.0), take(site, seed, shake)) for seed in seeds]
            except jax.errors.JaxRuntimeError, ValueError:  # A callback has refused the point.
                continue
            for name in pairs[0][0]:
                both = np.array([[one[name] for one in pair] for pair in pairs])
                (plain, norms), (shaken, _) = np.moveaxis(both, 0, 2)
                errors = 2 * np.abs(shaken - plain) + shake * norms + 1e-30
                # What has decayed on the way out may still be rounded as it was further in.
                errors = np.fmax.reduce([*errors, *(inner for _, inner in found[name].values())])
                found[name][site] = plain.tolist(), errors.tolist()
    return {name: [Readings(taken)] for name, taken in found.items()}


def _waves(like: Tree) -> Tree:
    def one(a: jax.Array) -> jax.Array:
        turns = (jnp.arange(a.size) * 37 % 101 - 60) / 64
        return turns.reshape(a.shape).astype(a.dtype)

    return jax.tree.map(one, like)


def _shaken(tree: Tree, shake: jax.Array) -> Tree:
    def one(a: jax.Array) -> jax.Array:
        if not jnp.issubdtype(a.dtype, jnp.floating):
            return a
        # A whole number may be a label, and no software rounds it.
        return jnp.where(a == jnp.round(a), a, a + shake.astype(a.dtype) * a * _waves(a))

    return jax.tree.map(one, tree)


def words_for(levels: Composition) -> int:
    return 1 + sum(level.sampler.words * level.batch for level in levels)


def _drawn(levels: Composition, words: jax.Array) -> list[Tree]:
    ends = np.cumsum([level.sampler.words * level.batch for level in levels])
    return [level.draw(own) for level, own in zip(levels, jnp.split(words, ends), strict=False)]


@jax.jit
def of_levels(part: tuple[Composition, Tree, Flag], x: Tree, words: Tree, shake: Tree) -> Results:
    """Each level's sample, value and gradient. Its y is the value below, or that level's w."""
    levels, estimates, saved = part
    results: Results = collections.OrderedDict()  # A change is blamed on the first that shows it.
    drawn, states = _drawn(levels, words), [level.start() for level in levels]
    for _ in range(1 + levels.markov):  # A chain's first state may hide a part of its kernel.
        states, samples = levels.take(drawn, states, x)
    y, state = None, levels[0].model_state
    for i, (level, sample) in enumerate(zip(levels, _shaken(samples, shake), strict=True)):
        value, pull, state = level.linearize(x, y, sample, state)[:3]
        results[f"samples of levels[{i}]"] = [sample if level.sampler.size else None]
        results[f"values of levels[{i}]"] = [value, state]
        results[f"derivatives of levels[{i}]"] = list(pull(_waves(value)))
        if i + 1 < len(levels):
            sides = [level.admit(trees.scale(factor, value)) for factor in (1, -1, 1e-6)]
            results[f"domain of levels[{i + 1}]"] = sides
        if estimates[i] is not None:
            value = trees.select(saved, estimates[i], value)
        y = level.admit(_shaken(value, shake))
    return results


@jax.jit
def of_set(region: Set, x: Tree, *_: Tree) -> Results:
    def maps(region: Set, x: Tree) -> Iterator[Tree]:
        if isinstance(region, Product):
            for pair in zip(region.parts, region.split(x), strict=True):
                yield from maps(*pair)
        elif isinstance(region, ICG):  # Vertices may tie, but their height is one number.
            yield trees.dot(x, region.vertex(x, region.vertex_hint(x), 0.0)[0])
        else:
            yield region.nearest(region.prox(x, 0.5), region.nearest_hint(x))[0]

    return {"constraint": [list(maps(region, x)), region.penalty(x)]}


def _step_number(word: jax.Array) -> jax.Array:
    """From 0 to a billion, evenly in its logarithm."""
    return ((word >> 2) >> (word % 30)).astype(jnp.int32)


@jax.jit
def of_schedule(schedule: Callable[..., Tree], x: Tree, words: Tree, shake: Tree) -> Results:
    values = jax.lax.map(schedule, _step_number(words))
    # The tail of a schedule, such as 1 + cos, is all rounding.
    return {"tau or beta": [values + shake * values.max()]}


@jax.jit
def of_optimizer(step: OptimizerStep, x: Tree, words: Tree, shake: Tree) -> Results:
    def aged(leaf: jax.Array) -> jax.Array:
        counts = leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, jnp.signedinteger)
        return _step_number(words[0]).astype(leaf.dtype) if counts else leaf

    def update(state: Tree, size: jax.Array) -> tuple[Tree, Tree]:
        z = trees.add(trees.scale(size, x), _shaken(_waves(x), shake))
        change, moved = step.update(z, state, x)
        return jax.tree.map(lambda a, b: a.astype(b.dtype), moved, state), change

    first = jax.tree.map(aged, trees.strong(step.init(x)))
    return {"optimizer": [jax.lax.scan(update, first, jnp.array([1.0, -0.3]))[1]]}


@jax.jit
def of_method(iteration: Iteration, x: Tree, words: Tree, shake: Tree) -> Results:
    """A few iterations, for parts whose code is the user's."""

    def step(state: Tree, number: jax.Array) -> tuple[Tree, None]:
        draws = range(iteration.estimator.draws)
        drawn = [_drawn(iteration.levels, words * (2 * number + 1) + i) for i in draws]
        inputs = Inputs(iteration.clock(state.iteration), _shaken(drawn, shake), words[-1])
        state, to = iteration.move(state, state.params, state.estimate.gradient, inputs.clock)
        state = iteration.observe(state, to.x, inputs, to.lost)[0]
        return state._replace(iteration=state.iteration + 1), None

    last = jax.lax.scan(step, iteration.start(x), jnp.arange(4, dtype=jnp.uint32))[0]
    return {"method": [last.params, last.estimate.w, last.estimate.gradient]}
