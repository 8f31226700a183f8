import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from tests.common import KEY, START, TARGET, bowl, returns, written_out


@pytest.mark.parametrize(("rows", "size"), [(500, 1), (503, 8), (3, 8), (100_003, 7)])
def test_tables_are_summed_exactly(rows, size, x64):
    table, x = returns(rows), np.array([0.1, 0.4, 0.2, 0.3, 0.0])
    covariance = np.cov(table.T, bias=True)
    deviation = np.sqrt(x @ covariance @ x)
    found = nj.diagnose(written_out(table, size), x)
    assert found.exact and found.objective == pytest.approx(
        deviation - table.mean(0) @ x, rel=1e-12
    )
    np.testing.assert_allclose(
        found.gradient, covariance @ x / deviation - table.mean(0), rtol=1e-10
    )


def test_a_level_that_sums_its_rows_is_exact_too():
    table = np.arange(11.0)
    found = nj.diagnose([nj.level(lambda x, _, r: jnp.sum(x * r), nj.minibatch(table, 4))], 1.0)
    assert found.exact and found.objective == pytest.approx(20)


def test_a_level_that_mixes_its_rows_is_sampled():
    # The variance of four rows has mean 3/4 of the table's, which no pass over the table shows.
    table = np.arange(100.0)
    found = nj.diagnose([nj.level(lambda x, _, r: jnp.var(x * r), nj.minibatch(table, 4))], 1.0)
    assert not found.exact and found.objective == pytest.approx(0.75 * table.var(), rel=0.01)


def test_other_levels_are_sampled():
    found = nj.diagnose(bowl(), np.ones(3), KEY, draws=200_001)
    assert not found.exact and found.gap == np.inf
    np.testing.assert_allclose(found.gradient, 1 - TARGET, atol=0.02)


@pytest.mark.parametrize("wrap", [lambda box: box, lambda box: type("Own", (), {"lmo": box.lmo})()])
def test_the_measures_by_hand(wrap):
    levels = [nj.level(lambda x, *_: jnp.sum((x - TARGET) ** 2) / 2)]
    z = np.array([0.5, 3.0, 0.0])

    def measure(x):
        return nj.diagnose(levels, x, constraint=wrap(nj.sets.Box(-1, 1)), z=z, beta=0.5)

    found = jax.jit(measure)(START)
    assert found.exact and found.objective == pytest.approx(2.625)
    assert found.lyapunov == pytest.approx(0.5**2 + 1 + np.sum((z + TARGET) ** 2), abs=0.02)
    np.testing.assert_allclose(found.gradient_mapping, [-0.5, 0.5, -0.5], atol=0.02)
    assert found.gap == pytest.approx(3.5)
