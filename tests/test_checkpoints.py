import json
import pathlib
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from nasajax._solve import driver
from tests.common import KEY, START, bowl
from tests.stored_runs import stopped_after

STORED = pathlib.Path(__file__).parent / "data"
TABLE = np.arange(900.0).reshape(300, 3) % 7


def fit(folder, table=TABLE, steps=40_000, key=KEY, power=2, **options):
    levels = [
        nj.level(lambda x, _, rows: x - rows.mean(0), nj.minibatch(table, 2)),
        nj.level(lambda x, y, _: jnp.sum(y**power)),
    ]
    return nj.solve(levels, START, key, steps, checkpoint=folder, **options)


def grid(folder, scales=(1.0, 2.0, 3.0)):
    def run(key, scale):
        return {
            "key": key,
            "empty": jnp.zeros(0),
            "draw": scale * jax.random.uniform(key, dtype=jnp.bfloat16),
        }

    return nj.sweep(run, KEY, 300, scale=scales, checkpoint=folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_solve_resumes_to_the_unbroken_result_and_then_has_nothing_to_do(tmp_path, monkeypatch):
    whole = fit(None)
    with stopped_after(2):
        fit(tmp_path)
    chex.assert_trees_all_equal(fit(tmp_path), whole)
    monkeypatch.setattr(driver, "_advance", None)
    chex.assert_trees_all_equal(fit(str(tmp_path)), whole)


@pytest.mark.slow
def test_checks_of_a_tolerance_resume_too(tmp_path):
    def run(folder):
        adam = optax.adam(0.003)
        return nj.solve(bowl(), START, KEY, 10**6, tol=0.02, optimizer=adam, checkpoint=folder)

    with stopped_after(3):
        run(tmp_path)
    chex.assert_trees_all_equal(run(tmp_path), run(None))


def test_a_sweep_resumes(tmp_path):
    with stopped_after(2):
        grid(tmp_path)
    assert 0 < max(int(path.name) for path in tmp_path.iterdir()) < 900
    for _ in range(2):
        chex.assert_trees_all_equal(grid(tmp_path), grid(None))


def test_another_problem_is_refused_by_name_and_nothing_is_overwritten(tmp_path):
    fit(tmp_path)
    before, changed = contents(tmp_path), TABLE.copy()
    changed[123, 1] += 1e-3
    for options, cause in [
        ({"table": changed}, "other data"),
        ({"key": jax.random.key(1)}, "other key"),
        ({"steps": 50_000}, "other steps"),
        ({"power": 4}, r"other values of levels\[1\]"),
        ({"constraint": nj.sets.Box(-9, 9)}, "other constraint"),
    ]:
        with pytest.raises(nj.CheckpointError, match=f"{tmp_path.name}.*{cause}"):
            fit(tmp_path, **options)
    with pytest.raises(nj.CheckpointError, match="cannot share"):
        grid(tmp_path)
    with pytest.raises(ValueError, match="plain call"):
        nj.sweep(lambda key: fit(tmp_path, key=key), KEY, 2)
    assert contents(tmp_path) == before


def test_damage_to_any_file_is_refused_or_harmless(tmp_path):
    whole, refused = fit(tmp_path), 0
    for path, data in contents(tmp_path).items():
        middle = len(data) // 2
        for damaged in (
            data[:middle],
            data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :],
        ):
            path.write_bytes(damaged)
            before = contents(tmp_path)
            try:
                chex.assert_trees_all_equal(fit(tmp_path), whole)
            except nj.CheckpointError as error:
                refused += tmp_path.name in str(error)
            assert contents(tmp_path) == before
        path.write_bytes(data)
    assert refused >= 6


def test_format_1_opens_and_a_later_one_is_refused(tmp_path):
    """The samples are `fit` and `grid`, stopped after their first save. Never rewrite them."""
    shutil.copytree(STORED / "format_1", tmp_path, dirs_exist_ok=True)
    found = fit(tmp_path / "solve")
    np.testing.assert_allclose(found.params, TABLE.mean(0), atol=0.03)
    assert found.steps == 40_000 and np.isfinite(found.history["objective"]).all()
    chex.assert_trees_all_equal(grid(tmp_path / "sweep"), grid(None))

    (header,) = tmp_path.glob("solve/*/header/metadata")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 99}))
    with pytest.raises(nj.CheckpointError, match="has format 99"):
        fit(tmp_path / "solve")


def test_another_parts_code_is_another_problem(tmp_path):
    def ridge(strength):
        class Ridge(nj.extend.Penalty):
            def penalty(self, x):
                return strength * x @ x / 2

            def prox(self, x, length):
                return x / (1 + strength * length)

        return Ridge()

    first = fit(tmp_path, steps=50, constraint=ridge(1.0))
    chex.assert_trees_all_equal(fit(tmp_path, steps=50, constraint=ridge(1.0)), first)
    with pytest.raises(nj.CheckpointError, match="other constraint"):
        fit(tmp_path, steps=50, constraint=ridge(2.0))


@pytest.mark.slow
@pytest.mark.reviewed
def test_a_real_kill_loses_nothing():
    from experiments import endurance

    found = endurance.kills("solve", 100, 1, longest=0)
    assert found["kills"] == 1 and found["saves kept"] and found["same result"]
