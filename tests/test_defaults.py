"""`solve` with no settings, and its intervals."""

import jax
import numpy as np
import pytest

import nasajax as nj
from experiments import coverage, varied
from tests.common import KEY, START, TARGET, bowl, returns, written_out


@pytest.mark.parametrize("start", [START, np.ones(3)])
@pytest.mark.parametrize("bounded", [False, True])
def test_units_do_not_matter(start, bounded, x64):
    def run(key, f_unit, x_unit):
        inner, outer = bowl()
        levels = [
            nj.level(lambda x, _, e: inner.fn(x / x_unit, None, e), inner.sampler),
            nj.level(lambda x, y, e: f_unit * outer.fn(x, y, e)),
        ]
        ball = nj.sets.L1Ball(2 * x_unit) if bounded else None
        return nj.solve(levels, start * x_unit, key, 1000, constraint=ball).params / x_unit

    found = nj.sweep(run, KEY, 1, f_unit=[1, 1e-4, 1e4], x_unit=[1, 1e-4, 1e4]).reshape(9, 3)
    np.testing.assert_allclose(found, np.tile(found[0], (9, 1)), atol=1e-6)
    np.testing.assert_allclose(found[0], [0.5, -1.5, 0] if bounded else TARGET, atol=0.15)


@pytest.mark.slow_but("deep")
@pytest.mark.parametrize("make", varied.PROBLEMS)
def test_varied_problems_are_solved(make):
    problem = make()

    def run(key):
        return nj.solve(
            problem.levels, problem.start, key, 10_000, constraint=problem.constraint
        ).params

    error = varied.mean_error(problem, nj.sweep(run, KEY, 8))
    assert error < 0.01 * min(problem.error(problem.start), 1)
    assert problem.floor is None or 0.7 < 10_000 * error / problem.floor < 2


def test_flat_directions_outrun_gradient_descent():
    curvatures, steps = np.geomspace(1, 1e-4, 5), 3000
    levels = [nj.level(lambda x, *_: curvatures @ (x - 1) ** 2 / 2)]
    left = 1 - nj.solve(levels, np.zeros(5), KEY, steps).params[-1]
    # Its step cannot pass 2, or the steepest direction would blow up.
    assert abs(left) < (1 - 2 * curvatures[-1]) ** steps / 2


@pytest.mark.parametrize("tau", [1.0, 0.1, 0.001])
def test_beta_is_found_for_any_tau(tau):
    found = nj.solve(bowl(sigma=0.1), START, KEY, 5000, method=nj.linasa(tau), record="tau")
    np.testing.assert_allclose(found.params, TARGET, atol=0.05)
    np.testing.assert_allclose(found.history["tau"], tau)


def test_a_start_with_no_scale_at_all():
    # x and F are both zero there.
    found = nj.solve(
        [nj.level(lambda x, _, key: x * (x - 2000 + jax.random.normal(key)))], 0.0, KEY, 3000
    )
    assert found.params == pytest.approx(1000, abs=0.1)


@pytest.mark.slow
def test_a_wild_sample_in_the_warm_up_does_not_freeze_the_run():
    def run(key):
        # With one row and so low a floor, the first gradients can be thousands of times too large.
        levels = written_out(returns(), size=1)
        return nj.solve(levels, np.full(5, 0.2), key, 3000, constraint=nj.sets.Simplex()).params

    assert np.abs(nj.sweep(run, KEY, 256) - 0.2).max(1).min() > 0.05


@pytest.mark.slow
def test_nasa_settles_on_a_deep_chain():
    found = nj.solve(nj.problems.sine_chain(8), np.full(4, 0.25), KEY, 20_000, method=nj.nasa())
    assert np.linalg.norm(nj.problems.sine_chain_gradient(found.params, 8)) < 0.15


def test_the_warm_up_is_counted():
    assert nj.solve(bowl(), START, KEY, 160).samples == 176


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 3])
def test_intervals_cover_and_are_not_wide(depth, optimised):
    covered, width = coverage.measure(depth, 4000, 200)
    assert covered.min() > 0.9 and covered.mean() < 0.975 and width.max() < 1.3


@pytest.mark.slow
def test_intervals_leave_the_answer_alone_and_close_at_an_active_bound():
    options = {"constraint": nj.sets.Box(-1, 2)}
    plain = nj.solve(bowl(), START, KEY, 5000, **options)
    found = nj.solve(bowl(), START, KEY, 5000, confidence=0.99, **options)
    np.testing.assert_allclose(found.params, plain.params, atol=1e-5)
    lower, upper = found.interval
    assert lower[1] == upper[1] == -1 and lower[0] < 1 < upper[0]
    assert "interval" in repr(found) and plain.interval is None
    assert found.objective_interval[0] < 0.5 < found.objective_interval[1]
