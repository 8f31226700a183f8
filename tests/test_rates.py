import functools

import jax
import numpy as np
import pytest

import nasajax as nj
from tests.common import KEY

START = np.full(4, 0.25)


def study(depth, steps, **options):
    options = {
        "gradient": functools.partial(nj.problems.sine_chain_gradient, depth=depth),
        **options,
    }
    return nj.rate_study(nj.problems.sine_chain(depth), START, KEY, steps, **options)


@pytest.mark.parametrize("depth", [1, 4])
def test_the_known_gradient_is_the_expectation_of_the_levels(depth):
    x = np.array([0.3, -1.0, 2.0, 0.5])
    found = nj.diagnose(nj.problems.sine_chain(depth), x)
    np.testing.assert_allclose(found.gradient, nj.problems.sine_chain_gradient(x, depth), atol=1e-5)


@pytest.mark.slow
def test_linasa_falls_at_the_theorems_rate_while_plug_in_stalls():
    ours = study(3, [500, 5000, 50_000])
    assert ours.slope().lower < ours.slope().value < ours.slope().upper
    assert ours.slope().value == pytest.approx(-0.5, abs=0.1)
    assert (ours.quantile(0.95) > ours.quantile(0.5)).all()
    assert abs(study(3, [500, 5000, 50_000], method=nj.plug_in(theory=True)).slope().value) < 0.1
    np.testing.assert_allclose(nj.plots.rates(ours).lines[0].get_ydata(), ours.table()["mean"])


@pytest.mark.slow
def test_it_measures_v_at_the_random_iterate():
    levels, method = nj.problems.sine_chain(2), nj.linasa(lambda k: 0.3 / (k + 1.0) ** 0.5, 1.0)

    def run(key):
        found = nj.solve(levels, START, key, 300, method=method, output="random")
        return nj.diagnose(levels, found.params, z=found.gradient).lyapunov

    drawn = np.asarray(nj.sweep(run, jax.random.key(1), 4000))
    weighed = study(2, [100, 300], method=method, seeds=400, gradient=None)
    assert weighed.means[1].mean() == pytest.approx(drawn.mean(), rel=0.1)
    assert weighed.quantile(0.9)[1] == pytest.approx(np.quantile(drawn, 0.9), rel=0.15)


def test_failed_runs_show_in_the_table_and_void_the_slope():
    levels = [nj.level(lambda x, *_: x @ x)]
    found = nj.rate_study(levels, START, KEY, [100, 400], method=nj.linasa(0.5, 0.01), seeds=2)
    assert found.table()["failed"].tolist() == [2, 2] and np.isnan(found.slope().value)
    with pytest.raises(ValueError, match="two lengths"):
        nj.rate_study(levels, START, KEY, [100])
