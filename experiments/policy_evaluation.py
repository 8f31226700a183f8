"""Evaluates a policy from one trajectory, and checks it against the exact solution.

With linear values, the temporal-difference solution minimises |E[error * features]|², a square of
an expectation. One transition gives a biased gradient of that; two levels do not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import nasajax as nj

DISCOUNT = 0.9


class Process(NamedTuple):
    transitions: np.ndarray
    rewards: np.ndarray
    features: np.ndarray


def make_process(states=30, features=5):
    rng = np.random.default_rng(0)
    transitions = (rng.dirichlet(np.full(states, 0.2), states) + np.eye(states)) / 2
    basis = rng.normal(size=(states, features))
    return Process(transitions, basis[:, 0] + rng.normal(size=states), basis)


def evaluate(process, key, steps):
    transitions, rewards, features = map(jnp.asarray, process)
    cumulative = jnp.cumsum(transitions, axis=1)[:, :-1]

    def step(state, weights, key):
        following = jnp.sum(cumulative[state] < jax.random.uniform(key))
        return following, (features[state], rewards[state], features[following])

    def update(weights, _, transition):
        here, reward, there = transition
        return (reward + DISCOUNT * there @ weights - here @ weights) * here

    levels = [nj.level(update, nj.markov(step, 0)), nj.level(lambda weights, y, _: y @ y)]
    return nj.solve(levels, np.zeros(features.shape[1]), key, steps)


def error(process, weights):
    """The distance from the exact solution, relative to its size."""
    transitions, rewards, features = process
    weighted = features.T * np.linalg.matrix_power(transitions, 1000)[0]
    matrix = weighted @ (features - DISCOUNT * transitions @ features)
    exact = np.linalg.solve(matrix, weighted @ rewards)
    return np.linalg.norm(weights - exact, axis=-1) / np.linalg.norm(exact)


def main():
    process = make_process()
    for steps in (10_000, 100_000, 1_000_000):
        found = nj.sweep(
            lambda key, n=steps: evaluate(process, key, n).params, jax.random.key(0), 16
        )
        print(f"{steps:>9,} transitions: relative error {error(process, found).mean():.4f}")


if __name__ == "__main__":
    main()
