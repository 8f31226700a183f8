"""Data for the training experiments: real sets from a folder if one is given, else generated."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from experiments.networks import imbalanced, initial


def three_ways(X, y, seed=0):
    """Standardised train, validation and test parts, and a 64-unit network's first weights."""
    X, Xt, y, yt = train_test_split(X, y, test_size=0.2, stratify=y, random_state=seed)
    X, Xv, y, yv = train_test_split(X, y, test_size=0.25, stratify=y, random_state=seed)
    parts = [(np.float32((a - X.mean(0)) / X.std(0)), b) for a, b in ((X, y), (Xv, yv), (Xt, yt))]
    return *parts, initial([X.shape[1], 64, 1], seed)


def mammography(folder):
    if folder is None:
        return [three_ways(*imbalanced(11_000), seed) for seed in range(5)]
    return [
        (
            *((split["X" + part], split["y" + part] > 0) for part in ("", "v", "t")),
            [(split["W1"].T, split["b1"]), (split["W2"].T, split["b2"])],
        )
        for split in (np.load(folder / f"mammography_split{i}.npz") for i in range(5))
    ]


def other_imbalanced(folder):
    if folder is None:
        return {}
    wine, credit = (
        pd.read_csv(folder / f"{n}.csv").values for n in ("wine_white", "credit_default")
    )
    sets = {
        "best wines": (wine[:, :-1], wine[:, -1] >= 8),
        "worst wines": (wine[:, :-1], wine[:, -1] <= 4),
        "credit default": (credit[:, :-1], credit[:, -1] == 1),
    }
    return {name: [three_ways(*data, seed) for seed in range(3)] for name, data in sets.items()}


def ranking(folder):
    """Train, validation and test parts of (features, grades, queries)."""
    if folder is None:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((3750, 20), np.float32)
        grades = np.digitize(X[:, 0] * X[:, 1] + X[:, 2] + rng.normal(size=3750), [0, 1, 2, 3])
        whole = X, grades, np.arange(3750) // 15
        train, test = ([a[part] for a in whole] for part in (np.s_[:3000], np.s_[3000:]))
    else:
        data = np.load(folder / "ranking.npz")
        train, test = ([data[f"{a}_{s}"] for a in ("X", "y", "qid")] for s in ("train", "test"))
    held = train[2] % 5 == 0
    return [a[~held] for a in train], [a[held] for a in train], test


def citations(folder):
    if folder is not None:
        return dict(np.load(folder / "cora.npz"))
    rng = np.random.default_rng(0)
    y, edges = rng.integers(7, size=2000), rng.integers(2000, size=(30_000, 2))
    edges = edges[(y[edges[:, 0]] == y[edges[:, 1]]) | (rng.random(30_000) < 0.04)]
    X = rng.random((2000, 350)) < 0.03 + 0.04 * (np.arange(350) % 7 == y[:, None])
    parts = dict(zip(("train", "val", "test"), np.split(np.arange(2000), [140, 640]), strict=True))
    return {"X": X, "y": y, "edges": edges, **parts}


def shortcut_groups(rows, seed):
    """A shortcut feature agrees with the label in 95% of rows, and one class is much noisier."""
    rng = np.random.default_rng(seed)
    y, agrees = rng.choice([-1.0, 1.0], rows), rng.random(rows) < 0.95
    X = rng.normal(size=(rows, 10))
    X[:, 0] = 1.5 * y + X[:, 0] * np.where(y > 0, 2.0, 0.5)
    X[:, 1] += 2 * np.where(agrees, y, -y)
    return (np.float32(X), np.float32(y)), 2 * (y > 0) + agrees


def sinusoids(tasks, seed):
    """Support and query points of sine waves of random amplitude and phase."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-5, 5, (2, tasks, 20, 1))
    y = rng.uniform(0.1, 5, (tasks, 1)) * np.sin(x[..., 0] + rng.uniform(0, np.pi, (tasks, 1)))
    return list(zip(np.float32(x), np.float32(y), strict=True))
