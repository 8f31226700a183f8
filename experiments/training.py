"""Each training objective against an ordinary baseline, with the same network, rows and tuning.

Every method gets Adam at the same grid of rates and five seeds. The rate, and each run's
checkpoint, are chosen on validation data, and the figure is from test data.
"""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from sklearn.datasets import load_digits

import nasajax as nj
from experiments import datasets
from experiments.common import show
from experiments.networks import forward, initial, score

RATES = [0.001, 0.003, 0.01, 0.03, 0.1]


def curves(levels, params, steps, judge, *, method=None, decay=0.0, point="answer", rates=RATES):
    """The validation and test figures, higher being better, by rate, seed and checkpoint."""

    def run(key, rate):
        return nj.solve(
            levels,
            params,
            key,
            steps,
            method=method,
            optimizer=optax.chain(optax.add_decayed_weights(decay), optax.adam(rate)),
            record=lambda snapshot: jnp.array(judge(getattr(snapshot, point))),
            every=steps // 15,
        ).history["value"]

    return np.nan_to_num(nj.sweep(run, jax.random.key(1), 5, rate=rates), nan=-np.inf)


def tuned(*splits):
    """The test figure of each seed, averaged over splits."""
    splits = np.array(splits)
    best = splits[..., 0].argmax(-1)[..., None, None]
    validation, test = np.take_along_axis(splits, best, -2).mean(0)[:, :, 0].transpose(2, 0, 1)
    return test[validation.mean(1).argmax()]


def cross_entropy(X, y, positives=8, size=64):
    """An ordinary loss, on batches with a fixed share of positives."""

    def part(sign, rows, count):
        def add(params, rest, rows):
            return (0 if rest is None else rest) + jax.nn.softplus(
                -sign * score(params, rows)
            ).sum() / size

        return nj.level(add, nj.minibatch(rows, count))

    return [part(1, X[y], positives), part(-1, X[~y], size - positives)]


def classifiers(splits, metric, objective, **options):
    def trained(make):
        return tuned(
            *(
                curves(
                    make(*train),
                    params,
                    1500,
                    lambda p, held=held: [metric(score(p, X), y) for X, y in held],
                    **options,
                )
                for train, *held, params in splits
            )
        )

    return trained(lambda X, y: objective(score, X, y)), trained(cross_entropy)


def average_precision(folder):
    measure = nj.metrics.average_precision, nj.problems.average_precision
    splits = datasets.mammography(folder)
    yield "AP, mammography", *classifiers(splits, *measure)
    yield "  last iterates", *classifiers(splits, *measure, point="params")
    yield "  tau = 0.1", *classifiers(splits, *measure, method=nj.linasa(0.1))
    for name, splits in datasets.other_imbalanced(folder).items():
        yield f"AP, {name}", *classifiers(splits, *measure)


def partial_auc(folder):
    splits = datasets.mammography(folder)
    yield "partial AUC", *classifiers(splits, nj.metrics.partial_auc, nj.problems.partial_auc)


def ndcg(folder):
    train, *held = datasets.ranking(folder)
    params, rows = initial([train[0].shape[1], 16, 1]), nj.minibatch(tuple(train[:2]), 128)
    regression = [nj.level(lambda p, _, r: jnp.mean((score(p, r[0]) - r[1]) ** 2), rows)]

    def judge(params):
        return [nj.metrics.ndcg(score(params, X), grades, ids, 10) for X, grades, ids in held]

    both = nj.problems.ndcg(score, *train), regression
    yield "NDCG at 10", *(tuned(curves(levels, params, 1500, judge)) for levels in both)


def group_robust(folder):
    (data, groups), *held = (datasets.shortcut_groups(20_000, seed) for seed in range(3))

    def loss(params, rows):
        return jax.nn.softplus(-rows[1] * score(params, rows[0]))

    def judge(params):
        return [-nj.metrics.worst_group(loss(params, rows), groups) for rows, groups in held]

    # When hot, the objective is the mean over groups: training on balanced batches.
    both = (nj.problems.group_robust(loss, data, groups, heat, 16) for heat in (0.02, 100.0))
    params = initial([10, 16, 1])
    yield "worst group's loss", *(-tuned(curves(levels, params, 3000, judge)) for levels in both)


def contrastive(folder):
    images = np.float32(np.random.default_rng(0).permutation(load_digits().data) / 16)
    train, *held = np.split(images, [1200, 1500])
    params = [initial([32, 64, 16], seed) for seed in range(2)]

    def encode(params, rows):  # The two views are the top and the bottom of an image.
        return forward(params[0], rows[:, :32]), forward(params[1], rows[:, 32:])

    def judge(params):
        return [-nj.metrics.contrastive(*encode(params, rows), 0.1) for rows in held]

    for size in (4, 64):
        levels = nj.problems.contrastive(encode, train, 0.1, size)
        yield (
            f"contrastive loss, batch {size}",
            *-nested_and_plug_in(levels, params, 15_000 // size * 15, judge),
        )


def nested_and_plug_in(*args, **options):
    return np.array([tuned(curves(*args, method=m, **options)) for m in (None, nj.plug_in())])


def maml(folder):
    train, *held = (datasets.sinusoids(100, seed) for seed in range(3))

    def loss(params, rows):
        return (score(params, rows[0]) - rows[1]) ** 2

    def judge(params):
        return [-nj.metrics.adapted_loss(loss, params, *tasks, 0.01, 3) for tasks in held]

    levels = nj.problems.maml(loss, *train, 0.01, 3, batch_size=2)
    found = nested_and_plug_in(levels, initial([1, 32, 32, 1]), 3000, judge, rates=RATES[:3])
    yield "MAML, adapted loss", *-found


def graph_network(folder):
    data = datasets.citations(folder)
    X, y, edges = np.float32(data["X"] / data["X"].sum(1, keepdims=True)), data["y"], data["edges"]

    def first(params, rows):
        return forward(params[:1], rows)

    def second(params, rows):
        return forward(params[1:], jax.nn.relu(rows))

    def second_with_dropout(params, rows, key):
        return second(params, 2 * rows * jax.random.bernoulli(key, 0.5, rows.shape))

    def judge(params):
        right = nj.problems.propagate([first, second], params, X, edges).argmax(1) == y
        return [right[data[part]].mean() for part in ("val", "test")]

    loss, nodes = optax.softmax_cross_entropy_with_integer_labels, data["train"]
    levels = nj.problems.graph_network(
        [first, second_with_dropout], loss, X, edges, nodes, y[nodes], 32, neighbours=1
    )
    params = initial([X.shape[1], 16, 7])
    yield (
        "accuracy, Cora",
        *nested_and_plug_in(levels, params, 900, judge, decay=5e-4, rates=RATES[1:4]),
    )


STUDIES = [average_precision, partial_auc, ndcg, group_robust, contrastive, maml, graph_network]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="a folder of the real data sets")
    parser.add_argument("only", nargs="*", help=", ".join(study.__name__ for study in STUDIES))
    args = parser.parse_args()
    for study in STUDIES:
        if study.__name__ in args.only or not args.only:
            rows = {
                name: [f"{np.mean(v):.4f} ± {np.std(v, ddof=1):.4f}" for v in both]
                for name, *both in study(args.data)
            }
            title = study.__name__ + ("" if args.data else " (generated data, where it needs any)")
            show(title, pd.DataFrame(rows, ["nested", "baseline"]).T)
