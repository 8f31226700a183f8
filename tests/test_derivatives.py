"""Derivatives of the answer, against closed forms and differences of exact solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize

import nasajax as nj
from experiments.gauntlet import raw_columns
from tests.common import FIXED, KEY, START, TARGET, bowl, returns

X, SCORE, RNG = raw_columns(1000, 4, 0)
X = X.astype(np.float32).astype(float)
Y = SCORE + RNG.normal(size=len(X))
SIZES, TABLE = X.std(0) + np.eye(4)[0], returns(2000)


def differences(fn, at):
    return (fn(at * 1.001) - fn(at * 0.999)) / (0.002 * at)


def both(found):
    return jnp.append(found.params, found.objective)


def ridge(strength, shift, steps=500):
    def loss(x, _, r):
        residual = r[0] @ x - r[1] - shift * r[0][:, 1] / SIZES[1]
        return jnp.mean(residual**2) + strength * jnp.sum((SIZES * x) ** 2)

    levels = [nj.level(loss, nj.minibatch((X, Y), 8))]
    return both(nj.solve(levels, np.zeros(4), KEY, steps, record=None))


def exact_ridge(strength, shift):
    y = Y + shift * X[:, 1] / SIZES[1]
    x = np.linalg.solve(X.T @ X / len(X) + strength * np.diag(SIZES**2), X.T @ y / len(X))
    return np.append(x, np.mean((X @ x - y) ** 2) + strength * np.sum((SIZES * x) ** 2))


def exact_portfolio(aversion, cap):
    mean, covariance = 100 * TABLE.mean(0), np.cov(100 * TABLE.T, bias=True)

    def objective(x):
        deviation = np.sqrt(x @ covariance @ x)
        return aversion * deviation - mean @ x, aversion * covariance @ x / deviation - mean

    limits = {"bounds": [(0, cap)] * 5, "constraints": {"type": "eq", "fun": lambda x: x.sum() - 1}}
    found = optimize.minimize(objective, np.full(5, 0.2), jac=True, tol=1e-16, **limits)
    return np.append(found.x, found.fun / 100)


@pytest.mark.slow_but("jacfwd")
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_ridge_in_raw_units(jacobian):
    found = jacobian(ridge, (0, 1))(0.1, 0.5)
    np.testing.assert_allclose(found[0], differences(lambda a: exact_ridge(a, 0.5), 0.1), 0.01)
    np.testing.assert_allclose(found[1], differences(lambda a: exact_ridge(0.1, a), 0.5), 0.01)


@pytest.mark.slow
def test_a_portfolio_in_its_aversion_and_its_cap():
    def solved(aversion, cap):
        levels, region = nj.problems.mean_deviation(TABLE, aversion), nj.sets.Budget(0, cap)
        return both(nj.solve(levels, np.full(5, 0.2), KEY, 500, constraint=region, record=None))

    # With two weights at zero; with those and one at the cap; and with one at the cap.
    for aversion, cap in (0.03, 0.9), (0.03, 0.5), (0.3, 0.3):
        expected = (
            differences(lambda a, cap=cap: exact_portfolio(a, cap), aversion),
            differences(lambda c, a=aversion: exact_portfolio(a, c), cap),
        )
        for ours, exact in zip(jax.jacrev(solved, (0, 1))(aversion, cap), expected, strict=True):
            np.testing.assert_allclose(ours[:-1], exact[:-1], 0.02, 1e-3)
            np.testing.assert_allclose(ours[-1], exact[-1], 0.01, 1e-8)


@pytest.mark.slow
def test_the_value_in_the_radius_of_a_ball_is_the_multiplier():
    def solved(radius):
        levels = [
            nj.level(lambda x, _, r: jnp.mean((r[0] @ x - r[1]) ** 2), nj.minibatch((X, Y), 8))
        ]
        return nj.solve(levels, np.zeros(4), KEY, 500, constraint=nj.sets.L2Ball(radius)).objective

    x = np.linalg.solve(X.T @ X / len(X) + 0.01 * np.eye(4), X.T @ Y / len(X))
    radius = np.linalg.norm(x)
    assert jax.grad(solved)(radius) == pytest.approx(-2 * 0.01 * radius, rel=0.02)


@pytest.mark.slow
def test_the_value_in_the_radius_of_a_set_that_has_only_an_oracle():
    def solved(radius):
        ball = nj.sets.LpBall(2.0001, radius)
        return nj.solve(bowl(sigma=0.1), START, KEY, 5000, constraint=ball).objective

    assert jax.grad(solved)(1.0) == pytest.approx(1 - np.linalg.norm(TARGET), rel=0.01)


def test_memory_does_not_grow_with_the_steps():
    def residuals(steps):
        pullback = jax.eval_shape(lambda a: jax.vjp(lambda a: ridge(a, 0.5, steps), a)[1], 0.1)
        return sum(leaf.size for leaf in jax.tree.leaves(pullback))

    assert 0 < residuals(10**8) <= residuals(10**4)


def test_the_answer_depends_on_neither_the_start_nor_the_settings():
    def solved(start, beta):
        return nj.solve(bowl(), start, KEY, 100, method=nj.linasa(0.05, beta)).params.sum()

    assert not any(np.any(g) for g in jax.grad(solved, (0, 1))(START, 2.0))


def test_where_there_is_no_derivative_it_says_why():
    def chained(a):
        chain = nj.markov(lambda state, x, key: (state, jax.random.normal(key)), 0.0)
        return nj.solve([nj.level(lambda x, _, s: (x - a - s) ** 2, chain)], 0.0, KEY, 10).params

    def large(a):
        levels = [nj.level(lambda x, *_: jnp.sum((x - a) ** 2))]
        return nj.solve(levels, np.zeros(2000), KEY, 10, optimizer=optax.sgd(0.1)).params[0]

    def smooth(a):
        return nj.solve(bowl(a * TARGET), START, KEY, 10, method=FIXED).params[0]

    cases = {"Markov": chained, "1,024 parameters": large, "first derivatives": jax.grad(smooth)}
    for reason, fn in cases.items():
        with pytest.raises(TypeError, match=reason):
            jax.eval_shape(jax.grad(fn), 1.0)


def test_parameters_that_f_does_not_fix_are_named():
    def solved(a):
        levels = [nj.level(lambda x, *_: (x[0] - a) ** 2 + (x[1] + x[2] - a) ** 2)]
        return nj.solve(levels, START, KEY, 100, method=FIXED).params[0]

    with pytest.raises(ValueError, match=r"does not fix params\[1\], params\[2\]\."):
        jax.grad(solved)(1.0)
