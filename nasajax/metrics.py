"""The exact, full-data measures that the objectives in `problems` stand for.

Each takes a model's outputs, and works under `jit` and `vmap` in those, as in `solve(record=)`.
Tied scores count as scikit-learn counts them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.averages import log_mean_exp
from nasajax._sampling.tables import as_rows
from nasajax._support import checks, labels

__all__ = [
    "adapted_loss",
    "average_precision",
    "contrastive",
    "cox",
    "entropic_risk",
    "ndcg",
    "partial_auc",
    "worst_group",
]


def _outputs(values: ArrayLike, name: str) -> jax.Array:
    return trees.widen(jnp.asarray(labels.vector(values, name)))


def _classes(scores: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The positives' scores and the negatives', each sorted."""
    scores = _outputs(scores, "scores")
    positive = labels.binary(y, len(scores))
    return jnp.sort(scores[positive]), jnp.sort(scores[~positive])


def _above(scores: jax.Array, thresholds: jax.Array, side: str) -> jax.Array:
    """How many of the sorted scores are at least ("left") or over ("right") each threshold."""
    return (len(scores) - jnp.searchsorted(scores, thresholds, side)).astype(scores.dtype)


def _unless_nan(value: jax.Array, *scores: jax.Array) -> jax.Array:
    """Sorting would rank a failed run's NaN scores like any others."""
    return jnp.where(jnp.isnan(jnp.concatenate(scores)).any(), jnp.nan, value)


def average_precision(scores: ArrayLike, y: ArrayLike) -> jax.Array:
    """The mean, over positives, of the precision among the rows scored at least as high."""
    good, bad = _classes(scores, y)
    hits, misses = _above(good, good, "left"), _above(bad, good, "left")
    return _unless_nan(jnp.mean(hits / (hits + misses)), good, bad)


def partial_auc(scores: ArrayLike, y: ArrayLike, max_fpr: Scalar = 0.1) -> jax.Array:
    """The mean true-positive rate over false-positive rates up to `max_fpr`."""
    limit = checks.number(max_fpr, "max_fpr", lambda f: (f > 0) & (f <= 1), "in (0, 1]")
    good, bad = _classes(scores, y)
    # A positive's share of the curve rises from 0 to 1 between these two rates.
    low, high = (_above(bad, good, side) / len(bad) for side in ("right", "left"))
    ramp = (jnp.clip(limit, low, high) - low) ** 2 / jnp.where(high > low, 2 * (high - low), 1)
    return _unless_nan(jnp.mean(ramp + jnp.maximum(limit - high, 0)) / limit, good, bad)


def ndcg(
    scores: ArrayLike, relevance: ArrayLike, queries: ArrayLike, k: int | None = None
) -> jax.Array:
    """The mean NDCG at `k`, with gains 2^relevance - 1, of the queries that have any gain."""
    scores = _outputs(scores, "scores")
    gains, lists = (
        labels.grades(relevance, len(scores)),
        labels.Groups(queries, "queries", len(scores)),
    )
    depth = np.inf if k is None else checks.count(k, "k")
    ideal = lists.ideal_gain(gains, depth)
    shares = gains / np.where(ideal > 0, ideal, 1)[lists.of_row] / np.sum(ideal > 0)

    order = jnp.lexsort((-scores, jnp.asarray(lists.of_row)))
    ties = jnp.cumsum((lists.places == 0) | (scores[order] != jnp.roll(scores[order], 1))) - 1
    total, count = (
        jax.ops.segment_sum(jnp.asarray(v, scores.dtype), ties, len(ties))[ties]
        for v in (lists.discounts(depth), np.ones(len(ties)))
    )
    return _unless_nan(jnp.sum(jnp.asarray(shares)[order] * total / count), scores)


def entropic_risk(losses: ArrayLike, temperature: Scalar) -> jax.Array:
    """temperature * log mean exp(losses / temperature)."""
    losses, temperature = _outputs(losses, "losses"), checks.positive(temperature, "temperature")
    peak = jax.lax.stop_gradient(losses.max())
    return peak + temperature * log_mean_exp((losses - peak) / temperature)


def worst_group(losses: ArrayLike, groups: ArrayLike) -> jax.Array:
    """The largest of the groups' mean losses."""
    losses = _outputs(losses, "losses")
    codes = labels.Groups(groups, "groups", len(losses))
    return jnp.max(jax.ops.segment_sum(losses, codes.of_row, len(codes.sizes)) / codes.sizes)


def contrastive(a: ArrayLike, b: ArrayLike, temperature: Scalar) -> jax.Array:
    """The objective of `problems.contrastive`: each row against all others, in both directions."""
    temperature = checks.positive(temperature, "temperature")
    a, b = unit_pairs(checks.array(a, "a"), checks.array(b, "b"))

    def one_way(a: jax.Array, b: jax.Array) -> jax.Array:
        def risk(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            return entropic_risk(b @ pair[0] - jnp.sum(pair[0] * pair[1]), temperature)

        return jax.lax.map(risk, (a, b), batch_size=256).mean()

    return (one_way(a, b) + one_way(b, a)) / 2


def cox(scores: ArrayLike, time: ArrayLike, event: ArrayLike) -> jax.Array:
    """The objective of `problems.cox`: minus the log partial likelihood, for each event."""
    scores = _outputs(scores, "scores")
    risk = labels.RiskSets(time, event, len(scores))
    scores = scores[risk.order]
    own, total = scores[risk.places], jax.lax.cumlogsumexp(scores, reverse=True)[risk.firsts]
    tied = jax.ops.segment_sum(jnp.exp(own - total), risk.firsts, len(scores))[risk.firsts]
    return jnp.mean(total + jnp.log1p(-risk.shares * tied) - own)


def adapted_loss(
    loss: Callable[[Tree, Tree], jax.Array],
    params: Tree,
    support: Tree,
    query: Tree,
    inner_rate: Scalar,
    inner_steps: int = 1,
) -> jax.Array:
    """The objective of `problems.maml`: the mean query loss after full-batch steps on each task."""
    inner_rate, steps = (
        checks.positive(inner_rate, "inner_rate"),
        checks.count(inner_steps, "inner_steps", 0),
    )

    def mean_loss(x: Tree, rows: Tree) -> jax.Array:
        return jnp.mean(loss(x, rows))

    def task(rows: tuple[Tree, Tree]) -> jax.Array:
        def adapt(_: Scalar, x: Tree) -> Tree:
            return trees.sub(x, trees.scale(inner_rate, jax.grad(mean_loss)(x, rows[0])))

        return mean_loss(jax.lax.fori_loop(0, steps, adapt, params), rows[1])

    params = checks.parameters(params)
    return jax.lax.map(task, as_rows((support, query)), batch_size=64).mean()


def unit_pairs(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(
            f"The two embeddings must be matrices of one shape, not {a.shape} and {b.shape}."
        )
    a, b = (
        v * jax.lax.rsqrt(jnp.sum(v * v, 1, keepdims=True) + 1e-12) for v in trees.widen((a, b))
    )
    return a, b
