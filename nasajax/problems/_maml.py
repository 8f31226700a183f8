"""Model-agnostic meta-learning, with a level for each step of adaptation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.level import Level, level, needs, per_item
from nasajax._sampling.streams import minibatch
from nasajax._support import checks
from nasajax.problems._models import Model, length, per_row, table, take


def maml(
    loss: Model,
    support: Tree,
    query: Tree,
    inner_rate: Scalar,
    inner_steps: int = 1,
    batch_size: int = 8,
    *,
    tasks: int = 8,
) -> list[Level]:
    """The mean query loss after `inner_steps` full-batch gradient steps on each task's support.

    The run samples those steps, and keeps for each task and step an estimate of how far the
    parameters have moved (Wang et al., arXiv 2106.04911). That takes tasks × steps copies of them.

    Args:
      loss: `loss(params, rows)`, a number for each row. It may take a `key`, but no `state`.
      support, query: arrays, or pytrees of them, with an axis of tasks and then one of rows.
      inner_rate: the step size of adaptation.
      inner_steps: how many steps it takes.
      batch_size: the rows that each level draws from each task.
      tasks: the tasks in a step.
    """
    rate, size = checks.positive(inner_rate, "inner_rate"), checks.count(batch_size, "batch_size")
    support, query = table((support, query))
    for name, data in (("support", support), ("query", query)):
        if len(shapes := {a.shape[1:2] for a in jax.tree.leaves(data)}) > 1 or () in shapes:
            raise ValueError(
                f"{name} is {trees.describe(data)}. Each array needs the same axes (task, row)."
            )

    def task_loss(data: Tree, x: Tree, moved: Tree, key: jax.Array, task: jax.Array) -> jax.Array:
        key, other = jax.random.split(key)
        rows = jax.random.randint(key, (size,), 0, jax.tree.leaves(data)[0].shape[1])
        here = x if moved is None else trees.cast(trees.add(x, moved), x)
        extras = {"key": other} if "key" in needs(loss, 2) else {}
        apply = functools.partial(loss, here, **extras)
        return per_row(apply, "loss", take(data, (task, rows))).mean()

    def each(
        fn: Callable[..., Tree], data: Tree, x: Tree, moved: Tree, key: jax.Array, ids: jax.Array
    ) -> Tree:
        return jax.vmap(functools.partial(fn, data, x))(moved, jax.random.split(key, len(ids)), ids)

    # A row holds the move, not the adapted parameters, which would go stale as x moves.
    def adapt(x: Tree, below: Callable[..., Tree], key: jax.Array, ids: jax.Array) -> Tree:
        moved = None if below is None else below(ids)
        slopes = each(jax.grad(task_loss, 1), support, x, moved, key, ids)
        step = trees.scale(-rate, trees.widen(slopes))
        return step if moved is None else trees.add(moved, step)

    def objective(
        x: Tree, below: Callable[..., Tree], ids: jax.Array, *, key: jax.Array
    ) -> jax.Array:
        return jnp.mean(each(task_loss, query, x, below(ids), key, ids))

    count, steps = length(support), checks.count(inner_steps, "inner_steps")
    some = minibatch(np.arange(count), checks.count(tasks, "tasks"))
    return [*[per_item(adapt, count, fresh=False)] * steps, level(objective, some)]
