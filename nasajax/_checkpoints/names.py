"""The names under which format 2 stores arrays. The strings here are the format.

Your own pytrees keep their paths, such as `['w'].mean`. Each of our records is a few labelled
lists of arrays, such as `/z[0]`, so that no class or field of ours is named in a file, and any may
be renamed or moved. Only the order of the arrays within one list must stay.

A refinement's list is under its public name, and may be missing on either side: one that a later
release adds starts afresh, and one that it drops is ignored. So a refinement whose state changes
needs only a new name.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from nasajax._core.iteration import Iterate
from nasajax._jax.trees import Tree
from nasajax._run.loop import State
from nasajax._run.stopping import Stage

Header = dict[str, Any]
Entry = tuple[str, list[int], str]  # An array's name, shape and dtype.


def _lists(**parts: Tree) -> dict[str, Tree]:
    return {label: jax.tree.leaves(part) for label, part in parts.items()}


def _iterate(it: Iterate) -> dict[str, Tree]:
    return _lists(
        counts=(it.iteration, it.skipped, it.streak),
        x=it.params,
        w=it.estimate.w,
        z=it.estimate.gradient,
        samplers=it.sampler_states,
        set=it.set_state,
        step=it.step_state,
        estimator=it.estimator_state,
        model=it.model_state,
        strayed=it.strayed,
        **{"refinement:multilevel": it.allocations, "refinement:pace": it.pace},
        **{f"refinement:{name}": state for name, state in it.refinements.items()},
    )


def _state(state: State) -> dict[str, Tree]:
    own = _lists(health=state.health, output=state.kept)
    own |= _lists(**{f"refinement:{name}/memory": kept for name, kept in state.memories.items()})
    return _iterate(state.iterate) | own | {"bootstrap": state.copies}


def _stage(stage: Stage) -> dict[str, Tree]:
    run = stage.run
    own = _lists(progress=(run.origin, run.done, run.steps, stage.until), draws=stage.draws)
    return _state(run.state) | own | {"history": run.history}


_RECORDS: dict[type, Callable[..., dict[str, Tree]]] = {
    Iterate: _iterate,
    State: _state,
    Stage: _stage,
}


def of(tree: Tree) -> list[str]:
    """A name for each leaf."""

    def named(prefix: str, tree: Tree) -> Iterator[tuple[int, str]]:
        for path, node in jax.tree.leaves_with_path(tree, lambda node: type(node) in _RECORDS):
            name = prefix + jax.tree_util.keystr(path)
            if type(node) in _RECORDS:
                for label, part in _RECORDS[type(node)](node).items():
                    yield from named(f"{name}/{label}", part)
            else:
                yield node, name

    leaves, structure = jax.tree.flatten(tree)
    numbers = range(len(leaves))
    names = dict(named("", jax.tree.unflatten(structure, numbers)))
    return [names[number] for number in numbers]


def agree(ours: list[Entry], theirs: list[Entry]) -> bool:
    """Whether these are the same, but for refinements that only one of them has."""

    def owner(entry: Entry) -> str | None:
        found = re.fullmatch(r"(.*/refinement:.*)\[\d+\]", entry[0])
        return found and found[1]

    shared = {None} | set(map(owner, ours)) & set(map(owner, theirs))
    a, b = (sorted(e for e in entries if owner(e) in shared) for entries in (ours, theirs))
    return a == b
