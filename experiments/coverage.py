"""How often error bars hold the truth.

`measure` has problems of depth 1, 2 and 3 whose ideal interval is known in closed form.
Each inner level is x (1 + e/2) + e', and the last is sum(c (exp(y - a) - y)) + <e'', y> + e''',
with all noises standard normal. The optimum is x = a, and the Hessian there is diag(c).
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import nasajax as nj
from experiments import references
from experiments.common import best_of

OPTIMUM, CURVATURE = np.array([1.0, -0.5, 0.25]), np.array([0.5, 1.0, 2.0])
LEAST = np.sum(CURVATURE * (1 - OPTIMUM))


def make_levels(depth):
    def inner(x, y, e):
        return (x if y is None else y) * (1 + e[0] / 2) + e[1]

    def outer(x, y, e):
        y = x if y is None else y
        return jnp.sum(CURVATURE * (jnp.exp(y - OPTIMUM) - y) + e[0] * y) + e[1, 0]

    # A sampler each, so that no sample is reused and the ideal below is the true floor.
    return [
        nj.level(fn, lambda key: jax.random.normal(key, (2, 3)))
        for fn in [inner] * (depth - 1) + [outer]
    ]


def measure(depth, steps, replications):
    """Returns the coverage of nominal 95% intervals, and their mean width over the ideal."""
    levels = make_levels(depth)

    def run(key):
        found = nj.solve(levels, OPTIMUM - 2, key, steps, confidence=0.95, record=None)
        return [
            jnp.append(*side) for side in zip(found.interval, found.objective_interval, strict=True)
        ]

    lower, upper = np.asarray(nj.sweep(run, jax.random.key(depth), replications))
    truth = np.append(OPTIMUM, LEAST)
    # The delta method: noise in each inner value moves the optimum one for one.
    variance = np.append(CURVATURE**-2 + (depth - 1) * (1 + OPTIMUM**2 / 4), 1 + OPTIMUM @ OPTIMUM)
    ideal = 2 * 1.96 * np.sqrt(variance / steps)
    return np.mean((lower <= truth) & (truth <= upper), 0), np.mean(upper - lower, 0) / ideal


def in_raw_units(problem, steps=10_000, replications=200):
    """On a problem of the gauntlet: the coverage, the width over the ideal, and the cost.

    Parameters that a constraint holds are left out. The ideal comes from the answers' own spread.
    """
    levels = problem.levels()

    def run(key, confidence):
        options = {"constraint": problem.constraint, "confidence": confidence, "record": None}
        found = nj.solve(levels, problem.start, key, steps, **options)
        return found.params, found.interval

    bare, full = (jax.jit(functools.partial(run, confidence=c)) for c in (None, 0.95))
    keys = jax.random.split(jax.random.key(0), replications)
    x, lower, upper = np.array([[x, *sides] for x, sides in map(full, keys)], float).swapaxes(0, 1)
    free = np.mean(x == np.median(x, 0), 0) < 0.05
    covered = np.mean((lower <= problem.optimum) & (problem.optimum <= upper), 0)[free]
    width = np.median(upper - lower, 0)[free] / (2 * 1.96 * x.std(0)[free])
    times = [best_of(lambda fn=fn: list(map(fn, keys[:8]))) for fn in (bare, full)]
    return {
        "coverage": covered.mean(),
        "least": covered.min(),
        "width": np.median(width),
        "cost": times[1] / times[0],
    }


def of_standard_errors(rows=2500, replications=1000):
    """How often mean-deviation weights ± 1.96 standard errors hold the population's weights."""
    mean, deviation = np.array([4, 5, 6, 7, -20]) * 1e-4, np.linspace(0.01, 0.02, 5)
    root = np.linalg.cholesky((0.3 + 0.7 * np.eye(5)) * np.outer(deviation, deviation))
    start, simplex, rng = np.full(5, 0.2), nj.sets.Simplex(), np.random.default_rng(0)

    def weights(table):
        return next(itertools.islice(references.accelerated(table, 1.0), 200, None))

    def covered():
        # Student's t with 8 degrees of freedom, scaled to a variance of 1.
        table = mean + rng.standard_t(8, (rows, 5)) * 0.75**0.5 @ root.T
        errors = nj.standard_errors(nj.problems.mean_deviation(table, 1.0), start, simplex)
        return np.abs(weights(table) - truth) <= 1.96 * np.asarray(errors)

    truth = weights(mean + 5**0.5 * np.r_[root.T, -root.T])  # These rows have the true moments.
    return {"weight": truth, "coverage": np.mean([covered() for _ in range(replications)], 0)}
