"""Cox's partial likelihood, from a few rows of each risk set."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax.trees import Tree
from nasajax._levels.level import Level, level, per_item
from nasajax._sampling.random import uniform_index
from nasajax._sampling.streams import minibatch
from nasajax._sampling.tables import as_rows
from nasajax._support import checks, labels
from nasajax.problems._models import Model, length, per_row, table, take, with_model

_RIVALS = 3  # The rows of its risk set that an event meets in one draw.


def cox(
    score: Model, X: Tree, time: ArrayLike, event: ArrayLike, batch_size: int = 64
) -> list[Level]:
    """Cox's model: F = mean over events i of log Σ_j exp(score_j - score_i), over the j at risk.

    That is minus the log partial likelihood, over the number of events. Ties follow Efron's rule.

    Args:
      score: `score(params, X)`, the log hazard ratio of each row.
      X: an array, a DataFrame, or a pytree of arrays.
      time: how long each row was followed, as numbers or time spans.
      event: whether that ended in the event, as booleans or as 0 and 1.
      batch_size: the rows that the model sees in one draw.
    """
    X, size = as_rows(X), checks.count(batch_size, "batch_size", _RIVALS + 1)
    risk, count = labels.RiskSets(time, event, length(X)), length(X)
    X = table(take(X, risk.order))
    places, firsts, ends, shares = table((risk.places, risk.firsts, risk.ends, risk.shares))

    def log_risks(score: Model, _: None, key: jax.Array, ids: jax.Array) -> jax.Array:
        own, first, share = places[ids, None], firsts[ids, None], shares[ids, None]
        # The event's own term is exact, so that one hazard far above the rest does no harm.
        others = count - 1 - first
        words = jax.random.bits(key, (2, len(ids), _RIVALS), jnp.uint32)
        drawn = first + uniform_index(others.astype(jnp.uint32), *words).astype(first.dtype)
        rows = jnp.concatenate([own, jnp.minimum(drawn + (drawn >= own), count - 1)], 1)
        scores = per_row(score, "score", take(X, rows.ravel())).reshape(rows.shape)
        weights = jnp.where(np.arange(_RIVALS + 1) == 0, 1, others / _RIVALS)
        weights *= jnp.where(rows < ends[ids, None], 1 - share, 1)
        return jax.nn.logsumexp(scores - scores[:, :1] + jnp.log(weights), 1)

    events = minibatch(np.arange(len(places)), size // (_RIVALS + 1))
    return [
        with_model(score, "score", per_item(log_risks, len(places), log=True)),
        level(lambda _, log_risks, ids: jnp.mean(log_risks(ids)), events),
    ]
