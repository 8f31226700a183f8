"""How good `solve` is with no settings: against exact fits and tuning, and in its intervals."""

import argparse
import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import nasajax as nj
from experiments import coverage, gauntlet, honesty, references, varied
from experiments.common import show, sp500

KEY, ROWS_DRAWN, SEEDS = jax.random.key(7), 200_000, 32
PARTS = "gauntlet", "portfolios", "varied", "honesty", "coverage"
COVERED = (
    "wine_rmse credit_logistic poisson_deviation rare_losses rare_defaults depth_4 "
    "capped_portfolio quantile"
).split()
# Each is (c, a) in tau = min(c (k + 10)^-a, 1/2).
SCHEDULES = [[0.1, 0], [0.01, 0], [1, 0.5], [1, 0.75], [3, 0.75], [10, 0.75]]


def portfolio(table, aversion, semi):
    table, rng = table.to_numpy(), np.random.default_rng(0)
    start, simplex = np.full(table.shape[1], 1 / table.shape[1]), nj.sets.Simplex()

    def fit(counts=None):
        return next(
            itertools.islice(references.accelerated(table, aversion, semi, counts), 400, None)
        )

    optimum, equal = references.objective(table, [fit(), start], aversion, semi)

    def left(weights):
        return np.mean(references.objective(table, weights, aversion, semi) - optimum) / (
            equal - optimum
        )

    def run(key, steps, **options):
        levels = nj.problems.mean_deviation(table, aversion, semi)
        return nj.solve(
            levels, start, key, steps, constraint=simplex, progress=False, **options
        ).params

    # A step draws 16 rows, and the warm-up is 16 steps.
    ours = left(nj.sweep(lambda key: run(key, ROWS_DRAWN // 16 - 16), KEY, SEEDS))
    exact_fit = left(
        [fit(c) for c in rng.multinomial(ROWS_DRAWN, np.full(len(table), 1 / len(table)), SEEDS)]
    )
    with jax.enable_x64(True):
        finished = left(run(KEY, 10_000, tol=1e-6))
    longer = left(run(KEY, 200_000))
    return {
        "ours": ours,
        "exact fit": exact_fit,
        "ratio": ours / exact_fit,
        "200,000 steps": longer,
        "tol=1e-6": finished,
    }


def portfolios(folder):
    names = ("sp500_20", "ftse100_64", "french49")
    tables = (
        {n: pd.read_csv(folder / f"{n}.csv", index_col=0) for n in names}
        if folder
        else {names[0]: sp500()}
    )
    cases = itertools.product(tables, ("std", "semi"), (1, 0.2))
    rows = {(n, risk, a): portfolio(tables[n], a, risk == "semi") for n, risk, a in cases}
    table = pd.DataFrame.from_dict(rows, orient="index")
    show(f"The share of the gap left after {ROWS_DRAWN:,} rows drawn, over {SEEDS} seeds", table)
    print(f"Geometric mean ratio {np.exp(np.log(table['ratio']).mean()):.2f}")


def against_tuning(problem, steps=10_000):
    def run(key, method=None):
        found = nj.solve(
            problem.levels, problem.start, key, steps, method=method, constraint=problem.constraint
        )
        return jnp.stack([found.params, jnp.where(found.ok, found.state.params, jnp.nan)])

    def tuned(key, schedule, beta):
        return run(
            key,
            nj.linasa(lambda k: jnp.minimum(schedule[0] * (k + 10.0) ** -schedule[1], 0.5), beta),
        )

    def errors(fn, key, seeds, **axes):
        return varied.mean_error(problem, np.moveaxis(nj.sweep(fn, key, seeds, **axes), -2, 0))

    betas = problem.curvature * np.geomspace(1e-3, 100, 11)
    grid = errors(tuned, jax.random.key(1), 12, schedule=SCHEDULES, beta=betas)
    output, schedule, beta = np.unravel_index(grid.argmin(), grid.shape)
    best = errors(tuned, KEY, 64, schedule=[SCHEDULES[schedule]], beta=betas[[beta]])[output].item()
    default = errors(run, KEY, 64)[0]
    return {"default": default, "tuned": best, "ratio": default / best}


def against_exact_fits(problem, rows=160_000):
    levels, steps = problem.levels(), problem.steps(rows)

    @jax.jit
    def run(key):
        options = {"constraint": problem.constraint, "record": None}
        return nj.solve(levels, problem.start, key, steps, **options).params

    ours = problem.excess([run(jax.random.key(seed)) for seed in range(SEEDS)])
    return ours.mean() / problem.excess(problem.exact_fits(rows, 48)).mean()


def raw_units(folder):
    tables = gauntlet.Tables(folder)
    for title, problems in ("fitted", gauntlet.FITTED), ("held-out", gauntlet.HELD_OUT):
        ratios = pd.Series({make.__name__: against_exact_fits(make(tables)) for make in problems})
        ratios["geometric mean"] = np.exp(np.log(ratios).mean())
        show(f"Error over an exact fit's to 160,000 rows, on the {title} problems", ratios)


def error_bars(folder):
    rows = {}
    for steps, depth in itertools.product((2000, 10_000), (1, 2, 3)):
        found = coverage.measure(depth, steps, 1000)
        for name, row in zip(("coverage", "width / ideal"), found, strict=True):
            rows[steps, f"T = {depth}", name] = pd.Series(row, ("x1", "x2", "x3", "min F"))
    show("Nominal 95% intervals over 1,000 replications", pd.DataFrame(rows).T)

    tables = gauntlet.Tables(folder)
    rows = {name: coverage.in_raw_units(getattr(gauntlet, name)(tables)) for name in COVERED}
    show("The same in raw units, over 200 runs of 10,000 steps", pd.DataFrame(rows).T)
    show("Standard errors, over 1,000 tables", pd.DataFrame(coverage.of_standard_errors()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)}")
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        help="a folder of sp500_20, ftse100_64, french49, wine_white and credit_default, as .csv",
    )
    options = parser.parse_args()
    parts = options.parts or PARTS
    if "gauntlet" in parts:
        raw_units(options.data)
    if "portfolios" in parts:
        portfolios(options.data)
    if "varied" in parts:
        rows = {make.__name__: against_tuning(make()) for make in varied.PROBLEMS}
        show(
            "Mean F - min F after 10,000 steps, on fresh seeds",
            pd.DataFrame.from_dict(rows, orient="index"),
        )
    if "honesty" in parts:
        tables = gauntlet.Tables(options.data)
        problems = {make.__name__: make(tables) for make in gauntlet.FITTED + gauntlet.HELD_OUT}
        show("What runs say of themselves, against the truth", honesty.measure(problems.values()))
        rows = {name: honesty.finished(problem) for name, problem in problems.items()}
        show("tol=1e-4 in float32", pd.DataFrame.from_dict(rows, orient="index"))
    if "coverage" in parts:
        error_bars(options.data)


if __name__ == "__main__":
    main()
