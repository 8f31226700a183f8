"""The design of an experiment that maximises its expected information gain.

Two rates have normal priors, and two noisy measurements are made at times that we choose. Each
has the mean θ₁ t exp(-t) + θ₂ (1 - exp(-t)) exp(-t / 4). The gain is E log p(y | θ) / p(y), where
p(y) = E p(y | θ') is an inner mean for each y. The model is linear, so the gain has a closed form.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from scipy import optimize

import nasajax as nj
from experiments.common import nested_monte_carlo, save, show

PRIOR, NOISE, BATCH = np.array([3.0, 1.0]), 0.25, 32
START, TIMES = np.array([0.3, 7.0]), nj.sets.Box(0.0, 10.0)


def shapes(times):
    return PRIOR * jnp.stack([times * jnp.exp(-times), -jnp.expm1(-times) * jnp.exp(-times / 4)], 1)


def exact_gain(times):
    return jnp.linalg.slogdet(jnp.eye(2) + shapes(times).T @ shapes(times) / NOISE**2)[1] / 2


def draw_experiments(key):
    """The true rates, over their prior deviations, and the noise in each measurement."""
    return jnp.split(jax.random.normal(key, (BATCH, 4)), [2], 1)


def draw_other_rates(key, experiments):
    return jax.random.normal(key, (BATCH, 2)), *experiments


def log_ratio(times, _, sample):
    """log p(y | θ') / p(y | θ)."""
    other, rates, noise = sample
    residuals = (rates - other) @ shapes(times).T / NOISE + noise
    return jnp.sum(noise**2 - residuals**2, 1) / 2


def minus_gain(times, log_mean_ratio, _):
    return log_mean_ratio.mean()


LEVELS = [
    nj.level(log_ratio, nj.given(draw_other_rates), log=True),
    nj.level(minus_gain, draw_experiments),
]


def solved(levels, steps, seeds):
    def run(key):
        found = nj.solve(levels, START, key, steps, constraint=TIMES, record=None)
        return found.params, -found.objective, found.samples * BATCH

    return nj.sweep(run, jax.random.key(0), seeds)


def main(steps=500, seeds=4):
    best = optimize.minimize(
        lambda t: -float(exact_gain(t)), START, method="Nelder-Mead", bounds=[(0, 10)] * 2
    )
    results = {"nasajax": solved(LEVELS, steps, seeds)}
    draws = float(np.mean(results["nasajax"][2]))
    for size in (64, 256, 1024):
        parts = log_ratio, draw_other_rates, minus_gain, draw_experiments
        levels = nested_monte_carlo(*parts, size, nj.log_mean_exp)
        results[f"inner size {size}"] = solved(levels, int(draws / BATCH / (size + 1)) - 16, seeds)
    rows = {
        name: [-best.fun - np.mean(jax.vmap(exact_gain)(times)), np.mean(reported) + best.fun]
        for name, (times, reported, _) in results.items()
    }
    table = pd.DataFrame(rows, ["true gain under the most", "reported gain over the most"]).T
    show(f"The most gain is {-best.fun:.4f}, at {best.x.round(2)}. With {draws:.3g} draws:", table)

    rival, grid = table.iloc[1:, 0].idxmin(), np.linspace(0.01, 8, 200)
    gains = jax.vmap(jax.vmap(lambda a, b: exact_gain(jnp.array([a, b]))))
    figure, ax = plt.subplots(figsize=(6, 4.5), layout="constrained")
    first, last = np.meshgrid(grid / 4, grid)
    figure.colorbar(ax.contourf(first, last, gains(first, last), 30, cmap="Greys_r"), label="gain")
    for name in ("nasajax", rival):
        ax.plot(*np.sort(results[name][0]).T, "o", label=name)
    ax.plot(*np.sort(best.x), "k*", markersize=12, label="optimum")
    ax.set(xlabel="first time", ylabel="second time", title="The design, for each seed")
    ax.legend()
    save(figure, "design.png")


if __name__ == "__main__":
    main()
