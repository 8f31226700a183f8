"""A contrastive loss against the whole data set, from small batches."""

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax.trees import Scalar, Tree, describe
from nasajax._levels.level import Level, level, per_item
from nasajax._sampling.tables import Minibatch, as_rows
from nasajax._support import checks
from nasajax.metrics import unit_pairs
from nasajax.problems._models import Model, length, with_model


def contrastive(
    encode: Model, data: Tree, temperature: Scalar = 0.1, batch_size: int = 64
) -> list[Level]:
    """The global contrastive loss (Yuan et al., arXiv 2202.12387).

    F = mean_i temperature * log mean_j exp((s_ij - s_ii) / temperature), averaged with the same
    for the transpose, where s_ij is the cosine of a_i and b_j and j runs over all the rows.

    Args:
      encode: `encode(params, rows) -> (a, b)`, embeddings of two views of each row. To draw
        random views, give it an argument `key`.
      data: as for `minibatch`.
      temperature: positive.
      batch_size: the rows in a step, at least 2.
    """
    temperature, data = checks.positive(temperature, "temperature"), as_rows(data)
    count, size = length(data), checks.count(batch_size, "batch_size", 2)

    def risks(encode: Model, _: None, __: Tree, ids: jax.Array, rows: Tree) -> Tree:
        views = encode(rows)
        if not isinstance(views, tuple | list) or len(views) != 2 or len(views[0]) != len(ids):
            raise ValueError(
                f"encode must give (a, b), a row of each per row, not {describe(views)}"
            )
        a, b = unit_pairs(*views)
        cosines = a @ b.T / temperature
        leads = jnp.stack([cosines, cosines.T], axis=1) - jnp.diag(cosines)[:, None, None]
        # The rest of the batch is a sample of the rows. A row's term with itself is exact.
        weights = (ids[:, None] != ids) / (len(ids) - 1) + jnp.eye(len(ids)) / count
        return jax.nn.logsumexp(leads + jnp.log(weights)[:, None], axis=2)

    rows = Minibatch((np.arange(count, dtype=np.int32), data), size)
    return [
        with_model(encode, "encode", per_item(risks, count, log=True, fresh=False)),
        level(lambda _, risks, batch: temperature * jnp.mean(risks(*batch)), rows),
    ]
