"""What `solve` returns."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax import trees
from nasajax._jax.deferred import Deferred
from nasajax._jax.trees import Array, Scalar, Tree
from nasajax._run.health import Status
from nasajax._run.loop import State
from nasajax._support.counter import Counter


class Costs(NamedTuple):
    """In samples."""

    step: int
    check: int  # One draw of each level.
    nests: tuple[tuple[int, int, tuple[int, ...]], ...]  # Places, draws in a step, and `costs`.
    fitted: bool  # Whether the answer is fitted to every step, at the last step's inner draws.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Solution:
    """A run's result. It is a pytree, so under `vmap` or `sweep` every field gains leading axes.

    `objective`, `excess` and `settled` take passes over samples, which are made when the field is
    first read, or when the whole solution leaves `jit` or a sweep.

    Attributes:
      params: the answer, by the rule of `output`. NaN if the run failed; `state.params` is then
        the last good point.
      objective: F at `params`, from whole tables or from samples that the run has not seen.
      excess: an estimate of F at `params` less the nearest minimum of F. It is infinite if F seems
        to have no lower bound, and NaN where none can be given.
      settled: whether that excess is about what sampling noise alone would leave after these
        steps, or a tolerance was met.
      gradient: the estimate z at the random iterate, or else at the last. After Newton's
        correction it is the gradient on the run's samples.
      status: a `Status`, as an array.
      steps: the steps taken, those before a resume included.
      history: what was recorded, by name, and under "step" the steps taken by then.
      state: pass it to `solve` to carry on.
      interval, objective_interval: with `confidence`, `(lower, upper)` for the optimal
        parameters and for the optimal value.
      stationarity: with a tolerance, what `tol` is compared with: the distance to the minimum, as
        a fraction of the distance by which one step's samples would miss it.
      gap: with a tolerance, the Frank-Wolfe gap, which bounds F - min F if F is convex. It is
        infinite on an unbounded set.
      exact: with a tolerance, whether the figures come from whole tables. If not, they come from
        fresh samples, and `stationarity` is an upper bound.
      passes: with a tolerance, the gradients that the finish took, counted in whole tables.
    """

    params: Tree
    objective: jax.Array
    excess: jax.Array
    settled: jax.Array
    gradient: Tree
    status: jax.Array
    steps: jax.Array
    history: dict[str, Tree]
    state: State
    costs: Costs = dataclasses.field(metadata={"static": True})
    interval: tuple[Tree, Tree] | None = None
    objective_interval: tuple[jax.Array, jax.Array] | None = None
    stationarity: jax.Array | None = None
    gap: jax.Array | None = None
    exact: jax.Array | None = None
    passes: jax.Array | None = None
    check_draws: jax.Array | None = None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return value.value if isinstance(value, Deferred) else value

    def _with(self, **changes: Any) -> Solution:
        """Unlike `dataclasses.replace`, it leaves deferred fields so."""
        return Solution(**vars(self) | changes)

    @property
    def ok(self) -> jax.Array:
        """False if the run failed, and `params` is NaN."""
        return self.status < Status.DIVERGED

    @property
    def model_state(self) -> Tree:
        """The model's state, such as batch statistics, after the last step."""
        return self.state.iterate.model_state

    @property
    def refinements(self) -> dict[str, Tree]:
        """The states of the method's refinements after the last step, by name."""
        return self.state.iterate.refinements

    @property
    def skipped(self) -> jax.Array:
        """The steps dropped because a sample was not finite."""
        return self.state.iterate.skipped

    @property
    def samples(self) -> Scalar:
        """Rows and keys drawn by all the levels, with inner draws, the warm-up and checks."""
        checks = 0 if self.check_draws is None else _large(self.check_draws)
        checks += _counted(self.state.iterate.estimator_state)
        total = _large(self.state.iterate.iteration) * self.costs.step + checks * self.costs.check
        for place, draws, costs in self.costs.nests:
            allocation = self.state.iterate.allocations[place]
            last: Any = _large(allocation.doublings)
            steps: Any = _large(allocation.steps)
            doublings = np.arange(steps.shape[-1])
            extra = (last[..., None] - doublings).clip(0) * self.costs.fitted
            for depth, cost in enumerate(costs[1:], 1):
                taken = (steps * 2 ** (depth * (doublings + extra))).sum(-1)
                total += cost * (draws * taken + checks * 2 ** (depth * last))
        return total

    @property
    def oracle_calls(self) -> Scalar:
        """Calls of the constraint's `lmo`."""
        return _counted(self.state.iterate.set_state) + 0 * self.samples

    def __repr__(self) -> str:
        known = isinstance(self.status, jax.Array | np.ndarray | np.generic)
        if not known or trees.traced(self.status, self.params):
            return f"Solution(params={self.params!r}, ...)"
        if np.ndim(self.status):
            codes, counts = np.unique(self.status, return_counts=True)
            tally = ", ".join(f"{n} {_words(code)}" for code, n in zip(codes, counts, strict=True))
            tally += f"; {np.sum(self.settled)} settled"
            return f"Solutions of shape {np.shape(self.status)}: {tally}. nasajax.table lists them."
        rows = "\n".join(f"  {name:<13}{text}" for name, text in self._rows())
        costs = f"{self.steps:,} steps, {self.samples:,} samples"
        return f"Solution: {_words(self.status)} after {costs}\n{rows}"

    def _rows(self) -> Iterator[tuple[str, str]]:
        yield (
            "objective",
            f"{self.objective:.8g} (exact)" if self.exact else f"{self.objective:.5g} (estimate)",
        )
        if self.objective_interval is not None:
            yield "  interval", "{:.5g} to {:.5g}".format(*self.objective_interval)
        if math.isfinite(self.excess):
            yield "excess", f"about {self.excess:.2g} above the nearest minimum"
        yield "params", _brief(self.params)
        if self.interval is not None and hasattr(self.params, "shape"):
            yield from zip(("  lower", "  upper"), map(_brief, self.interval), strict=True)
        if self.stationarity is not None and self.gap is not None:
            bound = "" if self.exact else "at most "
            yield "stationarity", f"{bound}{self.stationarity:.2g}"
            if math.isfinite(self.gap):
                yield "gap", f"{self.gap:.2g}"
        if self.passes:
            yield "finish", f"{self.passes:,.1f} passes over the data"
        if self.oracle_calls:
            yield "lmo calls", f"{self.oracle_calls:,}"
        if self.skipped:
            yield "skipped", f"{self.skipped:,} steps that met NaN or infinity"
        yield "next", self._advice()

    def _advice(self) -> str:
        if not self.ok:
            return ADVICE[int(self.status)]
        if self.status == Status.CONVERGED:
            return "Nothing: the tolerance is met."
        if math.isinf(self.excess):
            return ADVICE[Status.UNBOUNDED]
        if self.status == Status.NOT_CONVERGED:
            return _STALLED if self.exact else _MORE
        if math.isnan(self.excess):
            return "The excess is not known for this problem. Compare with a longer run."
        return _SETTLED if self.settled else _UNSETTLED


_SETTLED = (
    "Settled: what is left is sampling noise or rounding. More steps help only slowly, as ten "
    "times as many leave a tenth of the noise."
)
_UNSETTLED = (
    "Not settled: the excess is well above what sampling noise leaves, so more steps should help. "
    "Pass state= to take them. If they do not, leave the method unset, or F may have no minimum."
)
_MORE = (
    "Take more steps, by passing state=, or loosen the tolerance. Half the tol takes four times "
    "the steps, and half the atol twice."
)
_STALLED = (
    "Loosen the tolerance, or work in float64 (jax_enable_x64). At a kink of F a tight one cannot "
    "be met, and none can if F has no minimum, as between separated classes."
)
ADVICE: dict[int, str] = {
    Status.DIVERGED: (
        "Raise beta, lower tau, or leave both unset. If that fails, F may be unbounded below."
    ),
    Status.NON_FINITE: (
        "A level or its derivative gave NaN or infinity. Under a root, log or division, give the "
        "level a domain=; otherwise raise beta, and check the samples."
    ),
    Status.BAD_SETTING: (
        "Keep tau in (0, 1] and beta positive at every step of a schedule, and check that the "
        "constraint's set is not empty and that its project or lmo returns finite points."
    ),
    Status.BAD_INDEX: "The ids in y(ids) must run from 0 to one less than per_item's items.",
    Status.BAD_DOMAIN: "A level's domain changes its input at the answer. Move the domain's limit.",
    Status.UNBOUNDED: (
        "F is unbounded below on the samples drawn, so it has no minimum. Add a constraint or a "
        "penalty, or check F's sign. If the run was short, more steps may find a bound."
    ),
}


class SolveError(RuntimeError):
    """A run failed. `solution.state` is its last good state, from which `solve` can resume."""

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution


class SettingError(SolveError, ValueError):
    """A run failed on a setting whose value could not be checked beforehand."""


def _large(count: Scalar) -> Scalar:
    """A type that holds a product of counts: int64, or under a trace the widest float."""
    return jnp.asarray(count, float) if trees.traced(count) else np.asarray(count, np.int64)[()]


def _counted(state: Tree) -> Scalar:
    """The total of the counters in it."""
    leaves = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Counter))
    return sum(
        _large(c.high) * 2**16 * 2**16 + _large(c.low) for c in leaves if isinstance(c, Counter)
    )


def _words(status: Array) -> str:
    return Status(int(status)).name.lower().replace("_", " ")


def _brief(params: Tree) -> str:
    if not hasattr(params, "shape") or params.ndim > 1:
        return trees.describe(params)
    options: dict[str, Any] = {"threshold": 8, "max_line_width": 200}
    return np.array2string(np.asarray(params, float), formatter={"all": "{:.4g}".format}, **options)
