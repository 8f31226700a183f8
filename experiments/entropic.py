"""When nesting pays: entropic risk against tuned plug-in Adam, by batch and temperature."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import optimize, special

import nasajax as nj
from experiments.common import show

STEPS = 20_000


def regression(rows=2000, seed=0):
    """One row in ten follows other coefficients, so the robust fit is far from least squares."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 5))
    y = X.sum(1) - 2 * X[:, 0] * (rng.random(rows) < 0.1) + rng.uniform(-0.3, 0.3, rows)
    return X, y


def loss(x, rows):
    return (rows[0] @ x - rows[1]) ** 2


def risk(x, data, temperature):
    losses = loss(np.float64(x), data)
    return temperature * special.logsumexp(losses / temperature, b=1 / len(losses))


def optimum(data, temperature):
    found = optimize.minimize(risk, np.ones(5), (data, temperature), "Nelder-Mead", tol=1e-10)
    return optimize.minimize(risk, found.x, (data, temperature), tol=1e-12).fun


def excess(data, temperature, batch, method):
    """F - min F at the best of five rates, in the median of five seeds."""

    def run(key, rate):
        levels = nj.problems.entropic_risk(loss, data, temperature, batch)
        adam = optax.adam(optax.cosine_decay_schedule(rate, STEPS))
        return nj.solve(levels, np.zeros(5), key, STEPS, method=method, optimizer=adam).params

    grid = nj.sweep(run, jax.random.key(0), 5, rate=jnp.logspace(-3, -1, 5))
    risks = np.apply_along_axis(risk, -1, grid, data, temperature)
    return np.median(risks, axis=1).min() - optimum(data, temperature)


if __name__ == "__main__":
    data = regression()
    rows = [
        {
            "temperature": temperature,
            "batch": batch,
            "min F": optimum(data, temperature),
            "nested": excess(data, temperature, batch, None),
            "plug-in": excess(data, temperature, batch, nj.plug_in()),
        }
        for temperature in (10.0, 1.0, 0.1, 0.01)
        for batch in (4, 32, 256)
    ]
    show("F - min F", pd.DataFrame(rows), index=False)
