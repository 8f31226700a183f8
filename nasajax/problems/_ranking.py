"""Ranking measures. Each compares an item with all others, so each keeps an estimate per item."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.averages import log_mean_exp
from nasajax._levels.level import Level, level, per_item
from nasajax._sampling.conditional import Members
from nasajax._sampling.streams import minibatch
from nasajax._sampling.tables import Minibatch, as_rows
from nasajax._support import checks, labels
from nasajax.problems._models import Model, join, length, per_row, table, take, with_model


def _compressed(score: Model, *batches: Tree) -> list[jax.Array]:
    """Each batch's scores. Far from 0 they are drawn in, so that no outlier rules a sum."""
    scores = jnp.arcsinh(per_row(score, "score", join(*batches)))
    return jnp.split(scores, np.cumsum([length(batch) for batch in batches[:-1]]))


def _step(lead: jax.Array) -> jax.Array:
    """A smooth stand-in for lead >= 0. It is 1 at a tie."""
    return 2 * jax.nn.sigmoid(lead)


def _ramp(lead: jax.Array) -> jax.Array:
    """Likewise, but it keeps a slope however wrong the order is."""
    return jax.nn.softplus(lead) / math.log(2)


def _two_classes(
    X: Tree, y: ArrayLike, batch_size: int, positives: int | None
) -> tuple[Minibatch, Minibatch]:
    """Samplers of (ids, rows) of positives and of rows of negatives, so that a batch has both."""
    X = as_rows(X)
    positive, size = labels.binary(y, length(X)), checks.count(batch_size, "batch_size", 3)
    anchors = max(size // 4, 2) if positives is None else checks.count(positives, "positives", 2)
    if anchors >= size:
        raise ValueError(f"positives, {anchors}, must leave room in a batch_size of {size}.")
    ids = np.arange(positive.sum(), dtype=np.int32)
    return Minibatch((ids, take(X, positive)), anchors), Minibatch(
        take(X, ~positive), size - anchors
    )


def average_precision(
    score: Model,
    X: Tree,
    y: ArrayLike,
    batch_size: int = 64,
    *,
    positives: int | None = None,
    margin: Scalar = 0.2,
) -> list[Level]:
    """Raises the precision at each positive: F = -mean_i log(hits_i / (hits_i + misses_i)).

    `hits` and `misses` are smooth counts of the positives and negatives that score at least as
    high as positive i. Without the logarithm, a positive that ranks low would get no gradient.

    Args:
      score: `score(params, X)`, a logit for each row.
      X: an array, a DataFrame, or a pytree of arrays.
      y: booleans, 0 and 1, or -1 and 1.
      batch_size: the rows that the model sees in a step.
      positives: how many of those are positive. By default a quarter.
      margin: the width of the smooth step, in units of arcsinh(score).
    """
    margin = checks.positive(margin, "margin")
    good, bad = _two_classes(X, y, batch_size, positives)

    def counts(score: Model, _: None, negatives: Tree, ids: jax.Array, anchors: Tree) -> Tree:
        own, others = (s / margin for s in _compressed(score, anchors, negatives))
        # The other anchors are a sample of the positives. An anchor's tie with itself is exact.
        peers = jnp.where(ids[:, None] == ids, 0, _step(own - own[:, None]))
        hits = 1 + peers.sum(1) * (good.rows / (len(ids) - 1))
        return hits, _ramp(others - own[:, None]).mean(1) * bad.rows

    def objective(_: Tree, counts: Callable[..., Tree], anchors: Tree) -> jax.Array:
        hits, misses = counts(*anchors)
        return jnp.mean(jnp.log1p(misses / hits))

    return [
        with_model(score, "score", per_item(counts, good.rows, bad, fresh=False)),
        level(objective, good),
    ]


def partial_auc(
    score: Model,
    X: Tree,
    y: ArrayLike,
    batch_size: int = 64,
    *,
    positives: int | None = None,
    margin: Scalar = 1.0,
    temperature: Scalar = 0.3,
) -> list[Level]:
    """Ranks each positive above the hardest negatives, which is to raise the partial AUC.

    F = mean_i temperature * log mean_j exp(loss_ij / temperature), over positives i and negatives
    j (Zhu et al., arXiv 2203.00176). A lower temperature aims at lower false-positive rates. The
    other arguments are `average_precision`'s.
    """
    margin = checks.positive(margin, "margin")
    temperature = checks.positive(temperature, "temperature")
    good, bad = _two_classes(X, y, batch_size, positives)

    def risks(score: Model, _: None, negatives: Tree, ids: jax.Array, anchors: Tree) -> Tree:
        own, others = (s / margin for s in _compressed(score, anchors, negatives))
        return log_mean_exp(_ramp(others - own[:, None]) / temperature, axis=1)

    return [
        with_model(score, "score", per_item(risks, good.rows, bad, log=True, fresh=False)),
        level(lambda _, risks, anchors: temperature * jnp.mean(risks(*anchors)), good),
    ]


def ndcg(
    score: Model,
    X: Tree,
    relevance: ArrayLike,
    queries: ArrayLike,
    batch_size: int = 128,
    *,
    rivals: int = 3,
    margin: Scalar = 0.2,
) -> list[Level]:
    """Raises NDCG: F = mean over queries of sum_i gain_i log(rank_i / place_i) / ideal DCG.

    place_i is where document i belongs. rank_i adds a smooth count of the less relevant documents
    that score above it, and is estimated as in SONG (Qiu et al., arXiv 2202.12183). NDCG's own
    discount in place of the logarithm would give up on documents that rank low.

    Args:
      score, X, margin: as for `average_precision`, with a row for each document.
      relevance: grades of 0 or more. The gain is 2^grade - 1.
      queries: each row's query, in any codes and any order.
      batch_size: the rows that the model sees in a step.
      rivals: the documents of its own query that each relevant one is compared with in a step.
    """
    margin, rivals = checks.positive(margin, "margin"), checks.count(rivals, "rivals")
    anchors = checks.count(batch_size, "batch_size", rivals + 1) // (rivals + 1)
    X = table(X)
    gains, lists = (
        labels.grades(relevance, length(X)),
        labels.Groups(queries, "queries", length(X)),
    )
    (relevant,), members = np.nonzero(gains), Members(lists)
    ideal, query = lists.ideal_gain(gains), lists.of_row[relevant]
    shares = gains[relevant] / ideal[query] * len(relevant) / np.sum(ideal > 0)

    grades = table(gains)

    def errors(
        score: Model, _: None, key: jax.Array, ids: jax.Array, rows: Tree, query: jax.Array
    ) -> Tree:
        drawn = members.draw(key, query, rivals)
        own, others = _compressed(score, take(X, rows), take(X, drawn.ravel()))
        ahead = _ramp((others.reshape(-1, rivals) - own[:, None]) / margin)
        return jnp.mean(ahead * (grades[drawn] < grades[rows, None]), 1) * members.sizes[query]

    def objective(_: Tree, errors: Callable[..., Tree], anchors: Tree) -> jax.Array:
        *request, share, place = anchors
        return jnp.mean(share * jnp.log1p(errors(*request) / place))

    places = lists.ranks(gains)[relevant]
    documents = minibatch((np.arange(len(relevant)), relevant, query, shares, places), anchors)
    return [
        with_model(score, "score", per_item(errors, len(relevant), fresh=False)),
        level(objective, documents),
    ]
