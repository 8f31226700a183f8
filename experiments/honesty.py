"""How far `excess`, `settled` and `tol` can be trusted, on the problems of the gauntlet."""

import jax
import numpy as np
import pandas as pd

import nasajax as nj

STEPS, SEEDS, FIT_ROWS = (100, 1000, 10_000), 8, 20_000
METHODS = {"default": nj.linasa(), "steps alone": nj.linasa().without("newton", "metric")}


def runs(problem):
    """A row for each run, with its true excess, and the ratio of that to an exact fit's."""
    levels = problem.levels()
    floor = FIT_ROWS * np.median(problem.excess(problem.exact_fits(FIT_ROWS, 9)))
    for name, method in METHODS.items():

        @jax.jit
        def run(key, steps, method=method):
            options = {"constraint": problem.constraint, "method": method, "record": None}
            found = nj.solve(levels, problem.start, key, steps, **options)
            return found.params, found.excess, found.settled

        for steps in STEPS:
            params, excess, settled = zip(
                *(run(jax.random.key(seed), steps) for seed in range(SEEDS)), strict=True
            )
            truth, rows = problem.excess(params), (steps + 16) * problem.batch * len(problem.stages)
            columns = {"excess": np.array(excess), "settled": np.array(settled), "truth": truth}
            yield pd.DataFrame(columns | {"ratio": truth * rows / floor, "method": name})


def summary(runs):
    """Failed runs, which claim nothing, are left out."""
    runs = runs[np.isfinite(runs.truth)]
    poor, good = runs.ratio > 30, runs.ratio < 3
    return pd.Series(
        {
            "runs": len(runs),
            "excess within 5 times": (runs.excess / runs.truth).between(0.2, 5).mean(),
            "poor runs": poor.sum(),
            "of those, settled": (runs.settled & poor).sum(),
            "good runs": good.sum(),
            "of those, not settled": (~runs.settled & good).sum(),
        }
    )


def measure(problems):
    table = pd.concat([part for problem in problems for part in runs(problem)])
    return pd.DataFrame({name: summary(part) for name, part in table.groupby("method")})


def finished(problem):
    """The default with `tol=1e-4`, in float32."""
    options = {"constraint": problem.constraint, "tol": 1e-4, "progress": False}
    found = nj.solve(problem.levels(), problem.start, jax.random.key(0), 20_000, **options)
    return {
        "status": nj.Status(int(found.status)).name,
        "passes": float(found.passes),
        "excess": float(found.excess),
        "truth": problem.excess([found.params])[0],
    }
