"""Semideviation on tables of several sizes: time to a given accuracy, against cvxpy and NumPy.

Accuracy is the share of the gap from equal weights to the optimum that is left.
"""

import itertools

import jax
import numpy as np
import pandas as pd

import nasajax as nj
from experiments import references
from experiments.common import best_of, market, seconds, show

KEY, AVERSION = jax.random.key(0), 1.0


class Task:
    def __init__(self, rows, assets, dtype):
        self.table, self.start = market(rows, assets, dtype=dtype), np.full(assets, 1 / assets)
        self.wide = self.table.astype(float)
        (best,) = itertools.islice(references.accelerated(self.wide, AVERSION, True), 199, 200)
        self.best, self.equal = self.value(best), self.value(self.start)
        self.rows = []

    def value(self, weights):
        return references.objective(self.wide, weights, AVERSION, True)

    def left(self, weights):
        return (self.value(weights) - self.best) / (self.equal - self.best)

    def add(self, name, fn, first=False):
        found = []
        took = (
            seconds(lambda: found.append(fn()) or found)
            if first
            else best_of(lambda: found.append(fn()) or found)
        )
        self.rows.append({"method": name, "seconds": took, "gap left": self.left(found[-1])})

    def solve(self, levels, steps, tol=None):
        options = {"constraint": nj.sets.Simplex(), "tol": tol, "progress": False}
        return nj.solve(levels, self.start, KEY, steps, **options).params

    def levels(self):
        return nj.problems.mean_deviation(self.table, AVERSION, semi=True)

    def add_numpy(self, name, table, accuracy):
        """The rival stops at its first good enough iterate, at no charge for knowing."""
        path = itertools.islice(references.accelerated(table, AVERSION, True), 60)
        count = next((i for i, x in enumerate(path) if self.left(x) <= accuracy), 25)
        self.add(
            name,
            lambda: next(
                itertools.islice(references.accelerated(table, AVERSION, True), count, None)
            ),
        )


def precise(rows, assets):
    with jax.enable_x64(True):
        task = Task(rows, assets, np.float64)
        task.add(
            "nasajax, tol=1e-4, first call",
            lambda: task.solve(task.levels(), 10_000, 1e-4),
            first=True,
        )
        task.add("nasajax, tol=1e-4, warm", lambda: task.solve(task.levels(), 10_000, 1e-4))
    task.add(
        "cvxpy with Clarabel", lambda: references.conic(task.table, AVERSION, "semi")[0], first=True
    )
    task.add_numpy("accelerated NumPy", task.table, 1e-6)
    show(f"{rows:,} × {assets} in float64, to 1e-6", pd.DataFrame(task.rows), index=False)


def rough(rows, assets):
    task = Task(rows, assets, np.float32)
    levels = task.levels()
    task.add("nasajax, 20,000 steps", lambda: task.solve(levels, 20_000))
    task.add("  with checking and copying the table", lambda: task.solve(task.levels(), 20_000))
    task.add("nasajax, tol=1e-2, certified", lambda: task.solve(levels, 20_000, 1e-2))
    task.add_numpy("accelerated NumPy", task.table, 1e-3)
    for part in (50_000, 200_000):
        task.add_numpy(f"accelerated NumPy on {part:,} rows", task.table[:part], 1e-3)
    show(f"{rows:,} × {assets} in float32, to 1e-3, warm", pd.DataFrame(task.rows), index=False)


if __name__ == "__main__":
    precise(50_000, 100)
    precise(2000, 20)
    rough(1_000_000, 100)
