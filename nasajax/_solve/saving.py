"""The checkpoint folder of one call of `solve`, and what the call is known by."""

import contextlib
import contextvars
from collections.abc import Callable

import jax

from nasajax._certify.tolerance import Tolerance
from nasajax._checkpoints import format_1_checks, marks, problem, sums
from nasajax._checkpoints.folder import Call, Folder, Path
from nasajax._checkpoints.marks import Code, Exact, Marks, Values
from nasajax._checkpoints.names import Header
from nasajax._jax.staging import stage
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels import nesting
from nasajax._run.loop import Loop, State, one_step
from nasajax._run.outputs import Random
from nasajax._run.stopping import Stage
from nasajax._solve.solution import Solution

# While a sweep rehearses its function, this takes each call of `solve` in place of the driver.
STAND_IN = contextvars.ContextVar[Callable[..., Solution] | None]("stand_in", default=None)


def _start(params: Tree, state: State | None) -> Tree:
    old = state and state.iterate
    return params, old and (old.iteration, old.skipped, old.streak, old.params)


def chosen_numbers(loop: Loop, goal: Tolerance | None) -> Tree:
    """The numbers that the user gave, as opposed to a release's own."""
    it = loop.iteration
    return it.levels, it.region, it.step, it.tau, it.beta, goal and goal.tol


def marks_of(
    loop: Loop,
    params: Tree,
    key: jax.Array,
    steps: Scalar,
    state: State | None,
    goal: Tolerance | None,
) -> Marks:
    """All but those of the tables."""
    limits = [None, None] if goal is None else [goal.tol, goal.atol]
    recorder = loop.recorder
    output = [loop.output.on_path, isinstance(loop.output, Random)]
    found: Marks = {
        "start": marks.values(_start(params, state)),
        "key": marks.values(key),
        "steps": [Exact(int(steps))],
        "tol": [Exact([None if limit is None else float(limit) for limit in limits])],
        "output": [Exact(output)],
        "record": [Exact(sorted(recorder.names)), Values.of(recorder.marks), Code.of(recorder.fn)],
        **problem.of_levels(nesting.plain(loop.iteration.levels)[0], params),
        **problem.of_method(loop.iteration, params),
    }
    if problem.has_users_parts(loop):  # Their classes say nothing of their code, but a step does.
        step = stage(one_step, loop, params, key)
        found["code in its parts"] = [Code.of(step)._replace(lasting=False)]
    return found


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
    iteration, levels = loop.iteration, loop.iteration.levels

    def marks_at(saved: Stage) -> Marks:
        return problem.at(levels, params, saved.run.state.iterate)

    def format_1(header: Header, saved: Stage | None) -> str | None:
        fixed = [v for v in (iteration.tau, iteration.beta) if not callable(v)]
        named = {"start": _start(params, state), "key": key, "steps": steps, "tau or beta": fixed}
        other = format_1_checks.other_input(header, (loop, goal), chosen_numbers(loop, goal), named)
        if other or saved is None or not saved.run.healthy:
            return other
        return format_1_checks.other_level(iteration, params, key, saved.run.state.iterate)

    found = problem.tables(levels) | marks_of(loop, params, key, steps, state, goal)
    found["state"] = [Exact(sums.checksums(state), lasting=False)]
    return Folder(path, Call("solve", found, marks_at, format_1), 1)
