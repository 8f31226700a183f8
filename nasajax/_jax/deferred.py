"""A value that is computed when it is first asked for, as it would have been when it was made."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from nasajax._jax import sharding


class Deferred:
    def __init__(self, compute: Callable[[], Any]) -> None:
        with core.take_current_trace() as trace:
            self._setting = trace, jax.config.values["jax_enable_x64"]
        self._compute = compute

    @functools.cached_property
    def value(self) -> Any:
        trace, x64 = self._setting
        with core.set_current_trace(trace), jax.enable_x64(x64):
            value = sharding.automatically(self._compute)()
        del self._compute, self._setting  # They may hold tables.
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.value,)


def _same(value: Any) -> Any:
    return value
