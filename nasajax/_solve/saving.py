"""The checkpoint folder of one call of `solve`."""

import contextlib

import jax

from nasajax._checkpoints.folder import Folder, Path
from nasajax._jax.staging import stage
from nasajax._jax.trees import Scalar, Tree
from nasajax._run.loop import Loop, State, one_step
from nasajax._run.stopping import Tolerance


def folder_for(
    path: Path | None,
    loop: Loop,
    params: Tree,
    key: jax.Array,
    steps: Scalar,
    state: State | None,
    goal: Tolerance | None,
) -> contextlib.AbstractContextManager[Folder | None]:
    if path is None:
        return contextlib.nullcontext()
    old = state and state.iterate
    named = {
        "start": (params, old and (old.iteration, old.skipped, old.streak, old.params)),
        "key": key,
        "steps": steps,
        "tau or beta": [v for v in (loop.iteration.tau, loop.iteration.beta) if not callable(v)],
    }
    # A part's class says nothing of its code, but the trace of a step does.
    code = stage(one_step, loop, params, key)
    return Folder(path, (loop, goal), (state, code), 1, **named)
