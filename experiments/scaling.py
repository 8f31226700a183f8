"""What ten times as much of anything costs in time."""

import functools

import jax
import numpy as np

import nasajax as nj
from experiments.common import market, seconds

KEY = jax.random.key(0)


def call(steps=20_000, runs=None, rows=10_000, parameters=20, levels=None):
    problem, constraint = (
        nj.problems.mean_deviation(market(rows, parameters), 1.0),
        nj.sets.Simplex(),
    )
    if levels is not None:
        problem, constraint = nj.problems.sine_chain(levels, parameters), None

    def run(key):
        start = np.full(parameters, 1 / parameters)
        return nj.solve(problem, start, key, steps, constraint=constraint, progress=False).params

    return (
        functools.partial(run, KEY) if runs is None else functools.partial(nj.sweep, run, KEY, runs)
    )


if __name__ == "__main__":
    print("Times the time, for ten times as many")
    for name, small, rest in [
        ("steps", 100_000, {}),
        ("runs", 1000, {"steps": 100, "parameters": 4}),
        ("rows", 100_000, {}),
        ("levels", 3, {}),
        ("parameters", 20, {}),
        ("parameters", 200, {"steps": 2000, "rows": 1000}),
        ("parameters", 2000, {"steps": 500, "rows": 1000}),
    ]:
        jax.clear_caches()
        both = [call(**{name: count}, **rest) for count in (small, 10 * small)]
        first, warm = ([seconds(one) for one in both] for _ in range(2))
        ratios = f"{first[1] / first[0]:.1f} at first, {warm[1] / warm[0]:.1f} warm"
        print(f"{name} from {small:,}: {ratios}", flush=True)
