"""Loops and branches that run in Python on a plain call, which then compiles only what it needs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.trees import Flag, Scalar


def repeat[Carry](
    going: Callable[[Carry], Scalar | Flag], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    if trees.traced(carry):
        return jax.lax.while_loop(going, body, carry)
    while going(carry):
        carry = body(carry)
    return carry


def when[Carry](condition: Scalar | Flag, change: Callable[[Carry], Carry], value: Carry) -> Carry:
    # Unlike `cond`, a loop is skipped under `vmap` too if no run needs it.
    carry = condition, value
    return repeat(lambda c: c[0], lambda c: (jnp.array(False), change(c[1])), carry)[1]


def choose[Carry](condition: Scalar | Flag, a: Carry, b: Carry) -> Carry:
    """`trees.select`, without a kernel to compile for each array."""
    return jax.lax.cond(condition, lambda: a, lambda: b)


def run_by_run[Carry](fn: Callable[..., Carry]) -> Callable[..., Carry]:
    """Has `vmap` on a CPU loop over the runs, or each would wait for the slowest at every turn.

    `fn` must close over no traced value.
    """

    def call(*args: object) -> Carry:
        on_cpu = jax.default_backend() == "cpu"
        return (jax.custom_batching.sequential_vmap(fn) if on_cpu else fn)(*args)

    return call
