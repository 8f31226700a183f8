"""Bayesian optimisation of a function network (Astudillo and Frazier, arXiv 2112.15311).

The objective is second(first(x), x[1]), and both nodes' outputs are seen. Each has a Gaussian
process, and a posterior draw g(x) of the network passes one draw through the next. That chain is
not a nested expectation: a draw of g is exact, and the paper's expected improvement,
E (g - best)₊, is one level. The upper confidence bound used here is nested:

    E g + KAPPA √(E (g - E g)²)
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from tinygp import GaussianProcess, kernels

import nasajax as nj
from experiments.common import save, show

KAPPA, BUDGET, FIRST, STARTS = 2.0, 24, 6, 16


def network(x):
    """The two nodes' outputs. The second is largest, at 1, where the first is 1.2 and x[1] 0.3."""
    first = np.sin(3 * x[..., 0]) + np.cos(4 * x[..., 2]) * x[..., 3]
    return first, np.exp(-2 * (first - 1.2) ** 2) - 2 * (x[..., 1] - 0.3) ** 2


def node(inputs, outputs, length):
    """Returns a function that draws from the posterior at one input, given standard normals."""
    # Padding with useless observations keeps the shapes, and so the compiled program, the same.
    spare = BUDGET - len(outputs)
    inputs, outputs = np.pad(inputs, ((0, spare), (0, 0))), np.pad(outputs, (0, spare))
    noise = np.where(np.arange(BUDGET) < BUDGET - spare, 1e-4, 1e8)
    kernel = kernels.ExpSquared(length)
    process = GaussianProcess(kernel, jnp.asarray(inputs), diag=noise)

    def draw(point, normal):
        mean, variance = process.predict(outputs, point[None], return_var=True)
        return mean[0] + jnp.sqrt(jnp.maximum(variance[0], 1e-6)) * normal

    return draw


def posterior(X):
    inner, outer = network(X)
    first, second = node(X, inner, 0.6), node(np.c_[inner, X[:, 1]], outer, 0.6)

    def draws(x, normals):
        return jax.vmap(lambda e: second(jnp.stack([first(x, e[0]), x[1]]), e[1]))(normals)

    return draws


def acquisition(draws):
    def normals(key):
        return jax.random.normal(key, (2, 2))

    return [
        nj.level(lambda x, _, e: draws(x, e).mean(), normals),
        nj.level(lambda x, mean, e: (mean, jnp.mean((draws(x, e) - mean) ** 2)), normals),
        nj.level(
            lambda x, y, _: -y[0] - KAPPA * jnp.sqrt(y[1]),
            domain=lambda y: (y[0], jnp.maximum(y[1], 1e-6)),
        ),
    ]


def bounds(draws, points):
    """The bound at each point, by plain Monte Carlo."""
    normals = jax.random.normal(jax.random.key(1), (500, 2))
    values = jax.vmap(lambda x: draws(x, normals))(points)
    return np.asarray(values.mean(1) + KAPPA * values.std(1))


def propose(draws, rng):
    def climb(key, start):
        box = nj.sets.Box(0, 1)
        return nj.solve(acquisition(draws), start, key, 250, constraint=box, record=None).params

    ends = nj.sweep(climb, jax.random.key(0), 1, start=rng.random((STARTS, 4)))[:, 0]
    return np.asarray(ends[np.nanargmax(bounds(draws, ends))])


def optimise(seed):
    rng = np.random.default_rng(seed)
    X = rng.random((FIRST, 4))
    while len(X) < BUDGET:
        X = np.vstack([X, propose(posterior(X), rng)])
    return X


if __name__ == "__main__":
    ways = {
        "confidence bound": np.array([optimise(seed) for seed in range(5)]),
        "random search": np.array(
            [np.random.default_rng(s).random((BUDGET, 4)) for s in range(99)]
        ),
    }
    regrets = {name: 1 - np.maximum.accumulate(network(X)[1], 1) for name, X in ways.items()}
    medians = pd.DataFrame({n: np.median(r, 0) for n, r in regrets.items()}, range(1, BUDGET + 1))
    show("The median regret, by evaluations", medians.iloc[FIRST - 1 :: FIRST])
    medians.plot(logy=True, xlabel="evaluations", ylabel="median regret")
    save(plt.gcf(), "function_network.png")
