import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from tests.common import KEY, START

TABLE = np.random.default_rng(0).normal(1, 1, (500, 3))


def fit(sampler, key=KEY, steps=300, **options):
    levels = [
        nj.level(lambda x, _, r: x - r["a"].mean(0), sampler),
        nj.level(lambda x, y, _: y @ y),
    ]
    return nj.solve(levels, START, key, steps, **options).params


def test_a_memory_map_gives_the_samples_of_the_table_in_memory(tmp_path, compilations):
    np.save(tmp_path / "table.npy", TABLE)
    data = {"a": np.load(tmp_path / "table.npy", mmap_mode="r")}
    expected = fit(nj.minibatch(data, 4))
    np.testing.assert_allclose(
        fit(nj.stream(data, 4), checkpoint=tmp_path / "run"), expected, rtol=1e-5
    )
    with compilations() as seen:
        fit(nj.stream(data, 4), jax.random.key(1))
    assert not seen
    with pytest.raises(nj.CheckpointError, match="different problem"):
        fit(nj.stream({"a": TABLE + 1}, 4), checkpoint=tmp_path / "run")


def test_a_table_far_larger_than_memory_is_read_only_where_sampled():
    data = np.broadcast_to(np.arange(100.0), (2 * 10**9, 100))  # 1.6 TB, were it copied.
    levels = nj.problems.entropic_risk(lambda x, r: (x[0] - r[:, 2]) ** 2, data, 1.0, 2)
    found = nj.sweep(lambda key: nj.solve(levels, np.ones(1), key, 500).params, KEY, 3)
    np.testing.assert_allclose(found, 2, atol=0.01)


def test_an_iterator_gives_one_batch_to_each_step(tmp_path):
    counter = itertools.count()
    batches = ({"a": TABLE[i % 125 * 4 :][:4]} for i in counter)
    np.testing.assert_allclose(fit(nj.stream(batches), steps=1000), TABLE.mean(0), atol=0.05)
    assert next(counter) == 1016
    with pytest.raises(ValueError, match="iterator's place"):
        fit(nj.stream(batches), checkpoint=tmp_path)
    for options in ({"confidence": 0.9}, {"method": nj.nested_spider()}):
        with pytest.raises(ValueError, match="an iterator cannot"):
            fit(nj.stream(batches), **options)
    with pytest.raises(ValueError, match="size of a batch"):
        nj.stream(jnp.ones((4, 3)))


def test_an_iterator_that_ends_or_changes_shape_is_named():
    with pytest.raises(ValueError, match="ran out"):
        fit(nj.stream([{"a": TABLE[:4]}] * 20))
    with pytest.raises(ValueError, match="short last batch"):
        fit(nj.stream([{"a": TABLE[:4]}, {"a": TABLE[:3]}]))


def test_a_tolerance_is_tested_on_an_iterators_later_batches():
    rng = np.random.default_rng(0)
    batches = (2 + rng.normal(size=8) for _ in range(10**6))
    levels = [nj.level(lambda x, _, r: jnp.mean((x - r) ** 2), nj.stream(batches))]
    found = nj.solve(levels, 0.0, KEY, 5000, atol=0.01, method=nj.linasa(0.1, 4.0))
    assert found.status == nj.Status.CONVERGED and found.params == pytest.approx(2, abs=0.1)
