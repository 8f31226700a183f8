"""Chooses, as the run goes, how many draws each slot of a ladder averages.

A step measures the ladder's value, and its slope along one direction. The draws double once the
bias that is left could show beside the run's noise, or doubling them would more than halve the
variance. They halve at the end of a window of steps, if neither would be so at half as many. Only
ratios enter, so units do not matter, and the run's length is never read, so a run can be resumed.

After changing a constant, run `python -m experiments.conditional draws`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax import trees
from nasajax._levels import ladder

MOST_DOUBLINGS = 12
_LEAST_WINDOW = 16
_UP, _DOWN = 2.4, 1.7  # The variance at half the draws, over that at all of them.
_BIAS = 0.7  # The most that is allowed, in standard errors of the run.


class Window(NamedTuple):
    """The moments of the statistics, by (statistic, value or slope, entry of the level)."""

    length: jax.Array
    mean: jax.Array
    variance: jax.Array
    unit: jax.Array  # Of the measurements, whose fourth powers would otherwise overflow.
    offset: jax.Array  # In log space, the logarithm of their mean.


class Allocation(NamedTuple):
    doublings: jax.Array  # A slot averages 2 ** doublings draws.
    short: jax.Array  # Whether the limit on them has left a bias that shows.
    steps: jax.Array  # Those taken at each number of doublings.
    due: jax.Array  # The step at which the window ends.
    window: Window


def start(entries: int, dtype: np.dtype) -> Allocation:
    zero, moments = jnp.int32(0), jnp.zeros((5, 2, entries), dtype)
    window = Window(zero, moments, moments, moments[0], moments[0, 0])
    steps = jnp.zeros(MOST_DOUBLINGS + 1, jnp.int32)
    return Allocation(zero, jnp.array(False), steps, zero + _LEAST_WINDOW, window)


def counted(old: Allocation) -> Allocation:
    return old._replace(steps=old.steps + (jnp.arange(len(old.steps)) == old.doublings))


def adapt(old: Allocation, measured: jax.Array, logarithmic: bool, depth: int) -> Allocation:
    """After a step that `measured` the value and the slope at each block, in each entry."""
    age, finite = jnp.sum(old.steps, dtype=jnp.int32), jnp.all(jnp.isfinite(measured), (1, 2))
    window = trees.select(finite.all(), _seen(old.window, measured, logarithmic), old.window)
    # A mean of few draws can be out of the outer function's domain, where that of all is not.
    outside, over = finite[-1] & ~finite[len(finite) // 2 + 1 :].all(), age >= old.due
    biased, noisy, lavish = _verdict(window, age, len(measured).bit_length() - 1)

    # The limit grows with the run, and keeps a step's cost under its length's square root.
    room = (old.doublings < MOST_DOUBLINGS) & (4.0 ** (depth * old.doublings + 1) <= 64.0 * age)
    # Late in a run the bias allowed is small, and a few wild measurements would seem to pass it.
    ample = window.length >= jnp.maximum(_LEAST_WINDOW, age // 16)
    up = room & (outside | (ample & (biased | noisy)))
    down = over & ~up & lavish & finite.all() & (old.doublings > 0)
    change = up.astype(jnp.int32) - down
    wait = jnp.clip(jnp.where(down, age // 8, age), _LEAST_WINDOW, 2**31 - 1 - age)
    return Allocation(
        doublings=old.doublings + change,
        short=jnp.where(over, biased & ~room, old.short),
        steps=old.steps,
        due=jnp.where(over | up, age + wait, old.due),
        window=trees.select(over | up, trees.zeros(window), window),
    )


def _contrasts(height: int) -> np.ndarray:
    """Weights of the blocks: the estimate; the same from each half of the slots; and what the top
    rung changes in the plain mean, and in the estimate that cancels one power."""
    whole, half = ladder.weights(height, height, 1), ladder.weights(height, height - 1, 0)
    halves = 2 * half * ladder.first_half(height), 2 * half * ~ladder.first_half(height)
    changes = (
        ladder.weights(height, height, height - order)
        - ladder.weights(height, height - 1, height - 1 - order)
        for order in (0, 1)
    )
    return np.array([whole, *halves, *changes])


def _seen(old: Window, measured: jax.Array, logarithmic: bool) -> Window:
    count, offset = old.length + 1, old.offset
    rate = 1 / count.astype(measured.dtype)
    if logarithmic:
        offset = jnp.logaddexp(offset + jnp.log1p(-rate), measured[-1, 0] + jnp.log(rate))
        value = jnp.exp(jnp.minimum(measured[:, 0] - offset, 15))
        measured = jnp.stack([value, value * measured[:, 1]], 1)
    unit = jnp.where(old.unit > 0, old.unit, jnp.max(jnp.abs(measured), 0))
    measured = measured / jnp.where(unit > 0, unit, 1)

    # From the top block, so that what all the blocks share cancels exactly.
    contrasts = _contrasts(len(measured).bit_length() - 1).astype(measured.dtype)
    whole, a, b, first, second = jnp.sum(contrasts[..., None, None] * (measured - measured[-1]), 1)
    estimate = measured[-1] + whole
    centre = trees.toward(old.mean[0], estimate, rate) - measured[-1]
    of_whole, of_half = (whole - centre) ** 2, ((a - centre) ** 2 + (b - centre) ** 2) / 2
    gains = of_half - _UP * of_whole, _DOWN * of_whole - of_half
    news = jnp.stack([estimate, first, second, *gains]) - old.mean
    variance = (1 - rate) * (old.variance + rate * news**2)
    return Window(count, old.mean + rate * news, variance, unit, offset)


def _verdict(window: Window, age: jax.Array, height: int) -> tuple[jax.Array, ...]:
    """Whether the estimate is biased, whether it is noisy, and whether half the draws would do."""
    (estimate, first, second, up, down), dtype = window.mean, window.mean.dtype
    doubt = jnp.sqrt(window.variance / jnp.maximum(window.length - 1, 1).astype(dtype))
    doubt *= 1 + math.sqrt(math.log(estimate.shape[-1])) / 2  # Any entry may raise an alarm.
    rounding = 100 * jnp.finfo(dtype).eps * (jnp.abs(estimate) + 1)
    # The run's standard error once it is twice as long.
    allowed = _BIAS * jnp.sqrt(window.variance[0] / (2 * age.astype(dtype))) + rounding

    def left(second: jax.Array) -> jax.Array:
        """The bias, if its terms fall geometrically. The next is too noisy to measure."""
        ratio = second / (jnp.maximum(jnp.abs(first), second) + doubt[1] + rounding)
        return second * (ratio if height > 2 else 0.5)

    # A term of the bias is no larger than the one before it, which rare events disturb less.
    least = jnp.minimum(jnp.abs(second) - 2 * doubt[2], jnp.abs(first) - 4 * doubt[1])
    biased = left(jnp.maximum(least, 0)) > allowed
    safe = 2**height * left(jnp.abs(second) + doubt[2]) < allowed
    noisy, lavish = up > 1.5 * doubt[3] + rounding**2, down >= doubt[4] / 2
    return biased.any(), noisy[1].any(), safe.all() & lavish[1].all()
