"""What the experiments share."""

import pathlib
import time

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np

import nasajax as nj

matplotlib.use("Agg")
RESULTS = pathlib.Path("results")


def sp500():
    """Daily returns of 20 S&P 500 stocks, 1990 to 2022, from the prices that skfolio ships."""
    from skfolio.datasets import load_sp500_dataset

    return load_sp500_dataset().pct_change().dropna()


def market(rows, assets, seed=0, dtype=np.float32):
    """Generated daily returns: three factors, unequal means and volatilities, heavy tails."""
    rng = np.random.default_rng(seed)
    table = rng.standard_t(5, (rows, assets)) * rng.uniform(0.005, 0.02, assets)
    table += rng.standard_t(5, (rows, 3)) @ rng.normal(0.003, 0.003, (3, assets))
    table += rng.normal(5e-4, 3e-4, assets)
    return table.astype(dtype)


def nested_monte_carlo(inner, draw, outer, draw_cases, size, mean=jnp.mean):
    """One ordinary level, which averages a fixed number of inner draws for each case."""

    def value(params, _, key):
        first, second = jax.random.split(key)
        cases, keys = draw_cases(first), jax.random.split(second, size)
        values = jax.vmap(lambda key: inner(params, None, draw(key, cases)))(keys)
        return outer(params, mean(values, axis=0), cases)

    return [nj.level(value)]


def seconds(fn):
    began = time.perf_counter()
    jax.block_until_ready(fn())
    return time.perf_counter() - began


def best_of(fn, repeats=3):
    return min(seconds(fn) for _ in range(repeats))


def show(title, frame, **options):
    print(
        f"\n{title}\n{frame.to_string(**{'float_format': '{:.3g}'.format, **options})}", flush=True
    )


def save(figure, name):
    RESULTS.mkdir(exist_ok=True)
    figure.savefig(RESULTS / name, dpi=130)
    print(f"Saved {RESULTS / name}", flush=True)
