"""What every part must do. Each check solves a problem with a known answer through each interface.

The library's own tests run these on the built-in parts.
"""

import functools
import itertools
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.level import Level, level
from nasajax._methods.method import Method, as_method
from nasajax._methods.nasa import nasa
from nasajax._sampling.samplers import Sampler
from nasajax._solve.solution import Solution
from nasajax._solve.solver import solve
from nasajax._solve.transforms import as_optax
from nasajax._support import checks
from nasajax._sweep.sweeps import sweep
from nasajax.sets import Box
from nasajax.sets._icg import bind_constraint
from nasajax.sets._product import Constraint

_STEPS = 8000


class Trial(NamedTuple):
    """A problem, a way to solve it, and the answer that must come."""

    levels: Sequence[Level]
    start: Tree
    optimum: Tree
    tolerance: Tree  # For each entry.
    method: Method | None = None
    constraint: Constraint = None
    steps: int = _STEPS

    def solve(self, key: jax.Array, steps: int, **options: Tree) -> Solution:
        options |= {"method": self.method, "constraint": self.constraint, "progress": False}
        return solve(self.levels, self.start, key, steps, **options)

    def expect(self, found: Tree, where: str) -> None:
        found, optimum = _flat(found), _flat(self.optimum)
        _require(
            np.all(np.abs(found - optimum) <= self.tolerance),
            f"In {where} it reached {found}, but the answer is {optimum}. It is biased, or needs "
            f"more than steps={self.steps}.",
        )


def in_solve(trial: Trial) -> None:
    key, steps = jax.random.key(0), trial.steps
    whole, first = trial.solve(key, steps), trial.solve(key, steps // 8)
    trial.expect(whole.params, "solve")
    others = {"resumed": trial.solve(key, steps - steps // 8, state=first.state)}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("saved to a checkpoint", "read from a checkpoint"):
            others[name] = trial.solve(key, steps, checkpoint=folder)
    for name, other in others.items():
        states = (jax.tree.leaves(trees.without_keys(run.state)) for run in (whole, other))
        _require(
            all(map(np.array_equal, *states, strict=True)),
            f"A run that was {name} differs from an unbroken one. Keep all that changes in the "
            "part's state, and take randomness only from the keys that it is given.",
        )


def in_sweep(trial: Trial) -> None:
    def run(key: jax.Array) -> Tree:
        return trial.solve(key, trial.steps, record=None).params

    found = sweep(run, jax.random.key(1), 4)
    trial.expect(jax.tree.map(functools.partial(np.mean, axis=0), found), "sweep")


def in_optax(trial: Trial) -> None:
    tx = as_optax(trial.levels, trial.method, constraint=trial.constraint)

    def step(carry: Tree, key: jax.Array) -> Tree:
        updates, state = tx.update(None, carry[1], carry[0], key=key)
        return (optax.apply_updates(carry[0], updates), state), carry[0]

    keys = jax.random.split(jax.random.key(2), trial.steps)
    path = jax.lax.scan(step, (trial.start, tx.init(trial.start)), keys)[1]
    trial.expect(jax.tree.map(lambda a: np.mean(a[trial.steps // 2 :], 0), path), "as_optax")


def everywhere(trial: Trial) -> None:
    for check in (in_solve, in_sweep, in_optax):
        check(trial)


def method_trial(method: Method, steps: int = _STEPS) -> Trial:
    """|E x (1 + e/2) - target|² / 2, with part of x in a box. Plug-in SGD ends at 0.8 target."""
    target, start = np.array([1.0, -2.0, 0.5]), {"free": jnp.zeros(1), "boxed": jnp.zeros(2)}
    levels = [
        level(
            lambda x, _, e: jnp.append(x["free"], x["boxed"]) * (1 + e / 2),
            lambda key: jax.random.normal(key, (3,)),
        ),
        level(lambda x, y, _: jnp.sum((y - target) ** 2) / 2),
    ]
    optimum = {"free": target[:1], "boxed": np.clip(target[1:], -1, 1)}
    return Trial(levels, start, optimum, 0.04, method, {"free": None, "boxed": Box(-1, 1)}, steps)


def check_method(method: Method, steps: int = _STEPS) -> None:
    """Raises AssertionError unless the method solves a problem on which plain SGD is biased.

    It must do so in `solve`, `sweep` and `as_optax`, and resume exactly, from a checkpoint too.
    """
    everywhere(method_trial(as_method(method), checks.count(steps, "steps", 8)))


def check_set(constraint: Constraint, like: Tree, steps: int = _STEPS) -> None:
    """Raises AssertionError unless a set or a penalty is convex, consistent, and works in a run.

    Its `project`, `prox` and `lmo` must each beat all the points that they return for other
    inputs, which are random, of many sizes, and shaped as `like`.
    """
    like = trees.widen(checks.parameters(like))
    region, (flat, shaped) = bind_constraint(constraint, like), ravel_pytree(like)
    rng, sizes = np.random.default_rng(0), np.geomspace(0.03, 30, 64)
    inputs = jnp.asarray(rng.normal(size=(64, flat.size)) * sizes[:, None], flat.dtype)

    def over_inputs(fn: Callable[[Tree], Tree]) -> np.ndarray:
        return np.array(jax.lax.map(lambda v: ravel_pytree(fn(shaped(v)))[0], inputs), float)

    def proximal(x: Tree, length: float) -> Tree:
        return region.project_fully(region.prox(x, length), region.start(x)[0])[0]

    # Each answer u comes with a direction g, and must have penalty(v) ≥ penalty(u) + <g, v - u>.
    answers = {}
    for length in (0.5, 2.0) if region.projects else ():
        points = over_inputs(functools.partial(proximal, length=length))
        name = f"prox, at length {length}," if region.penalised else "project"
        answers[name] = points, (np.array(inputs) - points) / length
    if region.bounded:
        vertices = over_inputs(lambda d: region.vertex(d, region.vertex_hint(d), 0.0)[0])
        answers["lmo"] = vertices, -np.array(inputs)
    for (name, (u, g)), (other, (v, _)) in itertools.product(answers.items(), repeat=2):
        at_u, at_v = (np.array(jax.vmap(lambda p: region.penalty(shaped(p)))(p)) for p in (u, v))
        gain = at_u[:, None] + g @ v.T - np.sum(g * u, 1)[:, None] - at_v
        scale = (np.abs(inputs).sum(1) + np.abs(u).sum(1))[:, None] * (
            np.abs(u).max(1)[:, None] + np.abs(v).max(1)
        )
        _require(
            np.all(gain <= 1e-4 * (scale + np.abs(at_v))),
            f"The constraint's {name} is wrong, or it is not convex: a point from its {other} "
            f"would have been better, by {gain.max():.3g}.",
        )

    target = shaped(jnp.asarray(2 * rng.normal(size=flat.size), flat.dtype))
    levels = [
        level(lambda x, _, key: _vector(x) + 0.1 * jax.random.normal(key, flat.shape)),
        level(lambda x, y, _: jnp.sum((y - _vector(target)) ** 2) / 2),
    ]
    everywhere(Trial(levels, like, proximal(target, 1.0), 0.04, None, constraint, steps))


def check_sampler(sampler: Sampler, mean: Tree, steps: int = _STEPS) -> None:
    """Raises AssertionError unless runs find the given `mean` of the sampler's samples.

    They must do so in `solve`, `sweep` and `as_optax`, and resume exactly, from a checkpoint too.
    """
    mean = checks.arrays(mean, "mean", floating=True)
    levels = [
        level(lambda x, _, sample: x - _vector(sample), sampler),
        level(lambda x, y, _: jnp.sum(y**2) / 2),
    ]
    start = jnp.zeros(trees.size(mean))
    # With tau = 1, w is each sample itself.
    probe = solve(levels, start, jax.random.key(3), 100, method=nasa(1, 1e30), record="values")
    (samples,) = probe.history["values"]
    tolerance = 0.1 * np.std(samples, 0).max() + 1e-3 * np.abs(_flat(mean)).max()
    everywhere(Trial(levels, start, mean, tolerance, steps=steps))


def _vector(tree: Tree) -> jax.Array:
    return ravel_pytree(tree)[0]


def _flat(tree: Tree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _require(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise AssertionError(message)
