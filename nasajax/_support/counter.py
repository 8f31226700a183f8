"""Counts that outgrow 32 bits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._jax.trees import Scalar


class Counter(NamedTuple):
    """A count in two words, as N^1.5 oracle calls outgrow one."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def zero(cls) -> Counter:
        return cls(jnp.uint32(0), jnp.uint32(0))

    def plus(self, count: Scalar) -> Counter:
        low = self.low + jnp.asarray(count, jnp.uint32)
        return Counter(self.high + (low < self.low), low)
