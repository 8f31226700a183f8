"""Every method on the same problems, with the same samples and the same tuning budget.

Each is tuned over 96 settings, and scored on 32 fresh seeds by the mean of F - min F.
"""

import argparse
import functools
import pathlib

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd
from scipy.stats import qmc

import nasajax as nj
from experiments import entropic, references, varied
from experiments.common import RESULTS, best_of, market, save, show, sp500
from experiments.varied import Problem

SEEDS, SHARES = 32, np.geomspace(1 / 32, 1, 6)
# The draws of each level in a step, restarts included, and the evaluations of each.
METHODS = {
    "linasa": (nj.linasa, 1, 1),
    "nasa": (nj.nasa, 1, 1),
    "plug_in": (nj.plug_in, 1, 1),
    "tscgd": (nj.tscgd, 2, 2),
    "scsc": (nj.scsc, 2, 3),
    "scsc + Adam": (nj.scsc, 2, 3),
    "storm": (nj.storm, 2, 4),
    "nested_spider": (nj.nested_spider, 10, 12),
}


def portfolio(returns, semi):
    returns = np.asarray(returns)
    least = references.conic(returns, 1.0, "semi" if semi else "std")[1]
    return Problem(
        nj.problems.mean_deviation(returns, 1.0, semi, batch_size=4),
        np.full(returns.shape[1], 1 / returns.shape[1]),
        lambda x: references.objective(returns, x, 1.0, semi) - least,
        0.03,
        nj.sets.Simplex(),
    )


def entropic_risk():
    data = entropic.regression()
    least, levels = (
        entropic.optimum(data, 0.3),
        nj.problems.entropic_risk(entropic.loss, data, 0.3, 4),
    )
    return Problem(levels, np.zeros(5), lambda x: entropic.risk(x, data, 0.3) - least, 10.0)


def nuclear_ball():
    """|E[noisy X] - M|² over a ball whose optimum is M with its singular values shrunk by 1."""
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(5, 5)))[0] for _ in range(2))
    values = np.array([3, 2, 1.5, 0.6, 0.2])
    target, least = left * values @ right, np.sum(np.minimum(values, 1) ** 2)
    levels = [
        nj.level(lambda x, _, e: x * (1 + e[0]) + e[1] / 2, varied.normal(2, 5, 5)),
        nj.level(lambda x, y, _: jnp.sum((y - target) ** 2)),
    ]
    ball = nj.sets.NuclearBall(np.maximum(values - 1, 0).sum())
    return Problem(
        levels, np.zeros((5, 5)), lambda x: np.sum((x - target.ravel()) ** 2) - least, 2.0, ball
    )


def problems(folder):
    def second_table():
        if folder is None:
            return market(1000, 49)
        return pd.read_csv(folder / "french49.csv").select_dtypes("float")

    return {
        "stocks": lambda: portfolio(sp500(), semi=False),
        "industries": lambda: portfolio(second_table(), semi=True),
        "deep_chain": varied.deep,
        "entropic_risk": entropic_risk,
        "nuclear_ball": nuclear_ball,
        "ill_conditioned": varied.ill_conditioned,
        "meta_learning": varied.meta_learning,
    }


def errors(problem, points):
    points = np.reshape(points, (*points.shape[: points.ndim - problem.start.ndim], -1))
    return varied.mean_error(problem, points[..., None, :])


def run(problem, name, key, draws, setting=None):
    """`setting` is the first tau, the power of its decay, and beta."""
    make, each, _ = METHODS[name]
    steps, options = draws // each, {"method": make()}
    if setting is not None:
        first, power, beta = jnp.asarray(setting)

        def tau(k):
            return first * (1 + k / 30) ** -power

        options = {"method": make(tau, beta * problem.curvature)}
        if "Adam" in name:
            options = {"method": make(tau), "optimizer": optax.adam(lambda k: 0.03 * tau(k) / beta)}
    elif "Adam" in name:
        options["optimizer"] = optax.adam(1e-3)
    found = nj.solve(
        problem.levels,
        problem.start,
        key,
        steps,
        constraint=problem.constraint,
        record=None,
        **options,
    )
    return found.params


def tune(problem, name, draws):
    """A wide grid, a search about its best, and a play-off that a lucky setting would lose."""
    one = functools.partial(run, problem, name, draws=jnp.int32(draws))

    def tried(grid):
        return errors(problem, nj.sweep(one, jax.random.key(1), 4, setting=grid)).mean(-1)

    schedules = [(0.7, 0.8), (0.2, 0.5), (0.1, 0.8), (0.05, 0.1)]
    wide = np.array([(*pair, beta) for pair in schedules for beta in np.geomspace(1e-3, 300, 12)])
    found = tried(wide)
    first, power, beta = wide[found.argmin()]
    a, b, c = 2 * qmc.Halton(3, rng=0).random(len(wide)).T - 1
    near = np.clip(np.c_[first * 4**a, power + 0.25 * b, beta * 4 ** (a + c)], 0, [1, 1, np.inf])
    finalists = np.r_[wide[found.argsort()[:2]], near[tried(near).argsort()[:2]]]
    return min(
        finalists, key=lambda one: errors(problem, runs(problem, name, one, draws, 3)).mean()
    )


def runs(problem, name, setting, draws, seed):
    # The setting and the draws are closed over, so that all of them share one program.
    one = functools.partial(run, problem, name, draws=jnp.int32(draws), setting=setting)
    return nj.sweep(one, jax.random.key(seed), SEEDS)


def score(problem, name, setting, draws):
    """A row for each share of the draws. The time is a run's share of one compiled sweep's."""
    sweep = functools.partial(runs, problem, name, setting, seed=2)
    found = [errors(problem, sweep(round(share * draws))) for share in SHARES]
    whole = (best_of(lambda: sweep(draws), 2) - best_of(lambda: sweep(0), 2)) / SEEDS
    for share, error in zip(SHARES, found, strict=True):
        low, high = np.quantile(np.minimum(error, 1e30), [0.25, 0.75])
        yield {
            "draws": round(share * draws),
            "seconds": share * whole,
            "error": error.mean(),
            "low": low,
            "high": high,
            "setting": setting,
        }


def plot(table):
    names = table.problem.unique()
    figure, axes = plt.subplots(
        len(names),
        4,
        figsize=(16, 2.8 * len(names)),
        squeeze=False,
        sharey="row",
        layout="constrained",
    )
    for (problem, tuning, method), rows in table.groupby(["problem", "tuning", "method"]):
        row, colour = axes[list(names).index(problem)], f"C{list(METHODS).index(method)}"
        for axis, cost in zip(row[int(tuning == "tuned") :: 2], ("draws", "seconds"), strict=True):
            axis.loglog(rows[cost], rows.error, color=colour, label=method)
            axis.fill_between(rows[cost], rows.low, rows.high, color=colour, alpha=0.15, lw=0)
            axis.set(title=f"{problem}, {tuning}", xlabel=cost)
        own = table.error[table.problem == problem]
        row[0].set(ylabel="F - min F, with quartiles", ylim=(own.min() / 3, own.median() * 1e3))
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=8)
    save(figure, "compare.png")


def report(table):
    last = table[table.draws == table.draws.max()].set_index(["tuning", "method", "problem"])
    error, seconds = last.error.unstack(), last.seconds.unstack()
    # Tuning would keep a rival's defaults, where nothing that it tried did better.
    best = error.drop(("default", "linasa")).min()
    for tuning in ("default", "tuned"):
        show(f"Error over the best rival's, {tuning}", error.loc[tuning] / best)
    ours = ("default", "linasa")
    show("Time for those draws, over the default's", seconds / seconds.loc[ours])
    calls = pd.Series({name: calls / draws for name, (_, draws, calls) in METHODS.items()})
    each = seconds.loc["tuned"].div(calls, axis=0)
    show("Time for an evaluation of the levels, over LiNASA's", each / each.loc["linasa"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=pathlib.Path, help="a folder with french49.csv")
    parser.add_argument("--draws", type=int, default=16_000, help="of each level, in a run")
    parser.add_argument("only", nargs="*", help=", ".join(problems(None)))
    args, rows = parser.parse_args(), []
    if unknown := set(args.only) - set(problems(None)):
        parser.error(f"no such problem: {', '.join(unknown)}")
    RESULTS.mkdir(exist_ok=True)
    for title, make in problems(args.data).items():
        if title in args.only or not args.only:
            problem = make()
            floor = problem.floor and f": an exact fit would leave {problem.floor / args.draws:.3g}"
            print(title + (floor or ""), flush=True)
            for name in METHODS:
                settings = {"default": None, "tuned": tune(problem, name, args.draws)}
                for tuning, setting in settings.items():
                    labels = {"problem": title, "method": name, "tuning": tuning}
                    rows += [labels | row for row in score(problem, name, setting, args.draws)]
            pd.DataFrame(rows).to_csv(RESULTS / "compare.csv", index=False)
    plot(pd.DataFrame(rows))
    report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
