"""Per-item levels against the exact optimum and plug-in training, however often an item is seen.

The figure is the slope of the mean answer on the exact one, less 1, in percent.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy import optimize

import nasajax as nj
from experiments.common import show


class Problem(NamedTuple):
    levels: list
    start: jax.Array
    exact: object  # F, in closed form.

    @property
    def optimum(self):
        both = jax.jit(jax.value_and_grad(lambda x: self.exact(x.reshape(self.start.shape))))
        found = optimize.minimize(
            lambda x: [np.asarray(a, float) for a in both(jnp.asarray(x, float))],
            np.ravel(self.start),
            jac=True,
            method="L-BFGS-B",
            options={"ftol": 1e-12, "gtol": 1e-7},
        )
        return found.x.reshape(self.start.shape)


def _noisy(features, labels, loss, **options):
    def inner(x, _, key, ids, rows):
        return (rows + jax.random.normal(key, rows.shape)) @ x

    def outer(x, score, batch):
        ids, rows, labels = batch
        return jnp.mean(loss(score(ids, rows), labels))

    items = nj.minibatch((np.arange(len(labels)), features, labels), 16)
    levels = [nj.per_item(inner, len(labels), **options), nj.level(outer, items)]
    return Problem(
        levels, jnp.zeros(features.shape[1]), lambda x: loss(features @ x, labels).mean()
    )


def instrumental(count, **options):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(count, 1))
    return _noisy(z, 2 * z[:, 0] + rng.normal(size=count), lambda a, y: (a - y) ** 2, **options)


def logistic(count, **options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 2))
    y = np.sign(X @ [1.0, -1.0] + rng.logistic(size=count))
    return _noisy(X, y, lambda a, y: jax.nn.softplus(-y * a), **options)


def cox(count, **options):
    """As a user might write it, with a batch of rows of which only some are still at risk."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 3))
    X = X[np.argsort(rng.exponential(size=count) / np.exp(X @ [1.0, -0.5, 0.5]))]
    events = np.flatnonzero(rng.random(count) < 0.7)

    def at_risk(x, _, others, ids, places, rows):
        hazards = jnp.exp(others[1] @ x - (rows @ x)[:, None])
        return 1 / count + jnp.mean(hazards * (others[0] > places[:, None]), 1)

    def exact(x):
        return jnp.mean((jax.lax.cumlogsumexp(X @ x, reverse=True) - X @ x)[events]) - np.log(count)

    levels = [
        nj.per_item(at_risk, len(events), nj.minibatch((np.arange(count), X), 16), **options),
        nj.level(
            lambda x, risk, batch: jnp.mean(jnp.log(risk(*batch))),
            nj.minibatch((np.arange(len(events)), events, X[events]), 16),
        ),
    ]
    return Problem(levels, jnp.zeros(3), exact)


def softmax(count, classes=200, **options):
    rng = np.random.default_rng(0)
    X, true = np.float32(rng.normal(size=(count, 4))), rng.normal(size=(classes, 4)) * 0.7
    y = np.concatenate(
        [
            np.argmax(part @ true.T + rng.gumbel(size=(len(part), classes)), 1)
            for part in np.array_split(X, 20)
        ]
    )

    def partition(W, _, some, ids, rows):
        return nj.log_mean_exp(rows @ W[some].T, axis=1)

    def outer(W, partition, batch):
        ids, rows, labels = batch
        return jnp.mean(partition(ids, rows) - jnp.sum(rows * W[labels], 1)) + ridge(W)

    def ridge(W):
        return 1e-4 * jnp.sum(W**2)

    def exact(W):
        return jnp.mean(nj.log_mean_exp(X @ W.T, axis=1) - jnp.sum(X * W[y], 1)) + ridge(W)

    levels = [
        nj.per_item(partition, count, nj.minibatch(np.arange(classes), 8), log=True, **options),
        nj.level(outer, nj.minibatch((np.arange(count), X, y), 16)),
    ]
    return Problem(levels, jnp.zeros((classes, 4)), exact)


PROBLEMS = {one.__name__: one for one in (instrumental, logistic, cox, softmax)}


def study(make, count, steps, seeds, wanted):
    adam = optax.adam(optax.cosine_decay_schedule(0.02, steps))
    ways = {
        "no settings": {},
        "Adam": {"optimizer": adam},
        "running means, Adam": {"optimizer": adam},
        "plug-in, Adam": {"optimizer": adam, "method": nj.plug_in()},
    }
    optimum, found = make(count).optimum, {}
    for name in wanted or ways:
        problem = make(count, fresh=False if "running" in name else None)
        answers = [
            nj.solve(problem.levels, problem.start, key, steps, progress=False, **ways[name])
            for key in jax.random.split(jax.random.key(0), seeds)
        ]
        mean = np.mean([one.params for one in answers], 0)
        logged = np.mean([one.history["objective"][-30:] for one in answers])
        found[name, "%"] = 100 * (np.sum(mean * optimum) / np.sum(optimum**2) - 1)
        found[name, "excess"] = np.mean([problem.exact(one.params) for one in answers])
        found[name, "excess"] -= float(problem.exact(optimum))
        found[name, "logged - F"] = logged - float(problem.exact(mean))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=", ".join(PROBLEMS))
    parser.add_argument("--ways", nargs="+")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()
    for name in args.only or PROBLEMS:
        rows = {
            f"{16 * args.steps / count:g} visits": study(
                PROBLEMS[name], count, args.steps, args.seeds, args.ways
            )
            for count in (160, 5000, 500_000)
        }
        show(name, pd.DataFrame(rows).T)
