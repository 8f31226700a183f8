"""Cox's model against statsmodels. `make lifelines` compares it with lifelines too."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

import nasajax as nj
from tests.common import KEY


def linear(x, rows):
    return rows @ x


def patients(count, units=1.0):
    """Follow-up in whole months, so that most events are tied."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 2))
    lives, ends = rng.exponential(6, (2, count)) / [np.exp(X @ [0.8, -0.5]), np.full(count, 0.5)]
    return X * [units, 1], np.ceil(np.minimum(lives, ends)), lives < ends


@hypothesis.given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=8, max_size=8))
@hypothesis.settings(max_examples=8)
def test_the_metric_is_efrons_partial_likelihood(rows):
    time, event = map(np.array, zip(*rows, strict=True))
    hypothesis.assume(event.any())
    X, x = patients(8)[0], np.array([1.0, -2.0])
    exact = -PHReg(time, X, event, ties="efron").loglike(x) / event.sum()
    assert nj.metrics.cox(X @ x, time, event) == pytest.approx(exact, rel=1e-4, abs=1e-6)


def test_the_levels_are_that_objective_with_its_gradient():
    X, time, event = patients(40)
    model, x = PHReg(time, X, event, ties="efron"), np.array([0.2, 0.3])
    found = nj.diagnose(nj.problems.cox(linear, X, time, event), x, draws=8000)
    assert found.objective == pytest.approx(-model.loglike(x) / event.sum(), abs=0.01)
    np.testing.assert_allclose(found.gradient, -model.score(x) / event.sum(), atol=0.012)


@pytest.mark.slow
@pytest.mark.reviewed
def test_the_fit_in_raw_units_from_a_poor_start(optimised):
    X, time, event = patients(3000, units=1e4)
    exact = PHReg(time, X, event, ties="efron").fit()
    levels = nj.problems.cox(linear, pd.DataFrame(X), pd.to_timedelta(time, "D"), list(event))
    found = nj.solve(levels, np.array([-3e-4, 3.0]), KEY, 20_000)
    assert (np.abs(found.params - exact.params) < exact.bse / 2).all()


def test_close_times_stay_apart():
    scores, event = np.array([2.0, 0.0, 1.0]), [1, 1, 1]
    assert nj.metrics.cox(scores, 1e9 + np.arange(3), event) == nj.metrics.cox(
        scores, [1, 2, 3], event
    )


@pytest.mark.parametrize(
    ("time", "event", "message"),
    [
        ([1, 2, 3], [1, 2, 1], "0 and 1"),
        ([1, 2, 3], [0, 0, 0], "at least one event"),
        ([1, np.nan, 3], [1, 0, 1], "time holds nan"),
        ([1, 2], [1, 0, 1], "each of the 3 rows"),
    ],
)
def test_bad_data_are_named(time, event, message):
    with pytest.raises(ValueError, match=message):
        nj.problems.cox(linear, np.ones((3, 2)), time, event)
