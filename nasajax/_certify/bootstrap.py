"""Confidence intervals by an online multiplier bootstrap, where the sandwich cannot be formed.

Copies of the run see its samples, but weigh each step's news by 1 ± JITTER. The copies come in
pairs with opposite signs. Half a pair's difference is then a draw of the run's own error, scaled
by JITTER; and a pair's mean shows the bias that extra noise causes, scaled by JITTER². Neither
needs a Hessian, and both take in the noise of the inner levels, at any depth.
"""

import jax
import jax.numpy as jnp

from nasajax._jax.trees import Flag, Scalar, Tree

PAIRS = 6
JITTER = 0.5


def jitter(copy: jax.Array, word: jax.Array) -> jax.Array:
    """What this copy multiplies a step's news by. Each pair reads one bit of the random word."""
    copy = copy.astype(jnp.uint32)
    return jnp.where(((word >> (copy // 2)) ^ copy) & 1, 1 + JITTER, 1 - JITTER)


def interval(answer: Tree, copies: Tree, quantile: Scalar, fitted: Flag) -> tuple[Tree, Tree]:
    """Student's interval about the answer less its bias, widened if need be to hold the answer.

    An answer that is `fitted` to the run's samples has no such bias.
    """

    def side(sign: int, centre: jax.Array, others: jax.Array) -> jax.Array:
        up, down = others[0::2] - centre, others[1::2] - centre
        errors, biases = (up - down) / (2 * JITTER), (up + down) / (2 * JITTER**2)
        biases = jnp.where(fitted, 0, biases)
        bias = biases.mean(0)
        spread = jnp.sqrt(jnp.mean(errors**2, 0) + biases.var(0, ddof=1) / PAIRS)
        # The bias is known to first order only.
        reach = quantile * spread + 0.15 * jnp.abs(bias) - sign * bias
        return (centre + sign * jnp.maximum(reach, 0)).astype(centre.dtype)

    lower, upper = (jax.tree.map(lambda *a, s=s: side(s, *a), answer, copies) for s in (-1, 1))
    return lower, upper
