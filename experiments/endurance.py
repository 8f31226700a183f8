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
from experiments.common import show

KEY = jax.random.key(0)


CENTRE = np.float32([1.3, -20.1, 0.47, 100.3])  # Entries this large round coarsely.


def run(key, steps, **options):
    table = np.random.default_rng(0).normal(size=(4096, 2, 4))
    noise = nj.minibatch(table - table.mean(0), 1)
    levels = [
        nj.level(lambda x, _, e: (x - CENTRE) * (1 + e[0, 1] / 2) + e[0, 0] + 3, noise),
        nj.level(lambda x, y, _: ((y - 3) ** 2).sum()),
    ]
    return nj.solve(levels, np.zeros(4), key, steps, progress=False, **options)


def long_runs():
    """F - min F should fall as 1 / steps. An exact fit to as many rows makes the product 4."""
    for name in ("linasa", "scsc"):
        state, taken = None, 0
        for steps in (10**4, 10**6, 10**7, 10**8):
            found = run(KEY, steps - taken, method=getattr(nj, name)(), state=state)
            state, taken = found.state, steps
            yield {
                "method": name,
                "steps": steps,
                "steps × (F - min F)": steps * np.sum((np.float64(found.params) - CENTRE) ** 2),
                "MiB": psutil.Process().memory_info().rss / 2**20,
            }


def job(kind, size, folder=None):
    if kind == "solve":
        return run(KEY, size * 20_000, checkpoint=folder)
    return nj.sweep(lambda key: run(key, 20_000).params, KEY, size, checkpoint=folder)


def saves(folder):
    return max((int(name) for name in os.listdir(folder) if name.isdigit()), default=0)


def kills(kind, size, count, longest=0.5):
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
        show("Long runs", pd.DataFrame(long_runs()), index=False)
    if only != "steps":
        rows = [kills("solve", 7000, 10), kills("sweep", 60_000, 10)]
        show("Kills", pd.DataFrame(rows), index=False)
