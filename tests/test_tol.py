import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize

import nasajax as nj
from experiments.gauntlet import raw_columns
from experiments.references import conic, objective
from tests.common import KEY, START, TARGET, bowl, returns

EQUAL, SIMPLEX = np.full(5, 0.2), nj.sets.Simplex()


def test_tables_are_finished_exactly_in_any_units(x64):
    table = returns()
    _, best = conic(table, 0.3, "semi")
    for unit in (1e-4, 1, 1e2):
        levels = nj.problems.mean_deviation(unit * table, 0.3, semi=True)
        found = nj.solve(levels, EQUAL, KEY, 10**6, constraint=SIMPLEX, tol=1e-9)
        assert found.status == nj.Status.CONVERGED and found.exact and found.steps < 2000
        assert found.objective == pytest.approx(
            unit * objective(table, found.params, 0.3, True), rel=1e-12
        )
        assert found.objective / unit == pytest.approx(best, abs=1e-10) and found.gap / unit < 1e-10
        assert found.params.min() >= 0
    assert "converged" in repr(found) and "(exact)" in repr(found)


@pytest.mark.slow
def test_a_long_table_takes_few_passes(x64):
    table = returns(400_000)
    found = nj.solve(
        nj.problems.mean_deviation(table, 0.3), EQUAL, KEY, 10**6, constraint=SIMPLEX, tol=1e-8
    )
    assert found.status == nj.Status.CONVERGED and found.passes < 12
    covariance, x = np.cov(table.T, bias=True), np.asarray(found.params)
    gradient = 0.3 * covariance @ x / np.sqrt(x @ covariance @ x) - table.mean(0)
    assert gradient @ x - gradient.min() == pytest.approx(float(found.gap), abs=1e-15)


@pytest.mark.slow
def test_a_sorted_table_that_no_part_represents(x64):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300_000, 3))
    features[:299_000, 2] = 0
    targets = features @ TARGET + rng.normal(size=len(features))
    rows = nj.minibatch((features, targets), 8)
    found = nj.solve(
        [nj.level(lambda x, _, r: jnp.mean((r[0] @ x - r[1]) ** 2), rows)],
        START,
        KEY,
        100,
        tol=1e-10,
    )
    assert found.status == nj.Status.CONVERGED
    np.testing.assert_allclose(found.params, np.linalg.lstsq(features, targets)[0], atol=1e-7)


@pytest.mark.slow_but("box1")
@pytest.mark.parametrize("box", [None, nj.sets.Box(None, 0.8)])
def test_a_non_convex_problem_against_scipy(box, x64):
    levels = [
        nj.level(lambda x, *_: jnp.concatenate([10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]])),
        nj.level(lambda x, y, _: y @ y),
    ]
    found = nj.solve(levels, START, KEY, 100, constraint=box, tol=1e-9)
    bounds = [(None, 0.8 if box else None)] * 3
    expected = optimize.minimize(
        optimize.rosen, START, jac=optimize.rosen_der, bounds=bounds, tol=1e-14
    ).x
    assert found.status == nj.Status.CONVERGED
    np.testing.assert_allclose(found.params, expected, atol=1e-5)


@pytest.mark.slow
def test_a_tolerance_beyond_float32_is_reported_as_missed():
    found = nj.solve(
        nj.problems.mean_deviation(returns(), 0.3), EQUAL, KEY, 1000, constraint=SIMPLEX, tol=1e-14
    )
    assert found.status == nj.Status.NOT_CONVERGED and 1e-14 < found.stationarity < 1e-5
    assert "float64" in repr(found)


@pytest.mark.slow
def test_it_works_in_a_sweep(x64):
    def run(key, aversion):
        levels = nj.problems.mean_deviation(returns(), aversion)
        return nj.solve(levels, EQUAL, key, 500, constraint=SIMPLEX, tol=1e-8)

    grid = nj.sweep(run, KEY, 1, aversion=[0.1, 0.3, 1.0, 3.0])
    assert (grid.status == nj.Status.CONVERGED).all()
    np.testing.assert_allclose(
        grid.objective[:, 0], [conic(returns(), a)[1] for a in (0.1, 0.3, 1, 3)], atol=1e-9
    )


@pytest.mark.slow
def test_on_a_stream_the_status_is_true(optimised):
    def run(key, atol):
        found = nj.solve(bowl(), START, key, 30_000, atol=atol)
        return found.status, found.steps, jnp.sum((found.params - TARGET) ** 2) / 2

    status, steps, truth = nj.sweep(run, KEY, 16, atol=[1e-3, 1e-7])
    assert (status[0] == nj.Status.CONVERGED).all() and np.median(steps[0]) < 10_000
    assert (status[1] == nj.Status.NOT_CONVERGED).all() and (steps[1] == 30_000).all()
    assert (truth[0] <= 1e-3).all()


@pytest.mark.slow
def test_a_level_that_mixes_its_rows_gets_no_exact_certificate():
    rows = nj.minibatch(np.arange(100.0) / 30, 2)
    found = nj.solve(
        [nj.level(lambda x, _, r: jnp.var(x * r) - x, rows)], 0.0, KEY, 50_000, tol=0.1
    )
    assert found.status == nj.Status.CONVERGED and not found.exact
    assert found.params == pytest.approx(1 / np.var(np.arange(100) / 30), rel=0.1)
    assert found.samples > 2 * (found.steps + 16)  # The checks' draws are counted.


def test_a_start_at_the_optimum_has_converged():
    found = nj.solve(
        [nj.level(lambda x, *_: jnp.sum((x - TARGET) ** 2))],
        TARGET,
        jax.random.key(1),
        10,
        tol=1e-6,
    )
    assert found.status == nj.Status.CONVERGED
    np.testing.assert_array_equal(found.params, TARGET)


def test_raw_columns_in_float32_converge_alike_from_any_start():
    X, score, rng = raw_columns(5000, 6, 1)
    y = rng.poisson(np.exp(score / 2))
    loss = lambda x, _, r: jnp.mean(jnp.exp(r[0] @ x) - r[1] * (r[0] @ x))  # noqa: E731
    best = sm.Poisson(y, X).fit(disp=0).params
    for far in 0, 3:
        start = far / np.abs(X).max(0)
        levels = [nj.level(loss, nj.minibatch((X, y), 8))]
        found = nj.solve(levels, start, KEY, 2000, tol=1e-4, method=nj.linasa(0.1, 1e22))
        move = X @ (np.asarray(found.params, float) - best)
        assert found.status == nj.Status.CONVERGED and found.settled
        assert np.mean(np.exp(X @ best) * move**2) / 2 < 1e-7


@pytest.mark.slow_but("shape1")
@pytest.mark.parametrize("shape", [(30, 100), (60, 400)])
def test_few_rows_and_many_parameters(shape):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    best = X.T @ np.linalg.solve(X @ X.T + 0.1 * len(X) * np.eye(len(X)), y)
    loss = lambda x, _, r: jnp.mean((r[0] @ x - r[1]) ** 2) + 0.1 * x @ x  # noqa: E731
    found = nj.solve([nj.level(loss, nj.minibatch((X, y), 4))], 0 * best, KEY, 500, tol=1e-4)
    assert found.status == nj.Status.CONVERGED
    np.testing.assert_allclose(found.params, best, atol=1e-3 * np.abs(best).max())


def test_a_sampled_test_allows_for_events_that_the_run_has_not_seen():
    def loss(x, _, u):
        return x**2 / 2 - x * 3000 * (u < 1 / 3000)

    def run(key):
        found = nj.solve([nj.level(loss, jax.random.uniform)], 0.0, key, 1500, atol=0.005, tol=0.01)
        return found.status, found.params

    status, x = np.transpose([jax.jit(run)(key) for key in jax.random.split(KEY, 20)])
    assert np.mean(np.abs(x) < 0.01) > 0.3  # These runs saw no event, and look perfect.
    assert np.all(np.abs(x[status == nj.Status.CONVERGED] - 1) < 0.2)


@pytest.mark.slow
def test_a_large_model_in_raw_units_is_finished_in_a_box_and_not_vouched_for_in_a_ball():
    X, score, rng = raw_columns(1000, 260, 1)
    y, lower = score + rng.normal(size=len(X)), np.r_[-np.inf, np.zeros(259)]
    sizes = np.abs(X).max(0)
    least = 2 * optimize.lsq_linear(X / sizes, y, (lower, np.inf), "bvls").cost / len(X)
    levels = [nj.level(lambda x, _, r: jnp.mean((r[0] @ x - r[1]) ** 2), nj.minibatch((X, y), 8))]
    found = nj.solve(levels, np.zeros(260), KEY, 500, constraint=nj.sets.Box(lower), tol=1e-3)
    truth = np.mean((X @ np.asarray(found.params, float) - y) ** 2) - least
    assert found.status == nj.Status.CONVERGED and truth < 1e-4

    # A ball has one scale for all the entries, so spectral steps see only the largest columns.
    found = nj.solve(levels, np.zeros(260), KEY, 500, constraint=nj.sets.L2Ball(100), tol=0.01)
    assert found.objective > least and found.status == nj.Status.NOT_CONVERGED and not found.settled
