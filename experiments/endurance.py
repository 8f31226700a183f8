"""Long runs: 100 million steps in float32, and twenty kills at random moments."""

import argparse
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import pandas as pd
import psutil

import nasajax as nj
from experiments import varied
from experiments.common import show

KEY = jax.random.key(0)


def long_runs():
    """F - min F should fall as 1 / steps, so the product should hold steady."""
    cases = {
        "ill_conditioned": (varied.ill_conditioned(), None),
        "capped": (varied.capped(), None),
        "meta_learning": (varied.meta_learning(), None),
        "meta_learning, tau = 1e-4": (varied.meta_learning(), nj.linasa(1e-4, 10.0)),
    }
    for name, (problem, method) in cases.items():
        row, state, taken = {"problem": name}, None, 0
        for steps in (10**4, 10**6, 10**7, 10**8):
            options = {"method": method, "constraint": problem.constraint, "state": state}
            found = nj.solve(problem.levels, problem.start, KEY, steps - taken, **options)
            state, taken = found.state, steps
            row[f"{steps:.0e}"] = steps * varied.mean_error(problem, found.params[None])
            row[f"MiB at {steps:.0e}"] = psutil.Process().memory_info().rss / 2**20
        yield row


def job(kind, size, folder=None):
    problem = varied.meta_learning()

    def run(key, steps, **options):
        return nj.solve(problem.levels, problem.start, key, steps, progress=False, **options)

    if kind == "solve":
        return run(KEY, size * 20_000, checkpoint=folder)
    return nj.sweep(lambda key: run(key, 20_000).params, KEY, size, checkpoint=folder)


def saves(folder):
    return max((int(name) for name in os.listdir(folder) if name.isdigit()), default=0)


def kills(kind, size, count, longest=2.0):
    """Kills a job `count` times, half of them as it is writing, and then finishes it here."""
    rng, seen = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        code = f"from experiments.endurance import job; job({kind!r}, {size}, {folder!r})"
        for i in range(count):
            look = functools.partial(os.listdir if i % 2 else saves, folder)
            before = look()
            with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as child:
                while child.poll() is None and look() == before:
                    time.sleep(0.002)
                time.sleep(rng.uniform(0, 0.05 if i % 2 else longest))
                child.send_signal(signal.SIGINT if i % 5 == 4 else signal.SIGKILL)
            seen.append((child.returncode != 0, saves(folder)))
        resumed = job(kind, size, folder)
    pairs = zip(*map(jax.tree.leaves, (resumed, job(kind, size))), strict=True)
    killed, progress = np.array(seen).T
    return {
        "call": kind,
        "kills": killed.sum(),
        "saves kept": progress[0] > 0 and np.all(np.diff(progress) >= 0),
        "same result": all(np.array_equal(a, b, equal_nan=True) for a, b in pairs),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["steps", "kills"])
    only = parser.parse_args().only
    if only != "kills":
        show("Steps × (F - min F)", pd.DataFrame(long_runs()), index=False)
    if only != "steps":
        rows = [kills("solve", 2000, 20), kills("sweep", 8000, 20)]
        show("Kills", pd.DataFrame(rows), index=False)
