import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from tests.common import FIXED, KEY, START, TARGET, bowl


def spoilt(chance):
    def inner(x, _, key):
        return x + jnp.where(jax.random.uniform(key) < chance, jnp.nan, 0)

    return [nj.level(inner), bowl()[1]]


@pytest.mark.parametrize("beta", [1e-4, 0.04])
def test_divergence_raises_and_keeps_a_state_to_resume_from(beta):
    with pytest.raises(nj.SolveError, match=r"diverged at step \d+.*Raise beta") as caught:
        nj.solve(bowl(), START, KEY, 5000, method=nj.linasa(0.05, beta))
    failed = caught.value.solution
    assert failed.status == nj.Status.DIVERGED and np.isnan(failed.params).all()
    assert np.abs(failed.state.params).max() < 1e4
    mended = nj.solve(bowl(), START, KEY, 5000, method=FIXED, state=failed.state, output="average")
    assert mended.status == nj.Status.COMPLETED
    np.testing.assert_allclose(mended.state.params, TARGET, atol=0.5)


@pytest.mark.parametrize("fn", [lambda x: -x @ x, lambda x: x.sum()])
def test_an_objective_with_no_minimum_raises(fn):
    with pytest.raises(nj.SolveError):
        nj.solve([nj.level(lambda x, *_: fn(x))], TARGET, KEY, 10_000)


def test_leaving_a_saddle_is_not_divergence():
    def well(x, _, key):
        return jnp.sum(x**4 / 4 - x**2 / 2 * (1 + jax.random.normal(key)))

    found = nj.solve([nj.level(well)], np.full(3, 1e-7), KEY, 5000, method=FIXED)
    np.testing.assert_allclose(found.params, 1, atol=0.05)


def test_walking_into_nan_raises_and_keeps_a_finite_state():
    with pytest.raises(nj.SolveError, match="non-finite") as caught:
        nj.solve(
            [nj.level(lambda x, *_: jnp.sum(x + jnp.sqrt(x)))], np.ones(3), KEY, 5000, method=FIXED
        )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(caught.value.solution.state))


@pytest.mark.parametrize("method", [FIXED, None])
def test_a_rare_nan_sample_is_counted_and_poisons_nothing(method):
    with pytest.warns(RuntimeWarning, match="skipped"):
        found = nj.solve(spoilt(0.002), START, KEY, 5000, method=method)
    assert 2 <= found.skipped <= 25 and abs(found.objective) < 0.05
    np.testing.assert_allclose(found.params, TARGET, atol=0.01)


@pytest.mark.parametrize(("chance", "steps"), [(0.2, 1000), (1.0, 1)])
def test_common_nan_samples_fail_the_run(chance, steps):
    with pytest.raises(nj.SolveError, match="non-finite"):
        nj.solve(spoilt(chance), START, KEY, steps, method=FIXED)


def test_in_a_sweep_failures_are_flagged_and_harm_no_other_run():
    def run(key, beta, radius):
        return nj.solve(
            bowl(),
            START,
            key,
            2000,
            method=nj.linasa(0.05, beta),
            constraint=nj.sets.L2Ball(radius),
        )

    grid = nj.sweep(run, KEY, 2, beta=[1e-4, 2.0, -1.0], radius=[1e30, -1.0])
    done, diverged, bad = nj.Status.COMPLETED, nj.Status.DIVERGED, nj.Status.BAD_SETTING
    np.testing.assert_array_equal(grid.status[..., 0], [[diverged, bad], [done, bad], [bad, bad]])
    np.testing.assert_array_equal(np.isfinite(grid.params).all(-1), grid.ok)
    alone = run(jax.random.split(KEY, 2)[1], 2.0, 1e30)
    np.testing.assert_allclose(grid.params[1, 0, 1], alone.params, atol=1e-5)
    assert "2 completed, 2 diverged, 8 bad setting" in repr(grid)
