"""`solve`: checks a call, runs it, and reports how it went."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nasajax._certify import bootstrap, derivatives, intervals, quality
from nasajax._certify.optimum import obstacle
from nasajax._certify.subject import Subject
from nasajax._certify.tolerance import Tolerance
from nasajax._checkpoints.folder import Path, as_begun
from nasajax._core.iteration import Iteration
from nasajax._curvature.descent import DENSE
from nasajax._jax import sharding, trees
from nasajax._jax.deferred import Deferred
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels import nesting
from nasajax._levels.binding import bind
from nasajax._levels.composition import Composition, clamping
from nasajax._levels.level import Levels
from nasajax._levels.replay import replayable
from nasajax._levels.survey import finite
from nasajax._methods.linasa import linasa
from nasajax._methods.method import Method, as_method
from nasajax._methods.optimizer import OptimizerStep
from nasajax._run import history
from nasajax._run.health import Status
from nasajax._run.loop import Loop, State, first_snapshot, start
from nasajax._run.outputs import output_rule
from nasajax._solve import driver
from nasajax._solve.outcome import Outcome, judged
from nasajax._solve.saving import STAND_IN, folder_for
from nasajax._solve.solution import ADVICE, SettingError, Solution, SolveError
from nasajax._support import checks, progress_bar
from nasajax.sets._icg import bind_constraint
from nasajax.sets._product import Constraint

_SAMPLES = 2**14  # The steps' worth that give a derivative, where their number is traced.


@sharding.automatically
@as_begun
def solve(
    levels: Levels,
    params: Tree,
    key: jax.Array,
    steps: int,
    *,
    method: Method | None = None,
    constraint: Constraint = None,
    optimizer: optax.GradientTransformation | None = None,
    model_state: Tree = None,
    output: str = "average",
    tol: float | None = None,
    atol: float | None = None,
    confidence: float | None = None,
    record: history.Record = "objective",
    every: int | None = None,
    at: Sequence[int] | None = None,
    state: State | None = None,
    checkpoint: Path | None = None,
    progress: bool = True,
) -> Solution:
    """Minimises the nested expectation that `levels` describe.

    The solution's `params` and `objective` can be differentiated, in anything that the levels or
    the constraint close over.

    Args:
      levels: a list, innermost first, of `level(...)` or of functions `(params, y, key) -> (G, J)`.
      params: the start, an array or a pytree. One outside the constraint is projected.
      key: a JAX random key.
      steps: how many steps to take, after 16 of warm-up that hold x still.
      method: `linasa(...)`, the default, or another method.
      constraint: a set from `nasajax.sets`, any object with `.project` or `.lmo`, a penalty
        from `nasajax.penalties`, or a pytree of those with None for free parts.
      optimizer: an Optax optimizer, to take the steps from z in place of the proximal rule. This
        is short for `method.with_optimizer(optimizer)`.
      model_state: the first state, such as batch statistics, for levels that take `state`.
      output: "average", weighted toward later steps and then corrected by the method's
        refinements; "last"; or the theorems' "random" iterate.
      tol: stop once the answer is within this fraction of the distance by which one step's
        samples would miss the minimum, and say in the status whether it is. Where all data are
        tables, exact passes over them finish the run.
      atol: the same, once F is within this of the minimum, in F's units. Either one will do.
      confidence: a coverage such as 0.95, to fill `interval` and `objective_interval`.
      record: the fields of `Snapshot` to keep in the history, or a function of a `Snapshot`.
      every: the steps between entries of the history. By default there are up to 100 entries.
      at: the steps after which to record, in place of `every`.
      state: an earlier solution's, to take `steps` more steps. With the same other arguments,
        the result is that of one unbroken run.
      checkpoint: a folder to save progress in. After a kill, the same call goes on from there.
      progress: whether a plain call that lasts over two seconds shows a bar.

    Raises:
      SolveError: if the run fails, or F has no lower bound. Under `jit`, `vmap` or `sweep`
        nothing can be raised, so `status` says so, and `params` is NaN.
    """
    given, key = checks.parameters(params), checks.random_key(key)
    params = sharding.automatic(given)
    traced = trees.traced(steps)
    total = jnp.asarray(steps, jnp.int32) if traced else np.int32(checks.count(steps, "steps", 0))
    region = bind_constraint(constraint, params)
    method = as_method(linasa() if method is None else method)
    method = method if optimizer is None else method.with_optimizer(optimizer)
    precise = tol is not None or atol is not None
    bound = bind(levels, params, method.batch_for(total), None, model_state, precise)
    iteration = method.bind(bound, params, region, total)
    by_optimizer = isinstance(method.step, OptimizerStep)
    goal = _goal(tol, atol, bound, by_optimizer)
    quantile, copied = _confidence(confidence, iteration, params, output)

    loop = Loop(iteration, output_rule(output, iteration), params, copied)
    if state is not None:
        state = _resumable(state, start.eval_shape(loop, params), total)
    marks, length = history.marks(total, every, at)
    loop.recorder = history.Recorder(record, marks, lambda: first_snapshot.eval_shape(loop, params))

    # The run is never differentiated. Its answer is, once it has one.
    call = trees.held((loop, params, key, total, state, goal, quantile))
    if stand_in := STAND_IN.get():
        return _trimmed(stand_in(*call), length)
    plain = not (trees.traced(call) or trees.tracing())
    if checkpoint is not None and (not plain or bound.consumed or jax.process_count() > 1):
        raise ValueError(
            "checkpoint needs a plain call on one host, outside jit, vmap and sweep, which has its "
            "own. It cannot save an iterator's place either: stream the table itself."
        )
    if plain:
        with (
            folder_for(checkpoint, *call[:6]) as folder,
            progress_bar.bar(int(total), "step", progress) as report,
        ):
            outcome = driver.in_parts(report, folder, *(call := jax.device_put(call)))
    elif sharding.explicit_mesh(call) is None:
        outcome = driver.in_one_go(*call)
    else:
        raise ValueError(
            "Under jit or sweep, solve needs a mesh with automatic axes. Call it plainly, or "
            "pass axis_types=(jax.sharding.AxisType.Auto, ...) to jax.make_mesh."
        )
    subject = outcome.findings.subject(call[0], key)
    solution = judged(_trimmed(outcome.solution, length), subject, by_optimizer)
    if plain:
        solution = solution._with(params=sharding.placed_like(solution.params, given))
        _report(solution, outcome, subject)
    if not trees.traced(bound, region):
        return solution
    samples = _SAMPLES if traced else min(int(total) + iteration.warm_up, 2**28)
    samples = 2**31 - 1 if goal is not None and finite(bound) else max(samples, _SAMPLES // 4)
    subject = outcome.findings.subject(call[0], key, bound).replace(region=region)
    return _differentiable(solution, subject, samples)


def _goal(
    tol: float | None, atol: float | None, levels: Composition, by_optimizer: bool
) -> Tolerance | None:
    if tol is None and atol is None:
        return None
    if nesting.nested(levels).itemised:
        raise ValueError(f"A tolerance cannot be tested here: {nesting.UNREPEATABLE}.")
    given = ((tol, "tol"), (atol, "atol"))
    relative, absolute = (v if v is None else checks.positive(v, name) for v, name in given)
    return Tolerance(relative, absolute, early_finish=not by_optimizer)


def _confidence(
    confidence: float | None, iteration: Iteration, params: Tree, output: str
) -> tuple[float | None, bool]:
    """The quantile, and whether the run needs the bootstrap's copies."""
    if confidence is None:
        return None, False
    levels = nesting.nested(iteration.levels)
    if levels.consumed:
        raise ValueError(
            "confidence replays each sample, which an iterator cannot do. Stream the table itself."
        )
    if (
        replayable(levels)
        and trees.size(params) <= DENSE
        and not obstacle(params, iteration.region)
    ):
        return intervals.t_quantile(confidence, np.inf), False
    if any(level.dependent for level in iteration.levels):
        raise ValueError(
            "confidence cannot allow here for the bias of one draw for each item. Pass fresh=True "
            "to per_item, or sweep over seeds and use nasajax.seed_interval."
        )
    if levels.markov or not iteration.estimator.independent or output == "random":
        raise ValueError(
            "confidence needs independent samples at each step here, which Markov data and "
            "nested_spider lack, and an output other than 'random'. "
            "Sweep over seeds and use nasajax.seed_interval."
        )
    return intervals.t_quantile(confidence, bootstrap.PAIRS), True


def _differentiable(solution: Solution, subject: Subject, samples: int) -> Solution:
    """Each field gets its derivative when it is read, so that one that has none stops no other."""
    return solution._with(
        params=Deferred(lambda: derivatives.of_answer(samples, subject, solution.params)),
        objective=Deferred(lambda: derivatives.of_value(samples, subject, solution.objective)),
    )


def _trimmed(solution: Solution, length: int) -> Solution:
    """Drops the history's padding and, on a plain call, the part that the run never reached."""
    marks, entries = solution.history["step"], solution.history
    if not trees.traced(solution):
        entries = jax.device_get(entries)
        length = min(length, int(np.sum(entries["step"] <= int(solution.steps))))
    if length == len(marks):
        return solution
    entries = jax.device_put(jax.tree.map(lambda column: column[:length], entries))
    return solution._with(history=entries)


def _resumable(state: object, expected: State, steps: Scalar) -> State:
    if not isinstance(state, State):
        raise TypeError(f"state must be a solution's .state, not a {type(state).__name__}.")
    if trees.describe(state) != trees.describe(expected):
        raise ValueError(
            "state comes from a different problem. Resume with the same levels, shapes of params, "
            "constraint, optimizer, output and confidence, and a method with the same refinements, "
            "which setting beta changes."
        )
    if not trees.traced(state, steps):
        checks.count(int(state.iterate.iteration) + int(steps), "steps, with those taken,", 0)
    return trees.cast(state, expected)


def _report(solution: Solution, outcome: Outcome, subject: Subject) -> None:
    status = Status(int(solution.status))
    clamped = outcome.clamped if status == Status.BAD_DOMAIN else 0
    if status == Status.COMPLETED and outcome.near_limit:
        clamped = quality.objective(subject)[1]
    if clamped:
        raise SettingError(clamping(int(clamped)), solution)
    if status == Status.UNBOUNDED:
        raise SolveError(ADVICE[status], solution)
    if status >= Status.DIVERGED:
        what = {
            Status.DIVERGED: "diverged",
            Status.NON_FINITE: "turned non-finite",
            Status.BAD_SETTING: "met a bad setting",
            Status.BAD_INDEX: "met an index out of range",
        }[status]
        raise (SettingError if status >= Status.BAD_SETTING else SolveError)(
            f"The run {what} at step {solution.steps}. {ADVICE[status]} "
            "Its last good state is this error's .solution.state.",
            solution,
        )
    if int(solution.skipped):
        warnings.warn(
            f"{solution.skipped} of the steps met NaN or infinity and were skipped.",
            RuntimeWarning,
            stacklevel=5,
        )
