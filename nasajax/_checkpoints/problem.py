"""The marks of a problem and of its method. No private class or field is among the lasting ones."""

import inspect

import jax
import numpy as np

from nasajax._checkpoints import marks, probes
from nasajax._checkpoints.marks import Code, Exact, Marks, Values
from nasajax._core.iteration import Iterate, Iteration
from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.staging import is_staged
from nasajax._jax.trees import Tree
from nasajax._levels import nesting
from nasajax._levels.composition import Composition
from nasajax._methods.optimizer import OptimizerStep
from nasajax._sampling.streams import OnDisk, Reader
from nasajax._sampling.tables import Minibatch, Rows


def streamed(reader: Reader) -> list[Values]:
    """As for the same table in memory, since `minibatch` streams on a smaller machine."""
    pairs = zip(reader.columns, reader.checksums(), strict=True)
    return [Values(list(column.shape), checksum) for column, checksum in pairs]


def _is_table(node: object) -> bool:
    return isinstance(node, Rows)


def tables(levels: Composition) -> Marks:
    nodes = jax.tree.leaves(levels, _is_table)  # Levels share tables, which may be slow to read.
    readers = {node.reader: node for node in nodes if isinstance(node, OnDisk)}
    held = {id(a): a for n in nodes if isinstance(n, Minibatch) for a in jax.tree.leaves(n.data)}
    found = [*map(Values.of, held.values()), *(m for reader in readers for m in streamed(reader))]
    return {"data": list({mark.checksum: mark for mark in found}.values())}


def _read_levels(levels: Composition, x: Tree, sites: probes.Sites, w: Tree = None) -> Marks:
    blank = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), [one.result for one in levels])
    rows = zip(levels, jax.device_get(w) or blank, strict=True)
    # A loop that stops at a tolerance may never reach it far from the start.
    code = jax.tree.leaves(
        [(one.fn, one.sampler.markov and one.sampler) for one in levels], is_staged
    )
    if any(is_staged(one) and "while" in one.operations for one in code):
        sites = {"near": sites["near"]}
    part = levels, [None if one.items else own for one, own in rows], np.bool(w is not None)
    return probes.readings(probes.of_levels, part, x, sites, probes.words_for(levels))


def of_levels(levels: Composition, start: Tree) -> Marks:
    found: Marks = {
        "number of levels": [Exact(len(levels))],
        "batch size": [Exact([[one.sampler.size, one.batch] for one in levels])],
    }
    for i, one in enumerate(levels):
        sampler = jax.tree.map(
            lambda n: None if _is_table(n) else n, one.sampler, is_leaf=_is_table
        )
        kind = Exact([one.average.logarithmic, one.items and one.items.count])
        found[f"samples of levels[{i}]"] = [Code.of(sampler)]
        found[f"values of levels[{i}]"] = [kind, Code.of((one.fn, one.items), probed=True)]
        if i + 1 < len(levels):
            found[f"domain of levels[{i + 1}]"] = [Code.of(one.domain, probed=True)]
    found["model_state"] = marks.values(levels[0].model_state)
    return marks.joined([found, _read_levels(levels, start, probes.around(start))])


def at(levels: Composition, start: Tree, state: Iterate) -> Marks:
    """Where the run has got to, which is where a change matters most."""
    levels, w = nesting.plain(levels, state.estimate.w)
    return _read_levels(levels, start, probes.beside(state.params, start), w)


def _settings(part: object) -> list[marks.Mark]:
    """The attributes that a constructor's arguments set, unless they are left at their defaults."""
    own, arguments = vars(part), inspect.signature(type(part)).parameters
    plain = {n: own[n] for n in arguments if isinstance(own.get(n), str | int)}
    changed = {n: value for n, value in plain.items() if value != arguments[n].default}
    return [Exact(changed), Code.of(part)]


def _is_users(part: object) -> bool:
    return not type(part).__module__.startswith("nasajax.")


def has_users_parts(tree: Tree) -> bool:
    """Whether it has parts whose code is the user's, and is not staged."""
    found = jax.tree.leaves(tree, lambda node: isinstance(node, Node) and _is_users(node))
    return any(isinstance(node, Node) for node in found)


def of_method(iteration: Iteration, start: Tree) -> Marks:
    sites, step = probes.around(start), iteration.step
    chosen = [one for one in iteration.refinements if not one.preset]
    named = iteration.estimator, *chosen
    optimizer = step if isinstance(step, OptimizerStep) else None
    found: list[Marks] = [
        {
            "constraint": [Code.of(iteration.region)],
            "optimizer": [Exact(optimizer is not None), Code.of(optimizer)],
            "method": [
                Exact([getattr(one, "name", type(one).__name__) for one in (step, *named)]),
                *(mark for one in named for mark in _settings(one)),
                Code.of(None if optimizer else step),
            ],
            "refinements": [Code.of(iteration.refinements)._replace(lasting=False)],
        },
        probes.readings(probes.of_set, iteration.region, start, sites),
    ]
    for setting in (iteration.tau, iteration.beta):
        found.append({"tau or beta": [Exact(setting is None), Code.of(setting)]})
        if callable(setting):
            nowhere = probes.around(np.zeros(1, np.float32))
            found.append(probes.readings(probes.of_schedule, setting, np.zeros(1), nowhere, 7))
    if optimizer:
        found.append(probes.readings(probes.of_optimizer, optimizer, start, sites))

    # Our own parts may improve with a release, and are known by their names.
    users = tuple(one for one in chosen if _is_users(one) and not one.requires)
    levels = iteration.levels
    if (users or _is_users(iteration.estimator) or _is_users(step)) and not levels.itemised:
        tau, beta = trees.cast((0.3, 30.0), (levels[-1].result,) * 2)
        bare = iteration.replace(refinements=users, tau=tau, beta=beta)
        near = {"near": sites["near"]}
        found.append(probes.readings(probes.of_method, bare, start, near, probes.words_for(levels)))
    return marks.joined(found)
