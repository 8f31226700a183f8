"""Training that weighs the worst rows, or the worst groups of rows, the most."""

from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.averages import log_mean_exp
from nasajax._levels.level import Level, level, per_item
from nasajax._sampling.conditional import Members
from nasajax._sampling.streams import minibatch
from nasajax._support import checks, labels
from nasajax.problems._models import Model, length, per_row, table, take, with_model

_ROWS_PER_GROUP = 4


def entropic_risk(
    loss: Model, data: Tree, temperature: Scalar, batch_size: int = 64
) -> list[Level]:
    """F = temperature * log mean exp(loss / temperature).

    It is the worst mean loss over reweightings of the rows, less `temperature` times their KL
    divergence from equal weights. It runs from the mean loss, when hot, to the largest, when cold.

    Args:
      loss: `loss(params, rows)`, a number for each row.
      data: as for `minibatch`.
      temperature: positive, in the units of the loss.
      batch_size: the rows in a step.
    """
    temperature = checks.positive(temperature, "temperature")

    def exponents(loss: Model, _: None, rows: Tree) -> jax.Array:
        return log_mean_exp(per_row(loss, "loss", rows) / temperature)

    rows = minibatch(data, checks.count(batch_size, "batch_size"))
    inner = with_model(loss, "loss", level(exponents, rows, log=True))
    return [inner, level(lambda x, y, _: temperature * y)]


def group_robust(
    loss: Model, data: Tree, groups: ArrayLike, temperature: Scalar, batch_size: int = 64
) -> list[Level]:
    """F is the entropic risk of the groups' mean losses: when cold, the worst group's.

    A step takes as many rows from each group. If the groups outnumber `batch_size`, it takes a few
    from some of them, and keeps an estimate for each.

    Args:
      loss, data, temperature, batch_size: as for `entropic_risk`.
      groups: each row's group, in any codes.
    """
    temperature, data = checks.positive(temperature, "temperature"), table(data)
    size = checks.count(batch_size, "batch_size")
    members = Members(labels.Groups(groups, "groups", length(data)))
    count = len(members.sizes)

    def means(loss: Model, _: None, key: jax.Array, ids: Any = None) -> jax.Array:
        ids = np.arange(count) if ids is None else ids
        rows = members.draw(key, ids, size // len(ids))
        return per_row(loss, "loss", take(data, rows.ravel())).reshape(rows.shape).mean(1)

    if count <= size:
        outer = level(lambda x, means, _: temperature * log_mean_exp(means / temperature))
        return [with_model(loss, "loss", level(means)), outer]
    some = minibatch(np.arange(count), max(size // _ROWS_PER_GROUP, 1))
    return [
        with_model(loss, "loss", per_item(means, count, fresh=False)),
        level(lambda x, means, ids: log_mean_exp(means(ids) / temperature), some, log=True),
        level(lambda x, y, _: temperature * y),
    ]
