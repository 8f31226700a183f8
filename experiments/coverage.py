"""Problems of depth 1, 2 and 3 whose optimum and ideal interval are known in closed form.

Each inner level is x (1 + e/2) + e', and the last is sum(c (exp(y - a) - y)) + <e'', y> + e''',
with all noises standard normal. The optimum is x = a, and the Hessian there is diag(c).
"""

import jax
import jax.numpy as jnp
import numpy as np

import nasajax as nj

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
