"""Standard errors, against statsmodels, linearmodels and simulation."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from linearmodels.iv import IV2SLS
from scipy import optimize

import nasajax as nj
from experiments.gauntlet import raw_columns
from tests.common import bowl, returns

ROWS = 2000


def glm(X, y, logistic):
    def loss(x, _, r):
        score = r[0] @ x
        return jnp.mean(
            logistic * jnp.logaddexp(0, score)
            + (1 - logistic) * jnp.exp((1 - logistic) * score)
            - r[1] * score
        )

    return [nj.level(loss, nj.minibatch((X, y), 8))]


def labelled(seed, logistic):
    X, score, rng = raw_columns(ROWS, 5, seed)
    y = score + rng.logistic(size=ROWS) > 1 if logistic else rng.poisson(np.exp(score / 2)) * 2
    return X.astype(np.float32).astype(float), 1.0 * y


@hypothesis.settings(max_examples=12)
@hypothesis.given(st.integers(0, 10**6), st.sampled_from([0.0, 1.0]))
def test_raw_columns_agree_with_hc0(seed, logistic):
    X, y = labelled(seed, logistic)
    family = sm.families.Binomial() if logistic else sm.families.Poisson()
    fit = sm.GLM(y, X, family).fit(cov_type="HC0")
    levels, near = glm(X, y, jnp.float32(logistic)), 1.01 * fit.params
    np.testing.assert_allclose(nj.standard_errors(levels, near), fit.bse, rtol=0.01)
    scales = np.outer(fit.bse, fit.bse)
    np.testing.assert_allclose(
        nj.covariance(levels, near) / scales, fit.cov_params() / scales, atol=0.02
    )


def test_collinear_columns_and_separated_classes_are_named():
    X, y = labelled(0, True)
    kept = sm.Logit(y, X[:, :4]).fit(cov_type="HC0", disp=0)
    levels = glm(np.c_[X[:, :4], 4 * X[:, 3]], y, jnp.float32(1))
    with pytest.warns(RuntimeWarning, match=r"identify params\[3\], params\[4\]\."):
        errors = nj.standard_errors(levels, np.append(kept.params, 0))
    np.testing.assert_allclose(errors, [*kept.bse[:3], np.inf, np.inf], rtol=0.01)

    levels = glm(np.c_[X[:, :4], y * (np.arange(ROWS) < 200)], y, jnp.float32(1))
    with pytest.warns(RuntimeWarning, match=r"identify params\[4\]\."):
        errors = nj.standard_errors(levels, np.append(kept.params, 5))
    assert np.isinf(errors).tolist() == [False] * 4 + [True]


def test_instrumental_regression_agrees_with_linearmodels():
    rng = np.random.default_rng(0)
    Z, hidden = np.c_[np.ones(ROWS), rng.normal(size=(ROWS, 3))], rng.normal(size=ROWS)
    X = np.c_[np.ones(ROWS), 100 * (Z @ [5, 1, 0.5, 0.2] + hidden)]
    y = X @ [1, 0.02] + hidden + rng.normal(size=ROWS) * (1 + np.abs(Z[:, 1]))
    fit = IV2SLS(y, X[:, :1], X[:, 1:], Z[:, 1:]).fit(cov_type="robust")
    weight = np.linalg.inv(Z.T @ Z / ROWS)

    def moments(x, _, r):
        return r[2].T @ (r[1] - x["intercept"] - x["slope"] * r[0][:, 1]) / len(r[1])

    levels = [
        nj.level(moments, nj.minibatch((X, y, Z), 8)),
        nj.level(lambda x, m, _: m @ weight @ m),
    ]
    errors = nj.standard_errors(levels, {"intercept": 0.0, "slope": 0.0})
    np.testing.assert_allclose([errors["intercept"], errors["slope"]], fit.std_errors, rtol=0.01)


def test_mean_deviation_weights_vary_between_tables_as_much_as_it_says():
    def weights(table):
        mean, covariance = 100 * table.mean(0), np.cov(100 * table.T, bias=True)
        limits = {
            "bounds": [(0, 1)] * 5,
            "constraints": {"type": "eq", "fun": lambda x: sum(x) - 1},
        }
        return optimize.minimize(
            lambda x: np.sqrt(x @ covariance @ x) - mean @ x, np.full(5, 0.2), tol=1e-10, **limits
        ).x

    tables = [returns(ROWS, seed=seed) - [0, 0, 0, 0, 0.01] for seed in range(400)]
    fits = np.array([weights(table) for table in tables])
    errors = [
        nj.standard_errors(nj.problems.mean_deviation(table, 1.0), x, nj.sets.Simplex())
        for table, x in zip(tables[:10], fits, strict=False)
    ]
    np.testing.assert_allclose(np.mean(errors, 0), fits.std(0), rtol=0.1, atol=1e-9)
    assert not np.any(np.array(errors)[:, 4])


def test_it_refuses_levels_that_have_no_table():
    with pytest.raises(ValueError, match=r"levels\[0\].*confidence="):
        nj.standard_errors(bowl(), np.zeros(3))
    with pytest.raises(ValueError, match="no population"):
        nj.standard_errors([nj.level(lambda x, *_: x @ x)], jax.numpy.zeros(3))
