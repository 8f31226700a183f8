"""A sparse additive model (Wang, Fang and Liu, arXiv 1411.3803).

    min  E (y - Σ_j h_j(x_j))²  +  strength Σ_j √(E h_j(x_j)²)

Each root is of an expectation, so the penalty is nested. It switches whole features off.
"""

import argparse
import pathlib

import cvxpy as cp
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.preprocessing import SplineTransformer

import nasajax as nj
from experiments.common import save, show

FLOOR = 1e-4  # Under each root, so that it has a slope at 0. A size under twice its root is off.


def basis(X):
    """Five centred splines of each feature, as (row, feature, spline)."""
    splines = SplineTransformer(4, knots="quantile", include_bias=False).fit_transform(X)
    return ((splines - splines.mean(0)) / splines.std(0)).reshape(*X.shape, -1)


def fit(B, y, strength, tol=None):
    def moments(coefficients, _, rows):
        parts = jnp.sum(rows[0] * coefficients[None], 2)
        return jnp.mean((parts.sum(1) - rows[1]) ** 2), jnp.mean(parts**2, 0)

    levels = [
        nj.level(moments, nj.minibatch((B, y), 16)),
        nj.level(
            lambda _, m, __: m[0] + strength * jnp.sum(jnp.sqrt(m[1] + FLOOR)),
            domain=lambda m: (m[0], jnp.maximum(m[1], 0)),
        ),
    ]
    start, key = np.zeros(B.shape[1:]), jax.random.key(0)
    return np.asarray(nj.solve(levels, start, key, 200_000, tol=tol).params)


def exact(B, y, strength):
    c, root = cp.Variable(B.shape[1:]), len(y) ** 0.5
    factors = [np.linalg.qr(B[:, j] / root, "r") for j in range(B.shape[1])]
    norms = sum(cp.norm2(cp.hstack([r @ c[j], FLOOR**0.5])) for j, r in enumerate(factors))
    errors = B.reshape(len(y), -1) @ cp.vec(c, "C") - y
    cp.Problem(cp.Minimize(cp.sum_squares(errors / root) + strength * norms)).solve(cp.CLARABEL)
    return c.value


def sizes(B, coefficients):
    """Each h_j's root mean square."""
    return np.sum(B * coefficients, 2).std(0)


def synthetic(rows=2000):
    """Of twelve features, the first four matter."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (rows, 12))
    y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2 + X[:, 2] / 2 + np.exp(-X[:, 3]) / 3
    return pd.DataFrame(X).add_prefix("x"), y + rng.normal(0, 0.5, rows)


def study(name, X, y, strength):
    B, y = basis(X.to_numpy()), np.asarray((y - y.mean()) / y.std())
    # Samples seldom reach the features' tails, so `tol` finishes with passes over all the rows.
    ours, theirs = fit(B, y, strength, tol=1e-5), exact(B, y, strength)
    fits = {"sampled": fit(B, y, strength), "ours": ours, "cvxpy": theirs}
    table = pd.DataFrame({label: sizes(B, c) for label, c in fits.items()}, X.columns)
    show(f"{name}: the size of each h_j", table.assign(on=table.ours > 2 * FLOOR**0.5).round(3))
    figure, axes = plt.subplots(3, 4, figsize=(10, 6), sharey=True, layout="constrained")
    for j, (axis, column) in enumerate(zip(axes.flat, X, strict=False)):
        order = np.argsort(X[column].to_numpy())
        for label, c, line in (("nasajax", ours, "-"), ("cvxpy", theirs, "--")):
            axis.plot(X[column].iloc[order], B[order, j] @ c[j], line, label=label)
        axis.set_xlabel(column)
    for spare in axes.flat[X.shape[1] :]:
        spare.remove()
    axes[0, 0].legend()
    save(figure, f"additive_{name}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A sparse additive model")
    parser.add_argument("--data", type=pathlib.Path, help="a folder with wine_white.csv")
    folder = parser.parse_args().data
    study("synthetic", *synthetic(), 0.15)
    if folder is not None:
        wine = pd.read_csv(folder / "wine_white.csv")
        study("wine", wine.drop(columns="quality"), wine.quality, 0.15)
