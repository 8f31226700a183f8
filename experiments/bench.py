"""Speed of the public calls, side by side with plain JAX and with hand-fused C.

The problem is mean-deviation on the simplex, from generic `level(fn)` levels, one row per level.
"""

import argparse
import functools
import importlib.util
import os
import pathlib
import runpy
import subprocess
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import nasajax as nj
from experiments import plain
from experiments.common import best_of, seconds, show

KEY, BETAS, SEEDS = jax.random.key(0), np.linspace(2, 8, 8), 32
SIMPLEX = nj.sets.Simplex()


def make_levels(table):
    rows = nj.minibatch(table, 1)
    return [
        nj.level(lambda x, _, r: jnp.mean(r @ x), rows),
        nj.level(lambda x, m, r: (m, jnp.mean((m - r @ x) ** 2)), rows),
        nj.level(
            lambda x, y, _: jnp.sqrt(y[1]) - y[0], domain=lambda y: (y[0], jnp.maximum(y[1], 1e-4))
        ),
    ]


def fused_c(folder, assets):
    """Nanoseconds per step on one core."""
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["-O3", "-march=native", "-ffast-math", f"-DASSETS={assets}"]
        subprocess.run(
            ["cc", *flags, folder / "one_core.c", "-lm", "-o", f"{scratch}/run"], check=True
        )
        return min(float(subprocess.check_output(f"{scratch}/run").split()[0]) for _ in range(2))


def calls(table):
    """Yields each call's name, its runs and steps, and a function that makes it."""
    levels, start = make_levels(table), np.full(table.shape[1], 1 / table.shape[1])

    def run(key, beta, steps):
        method = None if beta is None else nj.linasa(steps**-0.5, beta)
        return nj.solve(
            levels, start, key, steps, method=method, constraint=SIMPLEX, progress=False
        ).params

    @jax.jit
    def optax_loop(key):
        tx = nj.as_optax(levels, nj.linasa(50_000**-0.5, 3.0), constraint=SIMPLEX)

        def step(carry, _):
            updates, state = tx.update(None, carry[1], carry[0], key=key)
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (jnp.asarray(start), tx.init(start)), length=50_000)[0][0]

    sweep = functools.partial(nj.sweep, key=KEY)
    yield "solve", 1, 50_000, lambda: run(KEY, 3.0, 50_000)
    yield "solve, short", 1, 1000, lambda: run(KEY, 3.0, 1000)
    yield "solve, no settings", 1, 50_000, lambda: run(KEY, None, 50_000)
    yield "as_optax in a scan", 1, 50_000, lambda: optax_loop(KEY)
    yield (
        "sweep",
        256,
        4000,
        lambda: sweep(functools.partial(run, steps=4000), seeds=SEEDS, beta=BETAS),
    )
    yield (
        "sweep, 8 runs",
        8,
        20_000,
        lambda: sweep(functools.partial(run, steps=20_000), seeds=1, beta=BETAS),
    )
    if jax.default_backend() != "cpu":
        wide = functools.partial(sweep, functools.partial(run, steps=1000), seeds=8192, beta=BETAS)
        yield "sweep, 65,536 runs", 65_536, 1000, wide


def compare(assets, folder):
    rng = np.random.default_rng(0)
    table = 0.6 * (np.arange(assets) % 5) * (rng.random((8000, 1)) - 0.5)
    table = jnp.asarray(table + 3.4 * (rng.random((8000, assets)) - 0.5))
    c = folder and fused_c(folder, assets)
    if folder:
        theirs = runpy.run_path(folder / "plain_jax.py")["linasa"]
    else:

        def theirs(table, key, beta, steps):
            start, project = jnp.full(assets, 1 / assets), optax.projections.projection_simplex
            return plain.nested(make_levels(table), start, key, steps, project=project, beta=beta)

    @functools.cache
    def baseline(runs, steps):
        one = functools.partial(theirs, steps=steps)
        if runs == 1:
            return best_of(functools.partial(jax.jit(one), table, KEY, 3.0), 4)
        many = jax.jit(jax.vmap(one, (None, 0, 0)))
        return best_of(
            functools.partial(many, table, jax.random.split(KEY, runs), np.resize(BETAS, runs))
        )

    for name, runs, steps, call in calls(table):
        first, warm = seconds(call), best_of(call, 5)
        row = {
            "assets": assets,
            "call": name,
            "compile s": first - warm,
            "ns/step": warm * 1e9 / runs / steps,
        }
        row["plain JAX ns"] = baseline(runs, steps) * 1e9 / runs / steps
        row["× plain JAX"] = row["plain JAX ns"] / row["ns/step"]
        if folder:
            row["time / C, per core"] = row["ns/step"] * min(runs, os.cpu_count()) / c
        yield row


def eager_loops(assets):
    """The same iteration with hand-derived gradients, in each array library that is installed."""
    table = np.random.default_rng(0).normal(size=(8000, assets)).astype(np.float32)
    for xp in map(importlib.import_module, filter(importlib.util.find_spec, ("numpy", "torch"))):
        for runs in (1, 256):
            time = best_of(functools.partial(plain.eager_linasa, xp, xp.asarray(table), runs, 200))
            yield {
                "assets": assets,
                "loop": xp.__name__,
                "runs": runs,
                "ns/step": time * 1e9 / runs / 200,
            }


def compile_times():
    def keyed(x, y, key):
        y = x if y is None else y
        return jnp.sin(y) + jax.random.normal(key, y.shape)

    for depth in (2, 4, 8, 16, 32):
        table = nj.problems.sine_chain(depth)
        keys = [nj.level(keyed)] * (depth - 1) + [nj.level(lambda x, y, _: y @ y)]

        def run(key, levels):
            return nj.solve(
                levels, np.ones(4), key, 100, method=nj.linasa(theory=True), progress=False
            ).params

        yield {
            "depth": depth,
            "solve": seconds(functools.partial(run, KEY, table)),
            "solve, keys": seconds(functools.partial(run, KEY, keys)),
            "sweep": seconds(
                functools.partial(nj.sweep, functools.partial(run, levels=table), KEY, SEEDS)
            ),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--baselines",
        type=pathlib.Path,
        default="../shared/baselines",
        help="the folder with plain_jax.py and one_core.c",
    )
    folder = parser.parse_args().baselines
    if not folder.is_dir():
        print(f"There are no baselines in {folder}, so plain JAX is ours, and there is no C.")
        folder = None
    print(f"JAX {jax.__version__} on {jax.default_backend()}, {os.cpu_count()} cores")
    rows = [row for assets in (20, 200) for row in compare(assets, folder)]
    show(
        "Warm time for each step of each run",
        pd.DataFrame(rows),
        index=False,
        float_format="{:,.1f}".format,
    )
    loops = [row for assets in (20, 200) for row in eager_loops(assets)]
    show(
        "Loops in other libraries", pd.DataFrame(loops), index=False, float_format="{:,.0f}".format
    )
    show("Seconds for a first call, by depth", pd.DataFrame(compile_times()), index=False)


if __name__ == "__main__":
    main()
