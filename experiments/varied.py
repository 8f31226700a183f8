"""Varied problems with known optima. The defaults were fitted with four of them in view.

Those are `far_start`, `ill_conditioned`, `deep` and `meta_learning`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import nasajax as nj


class Problem(NamedTuple):
    levels: list
    start: np.ndarray
    error: Callable  # F - min F, in NumPy, for one point.
    curvature: float  # Roughly; a tuning grid for beta is centred here.
    constraint: Any = None
    floor: float | None = None  # The draws times the mean error of an exact fit to them.


def normal(*shape):
    return lambda key: jax.random.normal(key, shape)


def above_minimum(objective, start):
    least = optimize.minimize(objective, start, tol=1e-12).fun
    return lambda x: objective(x) - least


def regression(scales, noise, start):
    """|E[A] x - b|² / 2, where every entry of the matrix A is noisy."""
    size = len(scales)
    rotation = np.linalg.qr(np.random.default_rng(size).normal(size=(size, size)))[0]
    matrix, solution = scales[:, None] * rotation, np.cos(np.arange(size))
    levels = [
        nj.level(lambda x, _, e: (matrix + e) @ x - matrix @ solution, noise),
        nj.level(lambda x, y, _: y @ y / 2),
    ]
    return Problem(levels, start, lambda x: np.sum((matrix @ (x - solution)) ** 2) / 2, 1.0)


def ill_conditioned():
    return regression(np.geomspace(1, 0.02, 8), lambda key: 0.01 * normal(8, 8)(key), np.zeros(8))


def heavy_tailed():
    return regression(
        np.linspace(1, 2, 5), lambda key: 0.2 * jax.random.t(key, 2.5, (5, 5)), np.zeros(5)
    )


def far_start():
    return regression(np.linspace(0.5, 1, 6), lambda key: 0.2 * normal(6, 6)(key), np.full(6, -1e4))


def far_and_flat():
    """The slope is bounded, so it says nothing of how far there is to go."""
    levels = [
        nj.level(lambda x, _, e: x - 2 + e, normal(3)),
        nj.level(lambda x, y, _: jnp.sum(jnp.logaddexp(2 * y, -y))),
    ]
    start = np.array([3e4, -1e3, 50])
    error = above_minimum(lambda x: np.sum(np.logaddexp(2 * (x - 2), 2 - x)), np.zeros(3))
    return Problem(levels, start, error, 0.1)


def deep():
    def error(x):
        for _ in range(7):
            x = x + np.sin(np.roll(x, 1)) / 16
        return np.sum(np.sin(2 * x) / 2 - np.cos(x) + 3 * 3**0.5 / 4) / 4

    return Problem(nj.problems.sine_chain(8, value_noise=0.3), np.full(4, 0.25), error, 1.0)


def himmelblau():
    def residuals(x, xp):
        return xp.stack([x[0] ** 2 + x[1] - 11, x[0] + x[1] ** 2 - 7])

    levels = [
        nj.level(lambda x, _, e: residuals(x, jnp) * (1 + e[0] / 2) + x * e[1], normal(2, 2)),
        nj.level(lambda x, y, _: y @ y),
    ]
    return Problem(levels, np.zeros(2), lambda x: np.sum(residuals(x, np) ** 2), 100.0)


def log_sum_exp():
    rows = np.random.default_rng(2).normal(0.2, 1, (1000, 6))
    levels = [
        nj.level(lambda x, _, r: jnp.mean(jnp.exp(r @ x)), nj.minibatch(rows, 2)),
        nj.level(lambda x, y, _: jnp.log(y), domain=lambda y: jnp.maximum(y, 0.05)),
    ]
    start = np.full(6, 0.3)
    return Problem(
        levels, start, above_minimum(lambda x: np.log(np.mean(np.exp(rows @ x))), start), 1.0
    )


def ratio():
    """A Rayleigh quotient, of two expectations. It is flat along every ray."""
    rows = np.random.default_rng(3).normal(size=(2000, 2, 5)) * [np.linspace(1, 3, 5), np.ones(5)]

    def objective(x):
        top, bottom = np.mean((rows @ x) ** 2, 0)
        return top / bottom

    levels = [
        nj.level(lambda x, _, r: jnp.mean((r @ x) ** 2, 0), nj.minibatch(rows, 8)),
        nj.level(lambda x, y, _: y[0] / y[1], domain=lambda y: jnp.maximum(y, 0.01)),
    ]
    return Problem(levels, np.ones(5), above_minimum(objective, np.ones(5)), 3.0)


def poisson():
    rng = np.random.default_rng(4)
    features = rng.normal(0.3, 0.5, (3000, 12))
    counts = rng.poisson(np.exp(features @ rng.normal(0, 0.4, 12)))

    def loss(x, rows, xp):
        return xp.mean(xp.exp(rows[0] @ x) - rows[1] * (rows[0] @ x))

    levels = [nj.level(lambda x, _, rows: loss(x, rows, jnp), nj.minibatch((features, counts), 4))]
    return Problem(
        levels,
        np.zeros(12),
        above_minimum(lambda x: loss(x, (features, counts), np), np.zeros(12)),
        1.0,
    )


def capped():
    target, region = np.linspace(-0.3, 0.5, 12), nj.sets.Budget(0, 0.25)
    shift = optimize.brentq(lambda t: np.clip(target - t, 0, 0.25).sum() - 1, -1, 1)
    least = np.sum((np.clip(target - shift, 0, 0.25) - target) ** 2)
    levels = [
        nj.level(lambda x, _, e: x * (1 + e[0]) + e[1] / 2, normal(2, 12)),
        nj.level(lambda x, y, _: jnp.sum((y - target) ** 2)),
    ]
    return Problem(
        levels, np.full(12, 1 / 12), lambda x: np.sum((x - target) ** 2) - least, 2.0, region
    )


def meta_learning():
    """One step of adaptation to a task whose gradient is sampled, then that task's loss."""
    slopes, centres = np.random.default_rng(5).uniform(0.5, 2, (2, 3, 4))

    def objective(x):
        return np.sum(np.log(np.cosh(x - 0.3 * slopes * (x - centres) - centres)))

    levels = [
        nj.level(
            lambda x, _, e: x - 0.3 * (slopes + e[0]) * (x - centres + 2 * e[1]), normal(2, 3, 4)
        ),
        nj.level(lambda x, y, _: jnp.sum(jnp.logaddexp(y - centres, centres - y))),
    ]
    # The delta method, for each parameter alone: the gradient's variance over twice the curvature.
    away, shrink = optimize.minimize(objective, np.ones(4)).x - centres, 1 - 0.3 * slopes
    slope = np.tanh(shrink * away)
    bend = shrink * (1 - slope**2)
    variance = 0.09 * ((slope + bend * away) ** 2 + 4 * bend**2 * (1 + slopes**2))
    floor = np.sum(variance.sum(0) / (shrink * bend).sum(0)) / 2
    return Problem(levels, np.full(4, -3.0), above_minimum(objective, np.ones(4)), 1.0, floor=floor)


PROBLEMS = (
    ill_conditioned,
    heavy_tailed,
    far_start,
    far_and_flat,
    deep,
    himmelblau,
    log_sum_exp,
    ratio,
    poisson,
    capped,
    meta_learning,
)


def mean_error(problem, points):
    """The mean over the last axis of runs. A failed run counts as infinite."""
    with np.errstate(all="ignore"):
        errors = np.apply_along_axis(problem.error, -1, np.asarray(points, float))
    return np.where(np.isfinite(errors), np.abs(errors), np.inf).mean(-1)
