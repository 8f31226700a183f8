"""Hedges the tail risk of an option book whose value in each scenario is found by simulation.

The book is short a put and a call. A scenario is the stock's price in a month, and an inner draw is
one path on from there to expiry. We choose how much stock and how many listed puts to hold, for the
least CVaR at 95%. The book's Black-Scholes value gives the true optimum, by quadrature.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from scipy import optimize, stats

import nasajax as nj
from experiments.common import nested_monte_carlo, save, show

SPOT, VOLATILITY, HORIZON, EXPIRY, TAIL, BATCH = 100.0, 0.3, 1 / 12, 0.5, 0.05, 32
BOOK = {"put": (95.0, -1, 1000), "call": (110.0, 1, 400)}  # Strike, sign, and the number sold.
LISTED, MARKUP = 97.0, 1.3  # The strike of the puts that expire at the horizon, and their cost.
START = {"hedge": np.zeros(2), "threshold": 0.0}


def black_scholes(price, strike, sign, time):
    spread = VOLATILITY * np.sqrt(time)
    high = np.log(price / strike) / spread + spread / 2
    return sign * (
        price * stats.norm.cdf(sign * high) - strike * stats.norm.cdf(sign * (high - spread))
    )


def book(price, time):
    return sum(sold * black_scholes(price, k, sign, time) for k, sign, sold in BOOK.values())


OWED, PREMIUM = book(SPOT, EXPIRY), MARKUP * black_scholes(SPOT, LISTED, -1, HORIZON)


def moved(price, noise, time):
    return price * jnp.exp(VOLATILITY * (np.sqrt(time) * noise - VOLATILITY * time / 2))


def draw_scenarios(key):
    return moved(SPOT, jax.random.normal(key, (BATCH,)), HORIZON)


def draw_paths(key, prices):
    return moved(prices, jax.random.normal(key, prices.shape), EXPIRY - HORIZON)


def payout(params, _, prices):
    return sum(sold * jax.nn.relu(sign * (prices - k)) for k, sign, sold in BOOK.values())


def losses(hedge, owed, prices):
    return (
        owed
        - OWED
        - hedge[0] * (prices - SPOT)
        - hedge[1] * (jax.nn.relu(LISTED - prices) - PREMIUM)
    )


def cvar(params, owed, prices):
    """Rockafellar and Uryasev's form, whose minimum in the threshold is the CVaR."""
    over = jax.nn.relu(losses(params["hedge"], owed, prices) - params["threshold"])
    return params["threshold"] + over.mean() / TAIL


LEVELS = [nj.level(payout, nj.given(draw_paths)), nj.level(cvar, draw_scenarios)]
PRICES = np.asarray(moved(SPOT, stats.norm.ppf((np.arange(40_000) + 0.5) / 40_000), HORIZON))
VALUES = book(PRICES, EXPIRY - HORIZON)


def true_cvar(hedge):
    ordered = np.sort(np.asarray(losses(np.asarray(hedge), VALUES, PRICES), float))
    return ordered[-int(TAIL * len(ordered)) :].mean()


def solved(levels, steps, seeds):
    def run(key):
        found = nj.solve(levels, START, key, steps, record=None)
        return found.params["hedge"], found.objective, found.samples * BATCH

    return nj.sweep(run, jax.random.key(0), seeds)


def main(steps=1000, seeds=8):
    best = optimize.minimize(true_cvar, [-100.0, 100.0], method="Nelder-Mead")
    results = {"nasajax": solved(LEVELS, steps, seeds)}
    draws = float(np.mean(results["nasajax"][2]))
    for size in (512, 2048, 8192):
        levels = nested_monte_carlo(payout, draw_paths, cvar, draw_scenarios, size)
        results[f"inner size {size}"] = solved(levels, int(draws / BATCH / (size + 1)) - 16, seeds)
    rows = {
        name: [np.mean([true_cvar(h) for h in hedges]) - best.fun, np.mean(reported) - best.fun]
        for name, (hedges, reported, _) in results.items()
    }
    table = pd.DataFrame(rows, ["true CVaR over the least", "reported CVaR over the least"]).T
    show(f"The least CVaR is {best.fun:.0f}, at {best.x.round()}. With {draws:.3g} draws:", table)

    rival = table.iloc[1:, 0].idxmin()
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(PRICES, losses(np.zeros(2), VALUES, PRICES), "0.6", label="no hedge")
    left.plot(PRICES, losses(best.x, VALUES, PRICES), "k--", label="optimum")
    for name in ("nasajax", rival):
        left.plot(PRICES, losses(results[name][0][0], VALUES, PRICES), label=name)
        right.plot(*results[name][0].T, "o", label=name)
    right.plot(*best.x, "k*", markersize=14, label="optimum")
    left.set(xlabel="price in a month", ylabel="loss", xlim=(78, 126), ylim=(-1500, 4000))
    right.set(xlabel="shares", ylabel="listed puts", title="The hedge, for each seed")
    left.legend()
    save(figure, "hedging.png")


if __name__ == "__main__":
    main()
