"""Kinks: in a level, and in a penalty."""

import cvxpy as cp
import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis.extra.numpy import arrays
from scipy.optimize import linprog
from sklearn.linear_model import Lasso

import nasajax as nj
from tests.common import KEY, START, bowl, returns

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 6))
Y = X[:, :2] @ [1.0, -2.0] + 3 + RNG.normal(size=300) / 2
GROUPS = list("aabbcc")


def test_first_order_semideviation_reaches_the_linear_programs_optimum():
    table = returns(200)
    mean, rows = table.mean(0), len(table)
    program = linprog(
        np.r_[-mean, np.full(rows, 1 / rows)],
        np.c_[mean - table, -np.eye(rows)],
        np.zeros(rows),
        [np.r_[np.ones(5), np.zeros(rows)]],
        [1],
    )
    levels, start = nj.problems.mean_deviation(table, 1.0, semi=True, order=1), np.full(5, 0.2)
    found = nj.solve(levels, start, KEY, 100_000, constraint=nj.sets.Simplex())
    first, last = (
        np.maximum((mean - table) @ x, 0).mean() - mean @ x for x in (start, found.params)
    )
    assert last - program.fun < 0.002 * (first - program.fun)


@pytest.mark.parametrize("penalty", [nj.penalties.L1(0.7), nj.penalties.Group(0.7, GROUPS)])
def test_a_shrunk_point_is_the_proximal_minimiser(penalty):
    bound = penalty.bind(jnp.zeros(6))
    points = arrays(np.float32, (2, 6), elements=st.integers(-8, 8).map(lambda n: n / 4))

    @hypothesis.given(points)
    def check(pair):
        x, nudge = jnp.asarray(pair)
        u = bound.prox(x, 0.5)
        best, other = (
            0.5 * bound.penalty(p) + jnp.sum((p - x) ** 2) / 2 for p in (u, u + nudge / 20)
        )
        assert best <= other + 1e-6

    check()


def regression():
    def residuals(x, _, rows):
        return jnp.mean((rows[0] @ x["w"] + x["b"] - rows[1]) ** 2)

    return [nj.level(residuals, nj.minibatch((X, Y), 4))], {"w": np.ones(6), "b": 0.0}


@pytest.mark.parametrize("method", [None, nj.scsc(0.01, 2.0)])
def test_the_lasso_has_scikit_learns_answer_and_exact_zeros(method):
    constraint = {"w": nj.penalties.L1(0.4), "b": None}
    found = nj.solve(*regression(), KEY, 20_000, method=method, constraint=constraint)
    lasso = Lasso(0.2).fit(X, Y)
    np.testing.assert_allclose(found.params["w"], lasso.coef_, atol=0.02)
    assert (found.params["w"][2:] == 0).all()
    value = np.mean((lasso.predict(X) - Y) ** 2) + 0.4 * np.abs(lasso.coef_).sum()
    assert found.objective == pytest.approx(value, rel=0.03)


@pytest.mark.slow
def test_a_group_penalty_is_finished_to_cvxpys_optimum(x64):
    w, b = cp.Variable(6), cp.Variable()
    norms = sum(cp.norm2(w[i : i + 2]) for i in (0, 2, 4))
    value = cp.Problem(cp.Minimize(cp.sum_squares(X @ w + b - Y) / 300 + 0.4 * norms)).solve()
    levels, start = regression()
    constraint = {"w": nj.penalties.Group(0.4, GROUPS), "b": None}
    found = nj.solve(levels, start, KEY, 5000, constraint=constraint, tol=1e-8)
    assert found.status == nj.Status.CONVERGED and (found.params["w"][2:] == 0).all()
    assert found.objective == pytest.approx(value, rel=1e-7)


def test_bad_penalties_are_named():
    with pytest.raises(ValueError, match="zero or more"):
        nj.penalties.L1(-1)
    with pytest.raises(ValueError, match="does not fit"):
        nj.solve(bowl(), START, KEY, 1, constraint=nj.penalties.Group(1, GROUPS))
    with pytest.raises(ValueError, match="a penalty needs"):
        nj.solve(bowl(), START, KEY, 1, constraint=nj.penalties.L1(1), optimizer=optax.adam(1))
