"""What the training experiments share: a small network, and data."""

import itertools

import jax
import numpy as np


def initial(sizes, seed=0):
    """Weights and biases, drawn as PyTorch draws them."""
    rng = np.random.default_rng(seed)
    return [
        tuple(np.float32(rng.uniform(-1, 1, shape) / a**0.5) for shape in ((a, b), b))
        for a, b in itertools.pairwise(sizes)
    ]


def forward(params, rows):
    for weights, bias in params[:-1]:
        rows = jax.nn.relu(rows @ weights + bias)
    return rows @ params[-1][0] + params[-1][1]


def score(params, rows):
    return forward(params, rows)[:, 0]


def imbalanced(rows, features=6, share=0.025, seed=0):
    """Generated rows whose rare class lies beyond a noisy, curved boundary."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features), np.float32)
    level = X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + X[:, 3] / 2 + rng.normal(0, 0.5, rows)
    return X, level > np.quantile(level, 1 - share)
