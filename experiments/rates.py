"""The level-independence rate sweeps: E V at the random iterate, with the theorems' settings."""

import functools
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import nasajax as nj
from experiments.common import save, show

KEY, START = jax.random.key(0), np.full(4, 0.25)
DEPTHS = (1, 2, 4, 8, 16)
BALL = nj.sets.L1Ball(1.0)  # The free minimum lies outside it.
FULL_ICG = nj.icg(BALL, max_calls=1e9, tol=0)


def lengths(shortest, count=5):
    return np.geomspace(shortest, 100 * shortest, count).round()


def study(depth, steps, method, constraint=None):
    gradient = functools.partial(nj.problems.sine_chain_gradient, depth=depth)
    options = {"method": method, "constraint": constraint, "gradient": gradient}
    return nj.rate_study(nj.problems.sine_chain(depth), START, KEY, steps, **options)


def markov_study(constraint, steps):
    """One level of waves, tilted by an autoregression whose mean is sin(x) / 2."""

    def step(state, x, key):
        state = 0.8 * state + 0.1 * jnp.sin(x) + 0.3 * jax.random.normal(key, x.shape)
        return state, state

    def gradient(x):
        return 4 * nj.problems.sine_chain_gradient(x, 1) + jnp.sin(x) / 2

    def loss(x, _, state):
        return jnp.sum(jnp.sin(2 * x) / 2 - jnp.cos(x) + state * x)

    levels = [nj.level(loss, nj.markov(step, np.zeros(4)))]
    return nj.rate_study(levels, START, KEY, steps, constraint=constraint, gradient=gradient)


def all_studies():
    # NASA's batch sets a shape, so each of its lengths compiles anew: it gets three.
    methods = {
        "LiNASA": lambda t: study(t, lengths(10_000), nj.linasa(theory=True)),
        "LiNASA + ICG": lambda t: study(t, lengths(1000), nj.linasa(beta=1, theory=True), FULL_ICG),
        "NASA, b = √N": lambda t: study(t, lengths(300, 3), nj.nasa(theory=True)),
        "NASA, b = √N, beta = 2T": lambda t: study(
            t, lengths(300, 3), nj.nasa(beta=2 * t, theory=True)
        ),
        "NASA, b = 1": lambda t: study(t, lengths(1000), nj.nasa(batch=1, theory=True)),
        "plug-in SGD": lambda t: study(t, lengths(3000), nj.plug_in(theory=True)),
    }
    studies = {}
    for name, run in methods.items():
        began, studies[name] = time.perf_counter(), {f"T = {t}": run(t) for t in DEPTHS}
        print(f"{name}: {time.perf_counter() - began:.0f} s", flush=True)
    studies["Markov data"] = {
        "projected": markov_study(BALL, lengths(1000)),
        "ICG": markov_study(FULL_ICG, lengths(300)),
    }
    return studies


def draw(studies, against, name):
    figure, axes = plt.subplots(2, 4, figsize=(17, 8.5), layout="constrained", sharey=True)
    for ax, (method, group) in zip(axes.flat, studies.items(), strict=False):
        nj.plots.rates(group, against, ax=ax).set_title(method)
    nj.plots.rates(studies["LiNASA + ICG"], "oracle_calls", ax=axes[1, 3]).set_title("LiNASA + ICG")
    figure.suptitle("Solid: the mean of V, with its slope in the legend. Dashed: its 95% quantile.")
    save(figure, name)


def main():
    began, studies = time.perf_counter(), all_studies()
    rows = {}
    for method, group in studies.items():
        for case, found in group.items():
            table = found.table()
            rows[method, case] = {
                "N": f"{found.steps[0]:,} to {found.steps[-1]:,}",
                "steps": str(found.slope()),
                "samples": found.slope("samples").value,
                "lmo calls": found.slope("oracle_calls").value
                if found.oracle_calls.all()
                else np.nan,
                **{
                    q: np.polyfit(np.log(found.steps), np.log(table[q]), 1)[0]
                    for q in ("q95", "q99")
                },
                "last E V": table["mean"].iloc[-1],
                "× √N": table["mean"].iloc[-1] * found.steps[-1] ** 0.5,
            }
    show(
        "Slopes of E V against each cost, and of V's quantiles against steps",
        pd.DataFrame.from_dict(rows, orient="index"),
        na_rep="",
    )

    constants = [rows["LiNASA", f"T = {t}"]["× √N"] for t in DEPTHS]
    power = np.polyfit(np.log(DEPTHS[1:]), np.log(constants[1:]), 1)[0]
    print(f"\nFrom T = 2, LiNASA's constant, E V × √N, grows as T^{power:.2f}")
    _, ax = plt.subplots(layout="constrained")
    ax.loglog(DEPTHS, constants, marker="o", base=2)
    ax.set(xlabel="depth T", ylabel="E V × √N", title="LiNASA's constant")
    save(ax.figure, "rates_constant.png")
    draw(studies, "steps", "rates_steps.png")
    draw(studies, "samples", "rates_samples.png")
    print(f"Took {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
