"""What earlier releases stored opens whole, and format 2 outlives changes to the code."""

import collections
import json
import pathlib
import re
import shutil

import chex
import flax.serialization
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import nasajax as nj
from nasajax._checkpoints import folder, format_1, names
from nasajax._refinements import defaults, rounding
from nasajax._solve import driver
from tests import stored_runs
from tests.common import KEY, START, bowl, written_out

DATA = pathlib.Path(__file__).parent / "data"
NEW = r"refinement:(trust|lead|pace)|\.(excess|settled)$"  # What format 1 lacked.


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    for version in (1, 2):
        shutil.unpack_archive(DATA / f"format_{version}.zip", root / str(version))
    return root


@pytest.fixture
def began(monkeypatch):
    """The step at which each stretch of a plain `solve` begins."""
    steps, advance = [], driver._advance

    def watched(loop, key, run, until):
        steps.append(int(run.done))
        return advance(loop, key, run, until)

    monkeypatch.setattr(driver, "_advance", watched)
    return steps


def header(path):
    (file,) = path.glob("*/header/metadata")
    return json.loads(file.read_text())


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", stored_runs.CALLS)
def test_a_stopped_call_goes_on_to_the_result_that_its_release_gave(name, version, stored, began):
    path = stored / str(version) / name
    assert header(path)["format"] == version
    with np.load(f"{path}.npz") as file:
        expected = list(file.values())
    for _ in ("unfinished", "finished"):
        found = stored_runs.summary(stored_runs.CALLS[name](path))
        for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            # Version 0.3.0 gave a running average for the objective, and bootstrapped intervals.
            if version == 1 and (place == 1 or (name == "bootstrap" and place in range(5, 7))):
                continue
            if (version, name) == (1, "per_item"):  # The last steps now read the old rows.
                if place == 2:
                    continue
                ours, theirs = (ours[:98], theirs[:98]) if place == 3 else (ours, theirs)
            if name == "solutions":  # Only the first were stored. The rest start from nothing.
                assert ours.shape == theirs.shape
                ours, theirs = ours[:50], theirs[:50]
            np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)
    assert min(began, default=0) >= 0  # Nothing started again from the warm-up.


@pytest.mark.parametrize("name", stored_runs.CALLS)
def test_every_array_of_format_1_lands_where_format_2_has_it(name, stored):
    def arrays(version):
        path = stored / "untouched" / str(version)
        shutil.unpack_archive(DATA / f"format_{version}.zip", path)
        saved = header(path / name)
        entries = (format_1.migrated(saved) if version == 1 else saved)["contents"]
        return {label: (shape, dtype) for label, shape, dtype in entries if "/unused" not in label}

    old, new = arrays(1), arrays(2)
    if name == "bootstrap":  # The sandwich needs no copies of the run.
        old = {label: kind for label, kind in old.items() if "/bootstrap/" not in label}
    assert old.items() <= new.items()
    assert all(re.search(NEW, label) for label in new.keys() - old.keys())


def test_a_state_is_migrated_wherever_a_sweep_returned_it(tmp_path):
    shutil.unpack_archive(DATA / "format_1.zip", tmp_path)
    sample = header(tmp_path / "solutions")
    solution = jax.eval_shape(
        lambda: stored_runs.run(None, steps=30, constraint=stored_runs.SIMPLEX)
    )
    words = st.sampled_from([".iterate", ".params", ".run.state", ".copies", "a", "(", "\\", "[0]"])

    @hypothesis.given(st.sets(st.lists(words, max_size=3).map("".join), min_size=1, max_size=3))
    def check(keys):
        contents = [
            [path.replace("['found']", f"[{key!r}]"), *rest]
            for key in sorted(keys)
            for path, *rest in sample["contents"]
        ]
        old = [name for name, *_ in format_1.migrated(sample | {"contents": contents})["contents"]]
        new = names.of(dict.fromkeys(keys, solution))
        kept = [name for name in old if "/unused" not in name]
        assert sorted(kept) == sorted(name for name in new if not re.search(NEW, name))

    check()


@pytest.mark.reviewed
def test_an_untuned_run_of_format_1_carries_on_to_the_exact_fit(tmp_path, began):
    shutil.unpack_archive(DATA / "format_1.zip", tmp_path)
    found = stored_runs.CALLS["default"](tmp_path / "default")
    assert min(began) > 16_000 and found.steps == stored_runs.FIRST_SAVE + 30
    with np.load(tmp_path / "default.npz") as file:
        np.testing.assert_allclose(found.params, file["arr_0"], atol=0.01)
    np.testing.assert_allclose(found.params, stored_runs.CALLS["default"](None).params, atol=1e-3)


@pytest.mark.reviewed
def test_format_2_holds_what_reviews_have_learned(stored, began):
    path = stored / "2" / "reviewed"
    labels = " ".join(label for label, *_ in header(path)["contents"])
    assert "newton/memory" in labels and "refinement:metric[" in labels
    found = stored_runs.reviewed(path)
    assert min(began) == 512
    np.testing.assert_allclose(found.params, stored_runs.reviewed(None).params, atol=0.01)


def test_items_that_format_1_averaged_keep_their_rows_through_later_saves(tmp_path, began):
    shutil.unpack_archive(DATA / "format_1_items.zip", tmp_path)
    with stored_runs.stopped_after(2):
        stored_runs.own_items(tmp_path)
    assert header(tmp_path)["format"] == 2
    found = stored_runs.own_items(tmp_path)
    assert min(began) > 16_000
    assert found.state.iterate.estimate.values[0].visits.sum() == 4 * (found.steps + 16)


def test_format_1_still_refuses_another_problem(tmp_path):
    shutil.unpack_archive(DATA / "format_1.zip", tmp_path)
    first, *upper = written_out(stored_runs.TABLE)
    other = nj.level(lambda x, _, r: jnp.mean(jnp.exp(r @ x)), first.sampler)
    for options, cause in [
        ({"key": jax.random.key(1)}, "other key"),
        ({"method": nj.linasa(0.1)}, "other tau or beta"),
        ({"method": nj.scsc()}, "other shapes"),
        ({"record": "beta"}, "other shapes"),
        ({"constraint": nj.sets.Simplex(1.001)}, "other numbers"),
        ({"levels": [other, *upper]}, r"other values of levels\[0\]"),
    ]:
        with pytest.raises(nj.CheckpointError, match=cause):
            stored_runs.CALLS["default"](tmp_path / "default", **options)
    with pytest.raises(nj.CheckpointError, match="other start"):
        stored_runs.CALLS["default"](tmp_path / "continued")


def test_format_2_survives_renamed_fields_and_a_changed_list(tmp_path, monkeypatch, began):
    def run(method):
        return nj.solve(bowl(), START, KEY, 20_000, method=method, checkpoint=tmp_path)

    with stored_runs.stopped_after(1):
        run(nj.linasa().without("trust"))
    assert not re.search(r"iterate|estimate|Residues|\.x", str(header(tmp_path)["contents"]))

    Owed = collections.namedtuple("Owed", "a b c")

    class Renamed(rounding.Rounding):
        name = "rounding"

        def start(self, *args):
            return Owed(*super().start(*args))

        def move(self, state, *rest):
            to, new = super().move(rounding.Residues(*state), *rest)
            return to, Owed(*new)

        def transform(self, state, *rest):
            change, new = super().transform(rounding.Residues(*state), *rest)
            return change, Owed(*new)

    monkeypatch.setattr(folder, "_software", lambda: ["a later release"])
    began.clear()
    monkeypatch.setattr(defaults, "Rounding", Renamed)
    found = run(nj.linasa().without("lead"))
    assert began[0] > 10_000
    np.testing.assert_allclose(found.params, [1, -2, 0.5], atol=0.03)


def test_every_field_of_the_state_has_a_name():
    state = nj.solve(bowl(), START, KEY, 0).state
    full = state._replace(iterate=state.iterate._make([{"a": 0}] * len(state.iterate)))
    full = full._replace(iterate=full.iterate._replace(estimate=state.iterate.estimate))
    assert len(set(names.of(full))) == len(jax.tree.leaves(full))


@pytest.mark.parametrize("library", ["flax", "orbax"])
@pytest.mark.parametrize("name", ["adam", "whole"])
def test_an_optax_state_of_0_3_0_is_upgraded(name, library, stored):
    path = stored / "1" / f"optax_{name}"
    if library == "flax":
        saved = flax.serialization.msgpack_restore(path.with_suffix(".msgpack").read_bytes())
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            saved = checkpointer.restore(path)
    like = stored_runs.training(name, 0)
    state = nj.upgrade_state(saved, like)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, like)
    with np.load(f"{path}.npz") as file:
        np.testing.assert_allclose(
            stored_runs.training(name, 20, state)["params"], file["arr_0"], atol=1e-5
        )
    with pytest.raises(ValueError, match="stored has no /params"):
        nj.upgrade_state(saved | {"params": np.zeros(2)}, like)
