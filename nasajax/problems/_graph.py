"""Graph networks on sampled neighbours, with a level for each layer."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.level import Level, level, per_item
from nasajax._sampling.conditional import Members
from nasajax._sampling.streams import minibatch
from nasajax._sampling.tables import as_rows
from nasajax._support import checks
from nasajax._support.labels import Groups, vector
from nasajax.problems._models import Model, length, per_row, table, take, with_model

_MAX_ROWS = 2**24


def _node_numbers(values: ArrayLike, name: str, count: int) -> np.ndarray:
    values = np.asarray(checks.array(values, name))
    if (bad := (values % 1 != 0) | (values < 0) | (values >= count)).any():
        raise ValueError(f"{name} holds {values[bad][0]}, but the nodes are 0 to {count - 1}.")
    return values.astype(np.int64)


def _neighbours(edges: ArrayLike, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair (node, neighbour) once, in order. A node is its own neighbour."""
    edges = _node_numbers(edges, "edges", count)
    if edges.ndim != 2 or 2 not in edges.shape:
        raise ValueError(f"edges must be a list of pairs of nodes, but has shape {edges.shape}.")
    a, b = edges.T if edges.shape[1] == 2 else edges
    pairs = np.unique(
        np.concatenate([a * count + b, b * count + a, np.arange(count) * (count + 1)])
    )
    return pairs // count, pairs % count


def propagate(layers: Sequence[Model], params: Tree, features: Tree, edges: ArrayLike) -> jax.Array:
    """The exact output of `graph_network`'s network at every node, with no sampling."""
    values = as_rows(features, floating=True)
    nodes, others = _neighbours(edges, count := length(values))
    for layer in layers:
        messages = trees.widen(jnp.asarray(layer(params, values)))
        sums = jax.ops.segment_sum(messages[others], nodes, count, indices_are_sorted=True)
        values = (sums.T / np.bincount(nodes).astype(sums.dtype)).T
    return values


def graph_network(
    layers: Sequence[Model],
    loss: Callable[[jax.Array, Tree], jax.Array],
    features: Tree,
    edges: ArrayLike,
    nodes: ArrayLike,
    labels: Tree,
    batch_size: int = 64,
    *,
    neighbours: int = 2,
) -> list[Level]:
    """The mean loss of a network whose layers each average messages over a node's neighbours.

    A node's value at a layer is the mean of `layer(params, value below)` over it and its
    neighbours. The run keeps an estimate of each, so that a few neighbours are enough.

    Args:
      layers: functions `layer(params, rows)`, first to last, each giving a row for each row. The
        first gets features. Start each later one with the nonlinearity.
      loss: `loss(outputs, labels)`, a number for each node.
      features: a row for each node.
      edges: pairs of node numbers. They are undirected, and repeats count once.
      nodes: the numbers of the training nodes, or a mask.
      labels: one for each training node.
      batch_size: the training nodes in a step.
      neighbours: how many each node samples at each layer.
    """
    features, fan = table(as_rows(features, floating=True)), checks.count(neighbours, "neighbours")
    count, size = length(features), checks.count(batch_size, "batch_size")
    if not layers or size * (fan + 1) ** len(layers) > _MAX_ROWS:
        raise ValueError(
            f"A step reads batch_size × (neighbours + 1)^layers rows. That must be at most "
            f"{_MAX_ROWS:,}, with at least one layer."
        )
    nodes = np.asarray(vector(nodes, "nodes"))
    nodes = _node_numbers(np.flatnonzero(nodes) if nodes.dtype == bool else nodes, "nodes", count)
    if length(labels := as_rows(labels)) != len(nodes):
        raise ValueError(f"labels needs a row for each of the {len(nodes)} training nodes.")
    sources, targets = _neighbours(edges, count)
    degrees = np.bincount(sources)
    # A node's own message is always taken, so it is sampled only where there is no other.
    sampled = (sources != targets) | (degrees[sources] == 1)
    members = Members(Groups(sources[sampled], "edges", sampled.sum()))
    targets, own_share = table(targets[sampled]), table(1 / degrees)

    def mean_message(
        layer: Model, below: Callable[..., Tree] | None, key: jax.Array, ids: jax.Array
    ) -> jax.Array:
        near = jnp.column_stack([ids, targets[members.draw(key, ids, fan)]]).ravel()
        messages = trees.widen(layer(take(features, near) if below is None else below(near)))
        messages = messages.reshape(len(ids), fan + 1, *messages.shape[1:])
        own, others = messages[:, 0], messages[:, 1:].mean(1)
        return others + ((own - others).T * own_share[ids]).T

    def objective(_: Tree, outputs: Callable[..., Tree], batch: Tree) -> jax.Array:
        return per_row(loss, "loss", outputs(batch[0]), batch[1]).mean()

    inner = [
        with_model(layer, "a layer", per_item(mean_message, count, fresh=False)) for layer in layers
    ]
    return [*inner, level(objective, minibatch((nodes, labels), size))]
