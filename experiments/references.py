"""Exact portfolios by other means, for the experiments and the tests to compare with."""

import cvxpy as cp
import numpy as np


def objective(returns, weights, risk_aversion, semi=False):
    """Mean-deviation in float64. `weights` may have leading axes."""
    gains = np.asarray(weights, float) @ np.asarray(returns, float).T
    mean = gains.mean(-1)
    shortfall = mean[..., None] - gains
    shortfall = np.maximum(shortfall, 0) if semi else shortfall
    return risk_aversion * np.sqrt(np.mean(shortfall**2, -1)) - mean


def conic(returns, risk_aversion, risk="std", constraints=None, penalty=None, alpha=0.95):
    """Returns cvxpy's weights and optimal value. The default set is the simplex."""
    returns = np.asarray(returns, float)
    rows, unit = len(returns), returns.std()
    mean, x = returns.mean(0) / unit, cp.Variable(returns.shape[1])
    shortfall, threshold = (mean - returns / unit) @ x, cp.Variable()
    size = {
        "std": cp.norm2(shortfall) / rows**0.5,
        "semi": cp.norm2(cp.pos(shortfall)) / rows**0.5,
        "variance": unit * cp.sum_squares(shortfall) / rows,
        "cvar": threshold + cp.mean(cp.pos(shortfall - mean @ x - threshold)) / (1 - alpha),
    }[risk]
    goal = risk_aversion * size - mean @ x + (penalty(x) / unit if penalty else 0)
    limits = [cp.sum(x) == 1, *(constraints(x) if constraints else [x >= 0])]
    value = cp.Problem(cp.Minimize(goal), limits).solve(cp.CLARABEL)
    return x.value, value * unit


def _onto_simplex(v):
    ordered = np.sort(v)[::-1]
    return np.maximum(v - np.max((np.cumsum(ordered) - 1) / np.arange(1, v.size + 1)), 0)


def accelerated(returns, risk_aversion, semi=False, counts=None):
    """Yields the iterates of accelerated projected gradient in NumPy, in the dtype of `returns`.

    It has backtracking that may lengthen the step too, and adaptive restarts. A step costs two
    passes over the table. `counts` weighs the rows.
    """
    share = np.full(len(returns), 1.0) if counts is None else counts
    share = (share / share.sum()).astype(returns.dtype)
    mean = share @ returns

    def shortfalls(x):
        x = x.astype(returns.dtype)
        return mean @ x - returns @ x

    def value(x, shortfall):
        loss = np.maximum(shortfall, 0) if semi else shortfall
        deviation = float(np.sqrt(share @ loss**2))
        return risk_aversion * deviation - mean @ x, share * loss * (risk_aversion / deviation)

    x = y = np.full(returns.shape[1], 1 / returns.shape[1])
    at_x = at_y = shortfalls(x)
    momentum, step = 1.0, None
    while True:
        height, weights = value(y, at_y)
        gradient = (mean * (weights.sum() - 1) - weights @ returns).astype(float)
        step = 1.25 * step if step else 0.1 / np.linalg.norm(gradient - gradient.mean())
        slack = 8 * np.finfo(returns.dtype).eps * abs(height)
        while True:
            new = _onto_simplex(y - step * gradient)
            at_new, move = shortfalls(new), new - y
            if value(new, at_new)[0] <= height + gradient @ move + move @ move / (2 * step) + slack:
                break
            step /= 2
        momentum = 1.0 if move @ (new - x) < 0 else momentum
        following = (1 + np.sqrt(1 + 4 * momentum**2)) / 2
        push = float((momentum - 1) / following)
        y, at_y = new + push * (new - x), at_new + push * (at_new - at_x)
        x, at_x, momentum = new, at_new, following
        yield x
