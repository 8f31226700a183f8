"""Problems in raw units, each with a solver of its own in float64, to judge the defaults by.

The defaults' constants were fitted on `FITTED`. `HELD_OUT` was run once they were fixed. It showed
two faults, in `projection_free` and `rare_defaults`, and mending them raised a search's budget.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize

import nasajax as nj
from experiments.common import market


@dataclasses.dataclass
class Problem:
    """`stages(x, y, rows)` give a value for each row, which is averaged. `outer(x, y)` is exact."""

    table: tuple
    stages: list[Callable]
    start: np.ndarray
    design: np.ndarray | None = None  # Whitens the reference solver's coordinates.
    outer: Callable | None = None
    domain: Callable | None = None
    log: bool = False  # Whether the last stage is log E exp.
    constraint: Any = None
    limits: Callable | None = None  # The constraint for SciPy: x -> (equal to 0, at least 0).
    batch: int = 8

    def levels(self):
        rows = nj.minibatch(self.table, self.batch)

        def level(stage, log):
            def mean(values):
                return nj.log_mean_exp(values) if log else jnp.mean(values, 0)

            return nj.level(lambda x, y, r: jax.tree.map(mean, stage(x, y, r)), rows, log=log)

        levels = [level(stage, self.log and stage is self.stages[-1]) for stage in self.stages]
        if self.outer is not None:
            levels.append(nj.level(lambda x, y, _: self.outer(x, y), domain=self.domain))
        return levels

    def steps(self, rows):
        return rows // (self.batch * len(self.stages)) - 16

    def objective(self, x, weights):
        y = None
        for stage in self.stages:
            values = stage(x, y, self.table)
            if self.log and stage is self.stages[-1]:
                y = jax.nn.logsumexp(values, b=weights)
            else:
                y = jax.tree.map(lambda v: jnp.tensordot(weights, v, 1), values)
        y = y if self.outer is None else self.outer(x, y)
        return y + getattr(self.constraint, "strength", 0) * jnp.abs(x).sum()

    @functools.cached_property
    def _slope(self):
        return jax.jit(jax.value_and_grad(self.objective))

    @property
    def uniform(self):
        return np.full(len(self.table[0]), 1 / len(self.table[0]))

    def fit(self, weights, start):
        """The minimum for these weights of the rows, by SciPy."""
        basis = np.eye(len(start))
        if self.design is not None:
            sizes = np.sqrt(np.mean(self.design**2, 0))
            _, values, vectors = np.linalg.svd(self.design / sizes, full_matrices=False)
            keep = values > 1e-7 * values[0]
            basis = (vectors[keep].T / values[keep]) / sizes[:, None] * len(self.design) ** 0.5
        with jax.enable_x64(True):
            unit = abs(float(self._slope(start, weights)[0])) or 1

            def fun(u):
                value, gradient = self._slope(start + basis @ u, weights)
                return float(value) / unit, np.asarray(gradient) @ basis / unit

            options = {"method": "BFGS", "options": {"gtol": 1e-9}}
            if self.limits is not None:
                sides = [
                    {"type": kind, "fun": lambda u, i=i: self.limits(start + basis @ u)[i]}
                    for i, kind in enumerate(("eq", "ineq"))
                    if np.size(self.limits(start)[i])
                ]
                options = {"constraints": sides, "options": {"ftol": 1e-14, "maxiter": 1000}}
            found = optimize.minimize(fun, np.zeros(basis.shape[1]), jac=True, **options)
        return start + basis @ found.x

    @functools.cached_property
    def optimum(self):
        x = np.asarray(self.start, float)
        for _ in range(3):  # Each takes its unit of F from the last.
            x = self.fit(self.uniform, x)
        return x

    def excess(self, points):
        """F - min F at each point. A failed run's is infinite."""
        with jax.enable_x64(True):
            values = [self._slope(np.asarray(x, float), self.uniform)[0] for x in points]
            gaps = np.array(values) - np.array(self._slope(self.optimum, self.uniform)[0])
        return np.where(np.isfinite(gaps), np.abs(gaps), np.inf)

    def exact_fits(self, rows, count):
        draws = np.random.default_rng(0).multinomial(rows, self.uniform, count)
        return [self.fit(weights / rows, self.optimum) for weights in draws]


class Lasso(Problem):
    def fit(self, weights, start):
        (X, y), x = self.table, cp.Variable(len(start))
        Q, R = np.linalg.qr(X * np.sqrt(weights)[:, None])
        residual = R @ x - Q.T @ (y * np.sqrt(weights))
        loss = cp.sum_squares(residual) + float(self.constraint.strength) * cp.norm1(x)
        cp.Problem(cp.Minimize(loss)).solve(cp.CLARABEL)
        return x.value


def raw_columns(rows, columns, seed):
    """An intercept, and correlated, skewed columns of many sizes, most of them far from zero.

    It returns a score that depends on them too.
    """
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, columns - 1)) + rng.normal(size=(rows, 2)) @ rng.normal(
        0, 0.7, (2, columns - 1)
    )
    z[:, ::3] = np.exp(z[:, ::3] / 2)
    z = (z - z.mean(0)) / z.std(0)
    offsets, sizes = 10 ** rng.uniform(-1, 2, columns - 1), 10 ** rng.uniform(-2, 4, columns - 1)
    score = z @ rng.normal(size=columns - 1)
    return np.c_[np.ones(rows), (z + offsets) * sizes], score / score.std(), rng


class Tables:
    """The public tables, if there is a folder of them, or else generated ones of their shapes."""

    def __init__(self, folder=None):
        self.folder = folder

    def _labelled(self, name):
        table = pd.read_csv(self.folder / f"{name}.csv").to_numpy(float)
        return np.c_[np.ones(len(table)), table[:, :-1]], table[:, -1]

    def wine(self):
        if self.folder:
            return self._labelled("wine_white")
        X, score, rng = raw_columns(4898, 12, 1)
        return X, np.round(6 + score / 2 + 0.7 * rng.normal(size=len(X)))

    def credit(self):
        if self.folder:
            return self._labelled("credit_default")
        X, score, rng = raw_columns(30_000, 24, 2)
        return X, 1.0 * (score + rng.logistic(size=len(X)) > 1.5)

    def returns(self, name, assets):
        if self.folder:
            return pd.read_csv(self.folder / f"{name}.csv", index_col=0).to_numpy()
        return market(5000, assets, dtype=float)


def squared(x, _, r):
    return (r[0] @ x - r[1]) ** 2


def logistic(x, _, r):
    return jnp.logaddexp(0, r[0] @ x) - r[1] * (r[0] @ x)


def poisson(x, _, r):
    return jnp.exp(r[0] @ x) - r[1] * (r[0] @ x)


def regression(table, stages, **options):
    options = {"start": np.zeros(table[0].shape[1]), "design": table[0]} | options
    return Problem(table, stages, **options)


def with_deviation(loss, weight, semi=False):
    """The stages and the outer level of mean + weight * deviation."""

    def spread(x, mean, r):
        above = loss(x, None, r) - mean
        return mean + 0 * above, (jnp.maximum(above, 0) if semi else above) ** 2

    return {
        "stages": [loss, spread],
        "outer": lambda x, y: y[0] + weight * jnp.sqrt(y[1]),
        "domain": lambda y: (y[0], jnp.maximum(y[1], 1e-14)),
    }


def counts(seed, columns):
    X, score, rng = raw_columns(20_000, columns, seed)
    return X, 1.0 * rng.poisson(np.exp(0.5 + score / 2))


def portfolio(returns, aversion, cap=1.0, semi=False, wrap=lambda region: region):
    size = returns.shape[1]
    return Problem(
        (returns,),
        start=np.full(size, 1 / size),
        constraint=wrap(nj.sets.Simplex() if cap == 1 else nj.sets.Budget(0, cap)),
        limits=lambda x: ([x.sum() - 1], np.r_[x, cap - x]),
        **with_deviation(lambda x, _, r: -r[0] @ x, aversion, semi),
    )


def moments(strength, seed):
    """Instrumental regression: the squared mean of the instruments times the residual."""
    rng = np.random.default_rng(seed)
    z, hidden = rng.normal(size=(40_000, 4)), rng.normal(size=40_000)
    treated = z @ rng.uniform(0.5, 1, (4, 2)) * [1, 0] + strength * z[:, :2] + hidden[:, None]
    X = np.c_[np.ones(len(z)), (treated + rng.normal(size=treated.shape) + [20, 3]) * [300, 0.01]]
    y = X @ [1, 0.003, 50] + hidden + rng.normal(size=len(z))
    return regression(
        (X, y, np.c_[np.ones(len(z)), z]),
        [lambda x, _, r: r[2] * (r[0] @ x - r[1])[:, None]],
        outer=lambda x, y: y @ y,
    )


def rotated(size, condition, seed):
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.normal(size=(size, size)))[0]
    z = rng.normal(size=(20_000, size))
    X = z * np.geomspace(1, condition**-0.5, size) @ turn
    return regression(
        (X, z @ rng.normal(size=size) / size**0.5 + rng.normal(size=len(z))), [squared]
    )


def chain(depth, seed):
    """Each level bends the mean of the last, with noise of its own."""
    X, score, rng = raw_columns(20_000, 4, seed)
    marks = np.c_[np.ones(len(X)), (X[:, 1:] - X[:, 1:].mean(0)) / X[:, 1:].std(0)]
    table = X, score + rng.normal(size=len(X)), marks, rng.normal(size=(len(X), 4))

    def bend(x, y, r):
        return y + jnp.sin(jnp.roll(y, 1)) / 4 * (1 + r[3]) + 0.3 * r[3][:, ::-1]

    stages = [lambda x, _, r: r[2] * (r[0] @ x - r[1])[:, None], *[bend] * (depth - 2)]
    return regression(table, stages, outer=lambda x, y: jnp.sum(jnp.logaddexp(2 * y, -y)))


def wine_rmse(tables):
    root = {"outer": lambda x, y: jnp.sqrt(y), "domain": lambda y: jnp.maximum(y, 1e-6)}
    return regression(tables.wine(), [squared], **root)


def credit_logistic(tables):
    return regression(tables.credit(), [logistic])


def poisson_deviation(tables):
    return regression(counts(3, 8), **with_deviation(poisson, 0.3))


def strong_instruments(tables):
    return moments(1.0, 4)


def capped_portfolio(tables):
    return portfolio(tables.returns("sp500_20", 20), 0.5, cap=0.1)


def cash_column(tables):
    returns = tables.returns("sp500_20", 20)[:, :10]
    cash = np.random.default_rng(5).normal(1e-4, [1e-5, 3e-5], (len(returns), 2))
    return portfolio(np.c_[returns, cash], 1.0)


def rare_losses(tables):
    X, score, rng = raw_columns(100_000, 4, 6)
    return regression((X, (rng.random(len(X)) < 1e-3) * 1e3 * np.exp(score / 4)), [squared])


def collinear(tables):
    X, score, rng = raw_columns(20_000, 6, 7)
    X = np.c_[X, np.eye(3)[rng.integers(3, size=len(X))], X[:, 2]]
    return regression((X, score + X[:, 6] + rng.normal(size=len(X))), [squared])


def wine_nonnegative(tables):
    X, y = tables.wine()
    lower, sizes = np.r_[-np.inf, np.zeros(11)], X.std(0)[1:]
    limits = {"constraint": nj.sets.Box(lower), "limits": lambda x: ([], x[1:] * sizes)}
    return regression((X, y), [squared], **limits)


def wine_lasso(tables):
    return Lasso(tables.wine(), [squared], np.zeros(12), constraint=nj.penalties.L1(1e-3))


def quantile(tables):
    X, score, rng = raw_columns(40_000, 6, 8)

    def pinball(x, _, r):
        return jnp.maximum(0.9 * (r[1] - r[0] @ x), -0.1 * (r[1] - r[0] @ x))

    return regression((X, 100 * (score + rng.normal(size=len(X)))), [pinball])


def depth_4(tables):
    return chain(4, 9)


def credit_entropic(tables):
    stage = [lambda x, y, r: logistic(x, y, r) / 2]
    return regression(tables.credit(), stage, log=True, outer=lambda x, y: 2 * y)


def wine_semideviation(tables):
    return regression(tables.wine(), **with_deviation(squared, 0.5, semi=True))


def poisson_far_start(tables):
    X, y = counts(10, 10)
    return regression((X, y), [poisson], start=3 / np.abs(X).max(0))


def weak_instrument(tables):
    return moments(0.03, 11)


def unconstrained_portfolio(tables):
    returns = tables.returns("ftse100_64", 64)
    stages = with_deviation(lambda x, _, r: -r[0] @ x, 1)["stages"]
    return regression((returns,), stages, outer=lambda x, y: y[0] + 2 * y[1])


def projection_free(tables):
    return portfolio(tables.returns("french49", 49), 0.5, semi=True, wrap=nj.icg)


def condition_1e8(tables):
    return rotated(30, 1e8, 12)


def rare_defaults(tables):
    X, score, rng = raw_columns(100_000, 8, 13)
    return regression((X, 1.0 * (score + rng.logistic(size=len(X)) > 7)), [logistic])


def ridge_ball(tables):
    X, y = tables.wine()
    limits = {"constraint": nj.sets.L2Ball(3.0), "limits": lambda x: ([], [9 - x @ x])}
    return regression((X, y), [squared], **limits)


def logistic_cvar(tables):
    X, score, rng = raw_columns(40_000, 6, 14)
    X, y = np.c_[X, np.zeros(len(X))], 1.0 * (4 * score + rng.logistic(size=len(X)) > 0)

    def tail(x, y, r):
        return x[-1] + 2 * jnp.maximum(logistic(x, y, r) - x[-1], 0)

    return regression((X, y), [tail], design=np.c_[X[:, :-1], rng.normal(size=len(X))])


def columns_150(tables):
    X, score, rng = raw_columns(30_000, 150, 15)
    return regression((X, score + rng.normal(size=len(X))), [squared], batch=16)


def depth_8(tables):
    return chain(8, 16)


FITTED = (
    wine_rmse,
    credit_logistic,
    poisson_deviation,
    strong_instruments,
    capped_portfolio,
    cash_column,
    rare_losses,
    collinear,
    wine_nonnegative,
    wine_lasso,
    quantile,
    depth_4,
)
HELD_OUT = (
    credit_entropic,
    wine_semideviation,
    poisson_far_start,
    weak_instrument,
    unconstrained_portfolio,
    projection_free,
    condition_1e8,
    rare_defaults,
    ridge_ball,
    logistic_cvar,
    columns_150,
    depth_8,
)
