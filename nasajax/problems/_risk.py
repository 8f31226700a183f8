"""Risk-averse portfolios."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nasajax import _inputs, _trees
from nasajax._trees import Scalar, Tree
from nasajax.levels import Level, level
from nasajax.samplers import minibatch


def mean_deviation(
    returns: Any, risk_aversion: Scalar, semi: bool = False, *, batch_size: int = 8
) -> list[Level]:
    """-mean + risk_aversion * deviation of the return `returns @ x`, with divisor n."""
    table = _inputs.array(returns, "returns", floating=True)
    risk_aversion = _inputs.non_negative(risk_aversion, "risk_aversion")
    rows = minibatch(table, batch_size)
    xp = jnp if _trees.traced(table) else np
    floor = 1e-8 * xp.mean(xp.var(xp.asarray(table), axis=0))

    def spread(x: jax.Array, mean: jax.Array, r: jax.Array) -> Tree:
        shortfall = mean - r @ x
        return mean, jnp.mean((jnp.maximum(shortfall, 0) if semi else shortfall) ** 2)

    return [
        level(lambda x, _, r: jnp.mean(r @ x), rows),
        level(spread, rows),
        level(lambda x, y, _: risk_aversion * jnp.sqrt(y[1]) - y[0], domain=lambda y: (y[0], jnp.maximum(y[1], floor))),
    ]
