"""A checkpoint knows its problem by what that computes, whatever the software."""

from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from nasajax._checkpoints import folder
from nasajax._refinements import defaults
from nasajax._refinements.warm_up import WarmUp
from nasajax._sampling import streams
from tests.common import FIXED, KEY, START
from tests.test_checkpoints import contents

TABLE = np.float32(np.random.default_rng(0).normal(1, 1, (40, 3)))


def upgraded():
    return mock.patch.object(folder, "_software", lambda: ["a later release"])


def gap(x, _, rows):
    return x - rows.mean(0)


def square(x, y, _):
    return 0.3 * y @ y


def fit(path, inner=gap, outer=square, rows=None, domain=None, key=KEY, start=START, **options):
    levels = [nj.level(inner, rows or nj.minibatch(TABLE, 2)), nj.level(outer, domain=domain)]
    options = {"method": FIXED, "checkpoint": path} | options
    return nj.solve(levels, start, key, 200, **options).params


def refused(cause):
    return pytest.raises(nj.CheckpointError, match=cause.replace("[", r"\["))


def edited(table, row, by=1e-3):
    table = table.copy()
    table[row, 1] += by
    return table


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    return path, fit(path), contents(path)


OTHERS = [
    ("values of levels[0]", {"inner": lambda x, _, rows: x + rows.mean(0)}),
    ("values of levels[1]", {"outer": lambda x, y, _: 0.30001 * y @ y}),
    ("values of levels[1]", {"outer": lambda x, y, _: square(x, y, _) + (x.max() > 3e3) * x @ x}),
    ("of levels[1]", {"outer": lambda x, y, _: 0.3 * y @ jax.lax.stop_gradient(y)}),
    ("domain of levels[1]", {"domain": lambda y: jnp.maximum(y, 1e-8)}),
    ("data", {"rows": nj.minibatch(edited(TABLE, 17), 2)}),
    ("batch size", {"rows": nj.minibatch(TABLE, 3)}),
    ("constraint", {"constraint": nj.penalties.L1(1e-3)}),
    ("method", {"method": nj.nasa(0.05, 2.0)}),
    ("method", {"method": FIXED.adding(WarmUp(8))}),
    ("tau or beta", {"method": nj.linasa(0.0501, 2.0)}),
    ("output", {"output": "last"}),
    ("tol", {"tol": 0.1}),
]


@pytest.mark.parametrize(("cause", "change"), OTHERS)
def test_another_problem_is_refused_by_name_after_an_upgrade(cause, change, saved):
    path, _, before = saved
    with upgraded(), refused(cause):
        fit(path, **change)
    assert contents(path) == before


def test_a_rewrite_resumes_and_so_do_data_with_other_last_bits_after_an_upgrade(saved):
    path, whole, _ = saved
    chex.assert_trees_all_equal(fit(path, outer=lambda x, y, _: jnp.sum(y**2) * 0.3), whole)
    rows = nj.minibatch(np.nextafter(TABLE, 9), 2)
    with refused("data"):
        fit(path, rows=rows)
    with upgraded():
        chex.assert_trees_all_equal(fit(path, rows=rows), whole)


def test_a_callback_is_known_by_what_it_returns_where_the_run_has_got_to(tmp_path):
    height = [0.0]

    def bump(x):
        if np.abs(x).max() > 50:
            raise ValueError("too far")
        return np.float32(height[0] * (np.abs(x - TABLE.mean(0)).max() < 0.3))

    def inner(x, _, rows):
        return gap(x, _, rows) + jax.pure_callback(bump, x[0], jax.lax.stop_gradient(x))

    chex.assert_trees_all_equal(fit(tmp_path, inner), fit(tmp_path, inner))
    height[0] = 0.01
    with refused("values of levels[0]"):
        fit(tmp_path, inner)


def test_probes_leave_side_effects_alone(tmp_path):
    calls = []

    def inner(x, _, rows):
        jax.experimental.io_callback(lambda: calls.append(1), None)
        return gap(x, _, rows)

    fit(tmp_path, inner)
    calls.clear()
    fit(tmp_path, inner)
    assert not calls


def test_an_optimizer_is_known_by_its_updates_early_and_late(tmp_path):
    def run(later):
        rate = optax.join_schedules([lambda _: 0.1, later], [100])
        return fit(tmp_path, method=None, optimizer=optax.sgd(rate))

    whole = run(lambda k: 0.1 / (k + 1))
    with upgraded():
        chex.assert_trees_all_equal(run(lambda k: 0.1 * (k + 1.0) ** -1), whole)
        with refused("optimizer"):
            run(lambda k: 0.1 / jnp.sqrt(k + 1))


def test_every_streamed_row_counts_and_is_read_in_chunks(saved, monkeypatch):
    monkeypatch.setattr(streams, "_CHUNK_BYTES", 7 * 12)
    monkeypatch.setattr(streams, "_PROBED_ROWS", 2)
    path, whole, _ = saved
    table = TABLE.astype(float)

    class Disk:
        shape = table.shape

        def __getitem__(self, index):
            assert len(index) <= 7
            return table[index]

    with upgraded():  # Where there is less memory, `minibatch` streams.
        disk = Disk()
        chex.assert_trees_all_equal(fit(path, rows=nj.stream(disk, 2)), whole)
        table[38, 1] += 1e-6
        with refused("data"):
            fit(path, rows=nj.stream(disk, 2))


def test_a_sweep_outlives_a_better_solve_but_no_other_problem(tmp_path):
    def run(outer=square, then=lambda x: x):
        def one(key, start):
            return then(fit(None, outer=outer, key=key, start=start, method=nj.linasa(0.05, 2.0)))

        return nj.sweep(one, KEY, 2, start=[START], checkpoint=tmp_path)

    whole = run()
    with upgraded(), mock.patch.object(defaults, "WarmUp", lambda updates: WarmUp(8)):
        chex.assert_trees_all_equal(run(), whole)
        with refused("values of levels[1]"):
            run(lambda x, y, _: 0.3 * jnp.abs(y).sum())
        with refused("results"):
            run(then=jnp.negative)


def test_a_sweep_of_any_other_function_must_repeat_its_runs(tmp_path):
    scale = [1]

    def draw(key):
        u = jax.random.uniform(key)
        return jax.pure_callback(lambda u: scale[0] * u, u, u, vmap_method="sequential")

    whole = nj.sweep(draw, KEY, 3, checkpoint=tmp_path)
    with upgraded():
        chex.assert_trees_all_equal(nj.sweep(draw, KEY, 3, checkpoint=tmp_path), whole)
    scale[0] = 2
    with refused("results"):
        nj.sweep(draw, KEY, 3, checkpoint=tmp_path)
