"""Confidence intervals for the optimum, about the exact fit to a run's samples, by the sandwich."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._certify import influence
from nasajax._certify.dense import Dense
from nasajax._certify.expansion import Expansion, expand
from nasajax._certify.influence import Spread, deviations
from nasajax._certify.response import Response, newton_step, respond, step_lengths
from nasajax._certify.search import proximal
from nasajax._certify.subject import Subject
from nasajax._curvature.axes import matmul
from nasajax._curvature.descent import ROWS_FOR_CURVATURE
from nasajax._curvature.model import Objective, Point
from nasajax._jax import trees
from nasajax._jax.loops import run_by_run
from nasajax._jax.trees import Count, Scalar, Tree
from nasajax._levels.replay import Replay
from nasajax._support import checks

Sides = tuple[Tree, jax.Array]  # Of the parameters, and of the optimal value.

_SHORT_RUN = 8192  # A shorter run's noise is measured on more samples than it drew.
_FLAT = 0.03  # Low, as the run's axes are rough.
_LANES = 8  # The curvature may cost as much as this many gradients.


def t_quantile(confidence: Scalar, freedom: float) -> float:
    from scipy import special  # Slow to import.

    if trees.traced(confidence):
        raise ValueError("confidence cannot be traced or swept. Pass a number.")
    checks.number(confidence, "confidence", lambda c: 0 < c < 1, "between 0 and 1, such as 0.95")
    return float(special.stdtrit(freedom, (1 + np.float64(confidence)) / 2))


@jax.jit
@run_by_run
def sandwich(
    subject: Subject, past: Replay, fit: Point | None, quantile: jax.Array
) -> tuple[Sides, Sides]:
    """The lower and the upper sides, for a normal `quantile`. The `fit` is found if it is None."""
    objective, model = subject.objective(past), subject.model
    if fit is None:
        search = Dense(objective)
        state = search.advance(search.start(subject.flat, model), None)
        fit, model = state.here, state.model
    assert model is not None

    # The run's own samples come first, so that a rare event that has moved the fit is counted.
    steps = jnp.maximum(
        past.steps, 4 * jnp.minimum(past.steps, min(_SHORT_RUN, subject.cheap) // 4)
    )
    least = 4 * ROWS_FOR_CURVATURE * len(fit.x) // max(past.rows_per_step, 1) + _SHORT_RUN // 8
    part = jnp.minimum(jnp.maximum(steps // -(-len(fit.x) // _LANES), least), steps)
    expansion = expand(objective.on(part), fit.x, model.axes, model.radius / 2)
    noise = _of_run(objective.on(steps), expansion, past.steps)
    slopes, lengths = noise.covariance[:-1, :-1], step_lengths(objective, expansion)

    target = fit.x - lengths * fit.gradient
    response = first = respond(objective, expansion, target, _FLAT)
    if not objective.free:
        slack = quantile * _wobble(expansion, first, lengths, slopes)
        released = _released(objective, fit.x, target, lengths, slack)
        response = respond(objective, expansion, released, _FLAT)
    effect = expansion.radius * response.move(response.to_slopes)
    unit = effect / jnp.max(jnp.abs(effect), 1, keepdims=True)
    shares = matmul(unit**4, noise.doubt[:-1]) / matmul(unit**2, jnp.diag(slopes)) ** 2
    reach = _student(quantile, shares) * deviations(effect, slopes)

    step = newton_step(objective, expansion, first, fit)  # What the fit has left undone.
    # On its own samples a fit is too low, by as much as it is truly too high.
    optimism = jnp.sum(first.to_slopes * slopes) / 2
    variance = noise.covariance[-1, -1]
    spread = _student(quantile, noise.doubt[-1] / variance**2) * jnp.sqrt(
        variance + 2 * optimism**2 / len(fit.x)
    )

    def side(sign: int) -> Sides:
        edge = fit.x + sign * (reach + jnp.maximum(sign * step, 0))
        edge = jnp.where(response.loose | jnp.isnan(edge), sign * jnp.inf, edge)
        value = fit.height + expansion.radius**2 * (optimism + sign * spread)
        return objective.unflatten(edge), jnp.where(jnp.isnan(value), sign * jnp.inf, value)

    return side(-1), side(1)


def _student(normal: jax.Array, doubt: jax.Array) -> jax.Array:
    """Student's quantile, by Cornish and Fisher, for a variance with this relative variance."""
    share = jnp.nan_to_num(doubt).clip(0, 1) / 2  # One over the degrees of freedom.
    second = (5 * normal**4 + 16 * normal**2 + 3) / 96
    return normal * (1 + share * (normal**2 + 1) / 4 + share**2 * second)


def _of_run(objective: Objective, expansion: Expansion, steps: Count) -> Spread:
    """The errors of a run of so many steps. Samples that levels share pull through all of them."""
    past, x = objective.past, objective.unflatten(expansion.x)

    def of_group(group: tuple[int, ...]) -> Spread:
        parts, each = [past.chunks(i, x, past.steps) for i in group], len(past.sources(group[0]))

        def chunk(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            samples, weights = zip(*(part.take(index) for part in parts), strict=True)
            pull = functools.partial(influence.pulls, objective, expansion)
            pulls = map(pull, group, samples, strict=True)
            return functools.reduce(jnp.add, pulls), weights[0]

        return influence.spread(chunk, parts[0].number, 1.0 * each * past.steps, 1.0 * each * steps)

    groups = sorted({past.group(i) for i, level in enumerate(past.levels) if level.sampler.size})
    zero = jnp.zeros(len(expansion.x) + 1, expansion.x.dtype)
    return functools.reduce(trees.add, map(of_group, groups), Spread(jnp.outer(zero, zero), zero))


def _wobble(
    expansion: Expansion, response: Response, lengths: jax.Array, slopes: jax.Array
) -> jax.Array:
    """For each entry that a constraint holds, the deviation of the pull against that constraint."""
    eye, held = jnp.eye(len(lengths), dtype=lengths.dtype), ~response.moving
    left = matmul(expansion.axes.dual.T, eye - matmul(expansion.curvature, response.to_slopes))
    effect = response.move(response.to_slopes) + lengths[:, None] * left
    return held * expansion.radius * deviations(effect, slopes)


def _released(
    objective: Objective, x: jax.Array, target: jax.Array, lengths: jax.Array, slack: jax.Array
) -> jax.Array:
    """The target, moved off each bound that holds by less than the `slack`, as noise may do."""
    signs = jnp.array([0, 1, -1], x.dtype)
    still, up, down = jax.lax.map(
        lambda s: proximal(objective, target + s * slack, lengths, x), signs
    )
    return target + slack * jnp.where(up > still, 1, jnp.where(down < still, -1, 0))
