"""The calls whose checkpoints are kept in tests/data, one for each kind of state.

`python -m tests.stored_runs FILE` writes the samples of the current format. Each call is stopped
after its first save, a few steps short of its end, and its unbroken result is kept beside it.
Never rewrite the samples of a released format.
"""

import contextlib
import functools
import pathlib
import shutil
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from nasajax._checkpoints.folder import Folder
from tests.common import KEY, returns, steps_only, written_out

FIRST_SAVE = 128 * 128
TABLE, START = 30 * returns(), np.full(5, 0.2)
SIMPLEX, ADAM = nj.sets.Simplex(), optax.adam(1e-3)


def run(folder, levels=None, steps=FIRST_SAVE + 30, key=KEY, **options):
    options = {"checkpoint": folder, "progress": False} | options
    return nj.solve(levels or written_out(TABLE), START, key, steps, **options)


def with_statistics(folder):
    def loss(x, rows, state):
        return (rows @ x - 1) ** 2, {"mean": 0.9 * state["mean"] + 0.1 * rows.mean()}

    options = {"constraint": nj.sets.L2Ball(1), "optimizer": ADAM, "model_state": {"mean": 0.0}}
    return run(folder, nj.problems.entropic_risk(loss, TABLE, 5.0, 4), **options)


def per_item(folder):
    levels = nj.problems.average_precision(lambda x, r: r @ x, TABLE, TABLE[:, 0] > 0.4, 4)
    return run(folder, levels, optimizer=ADAM)


def own_items(folder):
    """Format 1 kept a running mean for each of these, where a new run draws them afresh."""
    levels = [
        nj.per_item(lambda x, _, e, ids, r: (r + e) @ x, len(TABLE), nj.minibatch(TABLE, 4)),
        nj.level(
            lambda x, y, batch: jnp.mean((y(*batch) - batch[1][:, 0]) ** 2),
            nj.minibatch((np.arange(len(TABLE)), TABLE), 4),
        ),
    ]
    return run(folder, levels, 2 * FIRST_SAVE + 30)


def penalty(folder):
    """Its answer is 0, where the variance is under its domain's floor."""
    options = {
        "method": nj.storm(0.01, 5.0),
        "constraint": nj.penalties.L1(0.1),
        "record": "params",
    }
    with pytest.raises(nj.SolveError, match="domain") as raised:
        run(folder, **options)
    return raised.value.solution


def markov(folder):
    chain = nj.markov(lambda s, x, key: (s / 2 + jax.random.uniform(key, (5,)),) * 2, START)
    levels = [nj.level(lambda x, _, s: x - s, chain), nj.level(lambda x, y, _: y @ y)]
    return run(folder, levels, method=nj.linasa(0.01, 5.0), output="random")


def continued(folder):
    first = run(folder and f"{folder}_first", steps=100, constraint=SIMPLEX)
    return run(folder, state=first.state, constraint=SIMPLEX)


def solutions(folder):
    def one(key):
        return {"found": run(None, steps=30, key=key, constraint=SIMPLEX, every=10)}

    return nj.sweep(one, KEY, 200, checkpoint=folder)["found"]


def reviewed(folder):
    """Both of the refinements that review a run. Format 1 had neither."""
    levels = [nj.level(lambda x, _, r: jnp.mean((r @ x - 1) ** 2), nj.minibatch(TABLE, 4))]
    return run(folder, levels, 2000, method=nj.linasa().adding(nj.extend.Metric(min_size=0)))


CALLS = {
    "default": functools.partial(run, constraint=SIMPLEX),
    "tau_alone": functools.partial(run, method=nj.linasa(0.01), constraint=SIMPLEX),
    "bootstrap": functools.partial(run, method=nj.scsc(), constraint=SIMPLEX, confidence=0.9),
    "spider": functools.partial(
        run, method=nj.nested_spider(0.01, 5.0, period=8), constraint=nj.icg(SIMPLEX)
    ),
    "penalty": penalty,
    "tol": functools.partial(run, constraint=SIMPLEX, tol=1e-4),
    "with_statistics": with_statistics,
    "per_item": per_item,
    "markov": markov,
    "continued": continued,
    "solutions": solutions,
}


def summary(found):
    parts = found.params, found.objective, found.gradient, found.history, found.interval
    parts += found.steps, found.samples, found.oracle_calls, found.status, found.model_state
    return [np.asarray(leaf, float) for leaf in jax.tree.leaves(parts)]


@contextlib.contextmanager
def stopped_after(saves, but=None):
    """Has saves always due, and presses Ctrl-C after so many, unless the folder's name ends so."""
    write = Folder.write

    def and_stop(self, *args):
        write(self, *args)
        if len(self.saves) >= saves and not (but and self.path.name.endswith(but)):
            raise KeyboardInterrupt

    with mock.patch.multiple(Folder, due=True, write=and_stop):
        try:
            yield
        except KeyboardInterrupt:
            return
    raise AssertionError("the call ended before that many saves")


def training(name, steps, state=None):
    """The parameters and the optimizer's state after more steps of a user's own loop."""
    levels = written_out(TABLE)
    tx = {
        "adam": optax.chain(nj.estimate_gradient(levels), ADAM),
        "whole": nj.as_optax(levels, nj.scsc(), constraint=SIMPLEX),
    }[name]

    def step(carry, _):
        updates, state = tx.update(None, carry["state"], carry["params"], key=KEY)
        return {"params": optax.apply_updates(carry["params"], updates), "state": state}, None

    start = {"params": jnp.asarray(START), "state": tx.init(START)}
    return jax.lax.scan(step, state or start, length=steps)[0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, call in CALLS.items():
            with steps_only():
                with stopped_after(1, but="_first"):
                    call(f"{scratch}/{name}")
                np.savez_compressed(f"{scratch}/{name}.npz", *summary(call(None)))
        with stopped_after(4):
            reviewed(f"{scratch}/reviewed")
        shutil.make_archive(str(pathlib.Path(sys.argv[1]).with_suffix("")), "zip", scratch)
