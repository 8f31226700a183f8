"""Conditional nesting, against nested Monte Carlo at the best inner size chosen with hindsight.

Each problem is F(x) = E loss(x · E[seen | case], case), whose optimum is known. At equal draws the
rival gets the exact minimum on its samples, at every inner size in steps of √2. For the time to an
accuracy it is averaged SGD in plain JAX, which is granted the exact minimum's error.
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from scipy import optimize, stats

import nasajax as nj
from experiments.common import best_of, save, seconds, show


class Problem(NamedTuple):
    """A case is a true feature u ~ N(0, 1) and a label. What is seen is u plus noise."""

    label: Callable  # (key, u).
    loss: Callable  # (score, label).
    optimum: float
    spread: float
    noise: Callable = jax.random.normal
    batch: int = 1
    unit: float = 1.0

    def case(self, key, shape):
        first, second = jax.random.split(key)
        u = jax.random.normal(first, shape)
        return u, self.label(second, u)

    def seen(self, key, case):
        return self.unit * (case[0] + self.spread * self.noise(key, case[0].shape))

    def levels(self):
        return [
            nj.level(lambda x, _, seen: seen * x, nj.given(self.seen)),
            nj.level(
                lambda x, score, case: jnp.mean(self.loss(score, case[1])),
                lambda key: self.case(key, (self.batch,)),
            ),
        ]


def logistic(spread, **options):
    def label(key, u):
        return jnp.where(jax.random.uniform(key, u.shape) < jax.nn.sigmoid(u), 1.0, -1.0)

    return Problem(label, lambda score, y: jax.nn.softplus(-y * score), 1.0, spread, **options)


def linear(loss, spread):
    return Problem(lambda key, u: 2 * u + jax.random.normal(key, u.shape), loss, 2.0, spread)


def rare(key, shape):
    return (jax.random.bernoulli(key, 0.01, shape) - 0.01) / np.sqrt(0.0099)


PROBLEMS = {
    "instrumental": linear(lambda score, y: (score - y) ** 2, 1.0),
    "instrumental, noise 6": linear(lambda score, y: (score - y) ** 2, 6.0),
    "logistic": logistic(1.0),
    "logistic, noise 0.3": logistic(0.3),
    "logistic, noise 5": logistic(5.0),
    "logistic, batch 32, raw units": logistic(1.0, batch=32, unit=1e4),
    "logistic, rare events": logistic(1.0, noise=rare),
    "median (a kink)": linear(lambda score, y: jnp.abs(score - y), 1.0),
}


def ours(problem, steps, seeds):
    """The mean squared relative error, and the mean draws."""

    def run(key):
        found = nj.solve(problem.levels(), 0.0, key, steps, record=None)
        return found.params * problem.unit / problem.optimum - 1, found.samples * problem.batch

    errors, draws = nj.sweep(run, jax.random.key(0), seeds)
    return float(np.mean(errors**2)), float(np.mean(draws))


def steps_for(problem, draws):
    steps = draws / 9 / problem.batch
    for share in 0.1, 1:
        steps *= (share * draws / ours(problem, int(share * steps), 8)[1]) ** 0.85
    return int(steps)


def fixed_sizes(problem, cases=1_000_000):
    """For each inner size, the rival's relative bias, and its variance for one case.

    They are those of the exact minimum on many cases, by the sandwich formula.
    """
    rng, rows = np.random.default_rng(0), {}
    u, label = problem.case(jax.random.key(1), (cases,))
    slope = jax.jit(
        lambda x, mean: jax.grad(lambda score: problem.loss(score, label).sum())(x * mean) * mean
    )

    def fit(mean):
        return optimize.brentq(lambda x: np.mean(slope(x, mean), dtype=float), -1, 4, xtol=1e-6)

    exact, share = fit(u), (rng.permutation(cases) + 0.5) / cases
    for size in np.unique(np.round(2 ** np.arange(0, 16, 0.5))):
        if problem.noise is rare:
            noise = (stats.binom.ppf(share, size, 0.01) / size - 0.01) / np.sqrt(0.0099)
        else:
            noise = stats.norm.ppf(share) / np.sqrt(size)
        mean = u + problem.spread * noise
        x = fit(mean)
        bend = np.mean(slope(1.05 * x, mean) - slope(0.95 * x, mean)) / (0.1 * x)
        rows[size] = x / exact - 1, np.var(slope(x, mean)) / (bend * exact) ** 2
    return pd.DataFrame(rows, ["bias", "variance"]).T


def best_fixed(sizes, draws):
    errors = sizes.bias**2 + sizes.variance * (sizes.index + 1) / draws
    return errors.min(), errors.idxmin()


def equal_draws(problems, budgets, seeds):
    rows = {}
    for name, problem in problems.items():
        sizes = fixed_sizes(problem)
        for budget in budgets:
            error, draws = ours(problem, steps_for(problem, budget), seeds)
            rival, size = best_fixed(sizes, draws)
            rows[name, budget] = draws, error, rival, size, rival / error
            print(name, *(f"{value:.3g}" for value in rows[name, budget]), flush=True)
    columns = ["draws", "ours", "best fixed", "its size", "ratio"]
    return pd.DataFrame(rows, columns, dtype=float).T


@functools.partial(jax.jit, static_argnums=(0, 1))
def plain_sgd(problem, size, key, rate, steps):
    def loss(x, key):
        first, second = jax.random.split(key)
        case = problem.case(first, (32,))
        mean = jax.vmap(problem.seen, (0, None))(jax.random.split(second, size), case).mean(0)
        return problem.loss(x * mean, case[1]).mean()

    def step(k, carry):
        x = carry[0] - rate * (1 + k) ** -0.6 * jax.grad(loss)(carry[0], jax.random.fold_in(key, k))
        return x, carry[1] + 2 * (x - carry[1]) / (k + 2)

    return jax.lax.fori_loop(0, steps, step, (0.0, 0.0))[1]


def time_to_accuracy(problem, budget, seeds):
    """The seconds that the rival takes to reach the error that we reach with these draws."""
    key = jax.random.key(0)
    steps, sizes = steps_for(problem, budget), fixed_sizes(problem)
    error, _ = ours(problem, steps, seeds)
    cases = (sizes.variance / (error - sizes.bias**2)).where(sizes.bias**2 < error)
    size = (cases * (sizes.index + 1)).idxmin()
    # Its time is in proportion to its steps, so no more than about a second of them is run.
    needed = cases[size] / 32
    taken = int(min(needed, 1e8 / 32 / size))
    rival = functools.partial(plain_sgd, problem, int(size), key, 1.0, taken)

    def run():
        return nj.solve(problem.levels(), 0.0, key, steps, progress=False).params

    jax.clear_caches()
    first = seconds(run), seconds(rival)
    warm = best_of(rival)
    return (
        error,
        best_of(run),
        warm * needed / taken,
        first[0],
        first[1] + warm * (needed / taken - 1),
    )


def plot(table):
    names = table.index.unique(0)
    figure, axes = plt.subplots(1, len(names), figsize=(10, 4), layout="constrained")
    for name, ax in zip(names, axes, strict=True):
        rows = table.loc[name]
        for column, label in ("ours", "nasajax"), ("best fixed", "best fixed size"):
            slope = np.polyfit(np.log(rows.draws), np.log(rows[column]), 1)[0]
            ax.loglog(rows.draws, rows[column], "o-", label=f"{label}, slope {slope:.2f}")
            print(f"{name}, {label}: slope {slope:.2f}")
        ax.loglog(
            rows.draws, rows.ours.iloc[0] * rows.draws.iloc[0] / rows.draws, "k:", label="1/n"
        )
        ax.set(title=name, xlabel="draws", ylabel="squared relative error")
        ax.legend(fontsize=8)
    save(figure, "conditional.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["draws", "rate", "time"])
    study = parser.parse_args().study
    batched = {name: PROBLEMS[name]._replace(batch=32) for name in ("instrumental", "logistic")}
    if study == "draws":
        show("Mean squared relative error at equal draws", equal_draws(PROBLEMS, [1e6], 128))
    elif study == "rate":
        show("The same, as draws grow", table := equal_draws(batched, [1e5, 1e6, 1e7, 1e8], 48))
        plot(table)
    else:
        times = {name: time_to_accuracy(one, 1e6, 24) for name, one in batched.items()}
        columns = ["error", "ours", "plain JAX", "ours, first call", "plain JAX, first call"]
        show("Seconds to the same error", pd.DataFrame(times, columns).T)
