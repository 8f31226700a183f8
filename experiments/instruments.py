"""Instrumental regression with a small network: min E (outcome - E[h(treatment) | instrument])².

A hidden cause moves both the treatment and the outcome, so least squares is misled. The minimum is
the true effect, h = `effect`. The treatment's law given the instrument stands for a fitted first
stage. The rival is nested Monte Carlo, with the inner size and Adam's rate that do best.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib import pyplot as plt

import nasajax as nj
from experiments.common import nested_monte_carlo, save, show

GRID, BATCH = np.linspace(-3, 3, 121), 32
START = (np.ones((1, 12)), np.linspace(-5, 5, 12)), (np.zeros((12, 1)), np.zeros(1))


def effect(treatment):
    return 2 * jnp.sin(treatment)


def network(params, treatment):
    (first, bias), (second, offset) = params
    return (jnp.tanh(treatment[:, None] @ first + bias) @ second + offset)[:, 0]


def draw_cases(key):
    """Instruments and outcomes."""
    keys = jax.random.split(key, 3)
    instrument = jax.random.uniform(keys[0], (BATCH,), minval=-4, maxval=4)
    hidden, chance = (jax.random.normal(k, (BATCH,)) for k in keys[1:])
    return instrument, effect(instrument + 0.8 * hidden + 0.6 * chance) + hidden


def draw_treatments(key, cases):
    return cases[0] + jax.random.normal(key, (BATCH,))


def predict(params, _, treatments):
    return network(params, treatments)


def loss(params, predicted, cases):
    return jnp.mean((cases[1] - predicted) ** 2)


LEVELS = [nj.level(predict, nj.given(draw_treatments)), nj.level(loss, draw_cases)]


def excess(params):
    """F less its minimum, by quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    treatments = np.linspace(-4, 4, 161)[:, None] + nodes
    errors = network(params, treatments.ravel()).reshape(treatments.shape) - effect(treatments)
    return jnp.mean((errors @ weights / weights.sum()) ** 2)


def train(levels, steps, seeds, rates=(0.01, 0.03, 0.1)):
    """At Adam's best rate: each seed's curve, the excess, the effect's error, and the draws."""

    def run(key, rate):
        adam = optax.adam(optax.cosine_decay_schedule(rate, steps))
        found = nj.solve(levels, START, key, steps, optimizer=adam, record=None)
        return network(found.params, GRID), excess(found.params), found.samples * BATCH

    curves, excesses, draws = nj.sweep(run, jax.random.key(0), seeds, rate=rates)
    best = np.argmin(excesses.mean(1))
    error = np.mean((curves[best] - effect(GRID)) ** 2)
    return curves[best], *map(float, (excesses[best].mean(), error, draws[best].mean()))


def main(steps=20_000, seeds=4):
    curves, *errors, draws = train(LEVELS, steps, seeds)
    rivals = {
        size: train(
            nested_monte_carlo(predict, draw_treatments, loss, draw_cases, size),
            int(draws / BATCH / (size + 1)),
            seeds,
        )
        for size in (1, 8, 16, 32, 64)
    }
    rows = {"nasajax": errors} | {f"inner size {m}": found[1:3] for m, found in rivals.items()}
    show(f"At {draws:.3g} draws", pd.DataFrame(rows, ["F - min F", "the effect's squared error"]).T)

    best = min(rivals, key=lambda size: rivals[size][1])
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(GRID, effect(GRID), "k--", label="true effect")
    shown = {"nasajax": curves, "one inner draw": rivals[1][0]}
    shown[f"best inner size, {best}"] = rivals[best][0]
    for colour, (name, found) in enumerate(shown.items()):
        left.plot(GRID, found[0], f"C{colour}", label=name)
        if colour != 1:
            right.plot(GRID, (found - effect(GRID)).T, f"C{colour}", alpha=0.6)
    left.set(xlabel="treatment", ylabel="effect")
    right.set(xlabel="treatment", ylabel="error, for each seed")
    left.legend()
    save(figure, "instruments.png")


if __name__ == "__main__":
    main()
