"""Average precision beside LibAUC: the time of a step, and the accuracy over several seeds."""

import argparse
import itertools
import pathlib

import jax
import numpy as np
import pandas as pd
import torch
from libauc.losses import APLoss
from libauc.optimizers import SOAP
from sklearn.metrics import average_precision_score

import nasajax as nj
from experiments import datasets
from experiments.common import show
from experiments.networks import score
from experiments.training import tuned
from experiments.training_cost import optax_loop, per_step, solve_loop


def libauc_loop(params, X, y, size, seed=0, steps=1500):
    """LibAUC at the settings tuned for mammography. Its batches are drawn ahead, and not timed."""
    net = torch.nn.Sequential(torch.nn.Linear(6, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    for layer, (weights, bias) in zip(net[::2], params, strict=True):
        layer.weight.data, layer.bias.data = torch.tensor(weights.T.copy()), torch.tensor(bias)
    loss = APLoss(len(y), gamma=0.9, margin=0.2)
    optimizer = SOAP(net.parameters(), lr=0.01, mode="adam", verbose=False)
    rng, good, bad = np.random.default_rng(seed), np.flatnonzero(y), np.flatnonzero(~y)
    drawn = [
        np.r_[rng.permutation(good)[: size // 8], rng.choice(bad, size - size // 8)]
        for _ in range(steps)
    ]
    batches = itertools.cycle(
        [(torch.tensor(X[i]), torch.tensor(np.float32(y[i])), torch.tensor(i)) for i in drawn]
    )

    def run(steps):
        for rows, labels, index in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss(torch.sigmoid(net(rows)), labels, index).backward()
            optimizer.step()

    return run, lambda rows: net(torch.tensor(rows)).detach().numpy()


def speed(split, size):
    (X, y), *_, params = split
    levels, params = nj.problems.average_precision(score, X, y, size), jax.device_put(params)
    theirs = np.inf
    for threads in {1, torch.get_num_threads()}:
        torch.set_num_threads(threads)
        theirs = min(theirs, *per_step([libauc_loop(split[-1], X, y, size, steps=50)[0]], 300))
    ours = per_step([solve_loop(levels, params), optax_loop(levels, params, None)[0]], 2000)
    return {
        "batch": size,
        "LibAUC, µs": 1e6 * theirs,
        "solve, times as fast": theirs / ours[0],
        "own loop, times as fast": theirs / ours[1],
    }


def accuracy(splits):
    def theirs(train, held, params, seed):
        run, predict = libauc_loop(params, *train, 64, seed)
        for _ in range(15):
            run(100)
            yield [average_precision_score(y, predict(X)) for X, y in held]

    found = [
        [[list(theirs(train, held, params, seed)) for seed in range(5)]]
        for train, *held, params in splits
    ]
    print(f"\nLibAUC's test AP by seed: {tuned(*found).round(4)}, mean {tuned(*found).mean():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="a folder of the real data sets")
    splits = datasets.mammography(parser.parse_args().data)
    show("A step", pd.DataFrame([speed(splits[0], size) for size in (64, 1024)]), index=False)
    accuracy(splits)
