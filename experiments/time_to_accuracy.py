"""Warm time to a given excess: against Newton's method on a subsample, and on well-scaled data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import special

import nasajax as nj
from experiments.common import best_of, show
from experiments.gauntlet import logistic, raw_columns

SEEDS = 8


def newton(X, y, left):
    """Newton's iterates in NumPy, until the decrement says that under `left` remains.

    It whitens the columns first, so that float32 will do. Its first steps take a tenth of the rows.
    """
    head = X[:2000].astype(float)
    basis = np.linalg.inv(np.linalg.qr(head, "r") / len(head) ** 0.5).astype(X.dtype)
    Z, x = X @ basis, np.zeros(X.shape[1], X.dtype)
    for rows in (len(Z) // 10, len(Z)):
        part, sketch = Z[:rows], Z[: len(Z) // 10]
        while True:
            chances = special.expit(part @ x)
            gradient = (chances - y[:rows]) @ part / rows
            weights = (chances * (1 - chances))[: len(sketch), None]
            step = np.linalg.solve(sketch.T @ (weights * sketch) / len(sketch), gradient)
            x -= step
            if gradient @ step / 2 < left * len(Z) / rows:
                break
    return basis.astype(float) @ x


def against_newton(rows=2_000_000, columns=40, goal=1e-4):
    X, score, rng = raw_columns(rows, columns, 0)
    X, y = X.astype(np.float32), (score + rng.logistic(size=rows) > 0).astype(np.float32)
    wide = X.astype(float)
    best = newton(wide, y, 1e-12)

    def excess(points):
        scores = wide @ np.column_stack([best, *points])
        values = np.mean(np.logaddexp(0, scores) - y[:, None] * scores, 0)
        return values[1:].mean() - values[0]

    found, size = [], round(columns / (2 * goal))  # An exact fit to so many leaves the goal.
    starts = np.linspace(0, rows - size, SEEDS).astype(int)
    picks = [np.random.default_rng(i).integers(rows, size=size) for i in range(SEEDS)]
    # A shuffled table's rows can be read in place. Any other's must be drawn.
    for name, parts in ("in place", [slice(s, s + size) for s in starts]), ("drawn", picks):
        fits = [lambda part=part: newton(X[part], y[part], 10 * goal) for part in parts]
        row = f"NumPy, rows {name}", size, best_of(fits[0], 5), excess([f() for f in fits])
        found.append(row)
    for batch in (64, 512):
        table = nj.minibatch((X, y), batch)
        levels = [nj.level(lambda *args: jnp.mean(logistic(*args)), table)]

        def run(seed=0, levels=levels, steps=size // batch - 16):
            start, key = np.zeros(columns), jax.random.key(seed)
            return nj.solve(levels, start, key, steps, progress=False).params

        error = excess([run(seed) for seed in range(SEEDS)])
        found.append((f"nasajax, batch {batch}", size, best_of(run, 5), error))
    table = pd.DataFrame(found, columns=["method", "rows", "seconds", "excess"])
    table[f"seconds to {goal:g}"] = table.seconds * table.excess / goal
    show(f"Logistic regression on {rows:,} × {columns} raw rows", table, index=False)


def well_scaled(size, steps):
    """The time that the default takes to the error of its steps alone, over theirs."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, size)).astype(np.float32)
    y = X @ rng.normal(size=size) / size**0.5 + rng.normal(size=len(X))
    best, table = np.linalg.lstsq(X.astype(float), y)[0], nj.minibatch((X, y), 8)
    levels = [nj.level(lambda x, _, r: jnp.mean((r[0] @ x - r[1]) ** 2), table)]

    def cost(method):
        run = jax.jit(
            lambda key: nj.solve(levels, np.zeros(size), key, steps, method=method).params
        )
        keys = jax.random.split(jax.random.key(0), max(2, 640 // size))
        error = np.mean([np.mean((X @ (np.asarray(run(key)) - best)) ** 2) for key in keys])
        return np.array([best_of(lambda: run(keys[0]), 5), error])

    time, error = cost(nj.linasa()) / cost(nj.linasa().without("newton", "metric"))
    return {"time": time, "error": error, "time to an error": time * error}


if __name__ == "__main__":
    against_newton()
    rows = {size: well_scaled(size, 20_000) for size in (20, 200, 500, 2000)}
    show("Well-scaled least squares, by the number of parameters", pd.DataFrame(rows))
