"""Strategic classification: borrowers shift their features against the lender's network.

Each step, a batch of borrowers moves a little further toward its best response to the network as
it then stands, so the data are a Markov chain that depends on the decision.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn import metrics

import nasajax as nj
from experiments.common import show

STEPS, BATCH, HIDDEN, SEEDS = 20_000, 64, 8, 5
EASE = 2.0  # A shift costs |shift|² / (2 EASE), in units of the network's logit.
MOVABLE = 6  # The last columns.


def load(path):
    """Returns standardised features, the movable ones last, and labels."""
    if path is None:
        rng = np.random.default_rng(0)
        features = rng.normal(size=(30_000, 23))
        labels = features[:, -9:].sum(1) / 2 + rng.logistic(size=30_000) > 1.5
    else:
        table = pd.read_csv(path).to_numpy(float)
        # Columns 5 to 10 are the months' repayment statuses, which a borrower can influence.
        features, labels = table[:, [*range(5), *range(11, 23), *range(5, 11)]], table[:, -1]
    order = np.random.default_rng(1).permutation(len(labels))
    features = (features - features.mean(0)) / features.std(0)
    return jnp.asarray(features[order]), jnp.asarray(labels[order], float)


def logits(params, features):
    return (
        jnp.tanh(features @ params["weights"]["in"] + params["bias"]) @ params["weights"]["out"]
        + params["offset"]
    )


def respond(params, features, shifts, rounds):
    """Gradient steps by each borrower, on the logit of default plus the cost of moving."""

    def burden(shifts):
        return jnp.sum(logits(params, shifted(features, shifts))) + jnp.sum(shifts**2) / (2 * EASE)

    return jax.lax.fori_loop(0, rounds, lambda _, s: s - 0.3 * jax.grad(burden)(s), shifts)


def shifted(features, shifts):
    return features + jnp.pad(shifts, ((0, 0), (features.shape[1] - MOVABLE, 0)))


def loss(params, _, batch):
    scores = logits(params, batch[0])
    return jnp.mean(jax.nn.softplus(scores) - batch[1] * scores)


def train(key, features, labels, aware, wrap):
    def step(shifts, params, key):
        who = jax.random.randint(key, (BATCH,), 0, len(labels))
        moved = respond(params, features[who], shifts[who], 5)
        return shifts.at[who].set(moved), (shifted(features[who], moved), labels[who])

    shifts = np.zeros((len(labels), MOVABLE))
    sampler = nj.markov(step, shifts) if aware else nj.minibatch((features, labels), BATCH)
    first, second, key = jax.random.split(key, 3)
    weights = {
        "in": 0.05 * jax.random.normal(first, (features.shape[1], HIDDEN)),
        "out": 0.3 * jax.random.normal(second, (HIDDEN,)),
    }
    start = {"weights": weights, "bias": jnp.zeros(HIDDEN), "offset": 0.0}
    constraint = {"weights": wrap(nj.sets.L1Ball(10.0)), "bias": None, "offset": None}
    return nj.solve([nj.level(loss, sampler)], start, key, STEPS, constraint=constraint).params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", help="a CSV of the UCI credit card default data, label last; generated if absent"
    )
    features, labels = load(parser.parse_args().data)
    (seen, held), (seen_labels, held_labels) = (jnp.split(a, [24_000]) for a in (features, labels))
    trainings = {
        "ignores the response": (False, lambda ball: ball),
        "Markov, projected": (True, lambda ball: ball),
        "Markov, ICG": (True, lambda ball: nj.icg(ball, max_calls=20)),
    }
    rows = []
    for name, how in trainings.items():

        def run(key, how=how):
            params = train(key, seen, seen_labels, *how)
            shifts = respond(params, held, jnp.zeros((len(held), MOVABLE)), 200)
            return jax.nn.sigmoid(logits(params, shifted(held, shifts)))

        for chances in np.asarray(nj.sweep(run, jax.random.key(0), SEEDS), float):
            scores = {
                "log loss": metrics.log_loss(held_labels, chances),
                "accuracy": metrics.accuracy_score(held_labels, chances > 0.5),
                "defaults caught": metrics.recall_score(held_labels, chances > 0.5),
            }
            rows.append({"training": name, **scores})
    summary = pd.DataFrame(rows).groupby("training", sort=False).agg(["mean", "std"])
    show(
        f"On held-out borrowers after their best response, over {SEEDS} seeds",
        summary,
        float_format="{:.4f}".format,
    )


if __name__ == "__main__":
    main()
