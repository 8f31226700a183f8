"""A first look: a real portfolio beside its exact optimum, and a small sweep over depths."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import nasajax as nj
from experiments import rates, references
from experiments.common import save, show, sp500

KEY = jax.random.key(0)


def portfolio():
    returns = sp500()
    levels, start = nj.problems.mean_deviation(returns, risk_aversion=1.0), np.full(20, 0.05)
    solution = nj.solve(
        levels, start, KEY, 100_000, constraint=nj.sets.Simplex(), record="answer", progress=False
    )
    exact, optimum = references.conic(returns, 1.0)

    weights = pd.DataFrame(
        {"equal": start, "nasajax": solution.params, "exact (cvxpy)": exact}, returns.columns
    )
    values = references.objective(returns, weights.T, 1.0)
    weights = weights[exact > 1e-4].copy()
    weights.loc["objective, %"] = 100 * values
    weights.loc["gap closed, %"] = 100 * (values[0] - values) / (values[0] - optimum)
    title = f"Mean-deviation on {len(returns):,} days of S&P 500 returns, with no settings"
    show(title, weights, float_format="{:.4f}".format)

    path = references.objective(returns, solution.history["answer"], 1.0)
    solution.history["objective"] = path
    save(nj.plots.convergence(solution, optimum=optimum).figure, "portfolio.png")


def depths():
    methods = {"LiNASA": nj.linasa(theory=True), "plug-in SGD": nj.plug_in(theory=True)}
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained", sharey=True)
    rows = {}
    for ax, (name, method) in zip(axes, methods.items(), strict=True):
        studies = {f"T = {t}": rates.study(t, rates.lengths(1000, 3), method) for t in (2, 4, 8)}
        nj.plots.rates(studies, ax=ax).set_title(name)
        for depth, study in studies.items():
            means = {f"N = {n:,}": v for n, v in zip(study.steps, study.means.mean(1), strict=True)}
            rows[name, depth] = {**means, "slope": str(study.slope())}
    show(
        "E V over 32 seeds. The theorem's slope is -0.5 at every depth.",
        pd.DataFrame.from_dict(rows, orient="index"),
    )
    save(figure, "depths.png")


if __name__ == "__main__":
    portfolio()
    depths()
