import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import nasajax as nj
from experiments.references import conic, objective
from tests.common import KEY, returns

NAMES = ["AAPL", "BAC", "CVX", "KO", "MSFT"]
FRAME = pd.DataFrame(returns(), pd.date_range("2020-01-01", periods=500), NAMES)


@pytest.mark.slow_but("std-0.3")
@pytest.mark.parametrize(
    ("risk", "aversion"), [("std", 0.3), ("semi", 0.3), ("variance", 10), ("cvar", 0.2)]
)
def test_each_risk_matches_cvxpy(risk, aversion):
    found = nj.portfolio(FRAME, aversion, risk=risk)
    weights, value = conic(FRAME, aversion, risk)
    assert list(found.weights.index) == NAMES and found.solution.status == nj.Status.CONVERGED
    assert found.objective == pytest.approx(value, abs=1e-7 if risk == "cvar" else 1e-9)
    np.testing.assert_allclose(found.weights, weights, atol=5e-3 if risk == "cvar" else 1e-4)
    assert "converged" in repr(found) and "AAPL" in repr(found)


@pytest.mark.slow_but("cvar")
@pytest.mark.parametrize("risk", ["std", "cvar"])
def test_bounds_groups_and_turnover_match_cvxpy(risk):
    held = np.array([0.0, 0.45, 0.05, 0.2, 0.3])
    found = nj.portfolio(
        FRAME,
        0.3,
        risk=risk,
        lower={"MSFT": -0.1, "CVX": 0.1},
        upper=pd.Series({"BAC": 0.25}),
        groups={"tech": (["AAPL", "MSFT"], None, 0.35), "rest": (["CVX", "KO"], 0.42, 0.6)},
        holdings=dict(zip(NAMES[1:], held[1:], strict=True)),
        turnover_cost=2e-4,
    )
    floors = np.array([0, 0, 0.1, 0, -0.1])
    weights, value = conic(
        FRAME,
        0.3,
        risk,
        lambda x: [
            x >= floors,
            x[1] <= 0.25,
            x[0] + x[4] <= 0.35,
            cp.abs(x[2] + x[3] - 0.51) <= 0.09,
        ],
        lambda x: 2e-4 * cp.norm1(x - held),
    )
    assert found.objective == pytest.approx(value, abs=1e-7)
    np.testing.assert_allclose(found.weights, weights, atol=2e-3)
    assert found.turnover == pytest.approx(np.abs(weights - held).sum(), abs=5e-3)


@pytest.mark.slow
def test_a_high_cost_stops_all_trading():
    held = dict(zip(NAMES, [0.1, 0.2, 0.3, 0.4, 0], strict=True))
    found = nj.portfolio(FRAME, holdings=held, turnover_cost=0.1)
    np.testing.assert_allclose(found.weights, list(held.values()), atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("risk", ["std", "semi", "cvar"])
def test_a_riskless_column(risk):
    found = nj.portfolio(FRAME.assign(CASH=1e-4), risk=risk)
    assert found.weights["CASH"] == pytest.approx(1, abs=1e-3)
    assert found.objective == pytest.approx(-2e-4 if risk == "cvar" else -1e-4, abs=1e-6)


def test_a_riskless_column_by_sampling_alone():
    levels = nj.problems.mean_deviation(FRAME.assign(CASH=1e-4), 1.0)
    found = nj.solve(levels, np.full(6, 1 / 6), KEY, 5000, constraint=nj.sets.Simplex())
    assert found.params[-1] == pytest.approx(1, abs=2e-3)


def test_a_simulator_reaches_the_closed_form():
    mean, deviation = np.array([0.01, 0.02, 0.03]), np.array([0.1, 0.15, 0.2])
    found = nj.portfolio(
        lambda key: mean + deviation * jax.random.normal(key, (3,)),
        2.0,
        risk="variance",
        assets=list("abc"),
    )
    # Stationarity: mean - 4 variance x is one number for every asset.
    multiplier = (np.sum(mean / deviation**2) - 4) / np.sum(deviation**-2.0)
    np.testing.assert_allclose(found.weights, (mean - multiplier) / (4 * deviation**2), atol=0.02)
    assert list(found.weights.index) == ["a", "b", "c"]
    assert found.solution.samples == 20_016 * 16


def test_data_as_people_hold_it():
    clean = nj.portfolio(FRAME).weights.to_numpy()
    for held in (
        FRAME.to_numpy().tolist(),
        FRAME.astype("Float64"),
        FRAME.astype("float32"),
        jnp.asarray(FRAME),
    ):
        np.testing.assert_allclose(nj.portfolio(held).weights, clean, atol=1e-5)
    np.testing.assert_allclose(nj.portfolio(FRAME * 100).weights, clean, atol=1e-5)
    basis_points = (FRAME * 1e4).round().astype(int)
    np.testing.assert_allclose(nj.portfolio(basis_points).weights, clean, atol=1e-3)


def test_a_wandering_interest_rate_is_not_taken_for_a_price():
    rate = 1e-4 * (2 + np.sin(np.arange(500) / 50))
    assert len(nj.problems.mean_deviation(FRAME.assign(BILL=rate), 1.0)) == 3


def gap(frame):
    return frame.mask((frame.index == "2020-01-05")[:, None] & (frame.columns == "CVX"))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (gap(FRAME), {}, "nan at row 2020-01-05.*column 'CVX'"),
        (gap(FRAME.astype("Float64")), {}, "nan at row 2020-01-05.*column 'CVX'"),
        (100 * (1 + FRAME).cumprod(), {}, "'AAPL' looks like prices"),
        ((1 + FRAME).cumprod(), {}, "looks like prices"),
        (FRAME.assign(KO=50 * (1 + FRAME.KO).cumprod()), {}, "'KO' looks like prices"),
        (FRAME.reset_index(), {}, "column 'index' holds datetime"),
        (FRAME.iloc[:0], {}, "empty"),
        (FRAME.AAPL, {}, "no table"),
        ([[0.1, 0.2], [0.3]], {}, "ragged"),
        (FRAME.rename(columns={"KO": "BAC"}), {}, "'BAC' appears twice"),
        (FRAME, {"upper": {"APPL": 0.1}}, "upper names 'APPL'.*Did you mean 'AAPL'"),
        (FRAME, {"upper": {"KO": np.nan}}, r"upper\['KO'\] holds nan"),
        (FRAME, {"groups": {"oil": (["XOM"], 0, 1)}}, "group 'oil' names 'XOM'"),
        (FRAME, {"upper": 0.1}, "empty.*5 entries sum to between 0 and 0.5"),
        (FRAME, {"lower": {"KO": 0.5}, "upper": 0.4}, "'KO' has lower 0.5 above upper 0.4"),
        (FRAME, {"upper": 0.3, "groups": {"oil": (["CVX"], 0.5, 1)}}, "empty.*group 'oil'"),
        (FRAME, {"turnover_cost": 1e-3}, "needs holdings"),
        (FRAME, {"holdings": {"KO": 5000}}, "Pass weights"),
        (FRAME, {"risk": "var"}, "risk must be one of"),
        (FRAME, {"risk": "cvar", "alpha": 95}, "alpha must be between 0 and 1"),
        (FRAME, {"risk_aversion": -1}, "risk_aversion must be zero or more"),
    ],
)
def test_bad_input_is_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        nj.portfolio(table, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "risk"), [("ftse100_64", "std"), ("french49", "semi")])
def test_real_optima(optimised, data, name, risk):
    table = pd.read_csv(data / f"{name}.csv", index_col=0)
    start, simplex = np.full(table.shape[1], 1 / table.shape[1]), nj.sets.Simplex()
    for row in (
        pd.read_csv(data / "optima.csv").query("table == @name and risk == @risk").itertuples()
    ):

        def left(solution, row=row):
            value = objective(table, solution.params, row.risk_aversion, risk == "semi")
            return (value - row.optimum) / (row.equal_weights - row.optimum)

        levels = nj.problems.mean_deviation(table, row.risk_aversion, risk == "semi")
        assert left(nj.solve(levels, start, KEY, 200_000, constraint=simplex)) < 0.01
        with jax.enable_x64(True):
            levels = nj.problems.mean_deviation(table, row.risk_aversion, risk == "semi")
            exact = nj.solve(levels, start, KEY, 10_000, constraint=simplex, tol=1e-6)
        assert exact.status == nj.Status.CONVERGED and abs(left(exact)) < 1e-6
        assert 0 <= float(exact.objective) - row.optimum + 1e-12 <= float(exact.gap) + 2e-12
