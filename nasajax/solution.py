"""What `solve` returns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nasajax import _trees
from nasajax._trees import Tree
from nasajax.health import Status
from nasajax.loop import State
from nasajax.steps import oracle_calls


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Solution:
    """A run's result. It is a pytree, so under `vmap` or `sweep` every field gains leading axes.

    Attributes:
      params: the answer, by the rule of `output`. NaN if the run failed; `state.params` is then
        the last good point.
      objective: the running estimate of F, by the same rule.
      gradient: the estimate z at the random iterate, or else at the last.
      status: a `Status`, as an array.
      steps: the steps taken, those before a resume included.
      history: what was recorded, by name, and under "step" the steps taken by then.
      state: pass it to `solve` to carry on.
    """

    params: Tree
    objective: jax.Array
    gradient: Tree
    status: jax.Array
    steps: jax.Array
    history: dict[str, Tree]
    state: State
    samples_per_step: int = dataclasses.field(metadata={"static": True})

    @property
    def ok(self) -> Any:
        """False if the run diverged, turned non-finite or had a bad setting."""
        return self.status < Status.DIVERGED

    @property
    def skipped(self) -> Any:
        """The steps dropped because a sample was not finite."""
        return self.state.iterate.skipped

    @property
    def samples(self) -> Any:
        """Rows and keys drawn by all the levels, warm-up included."""
        return _large(self.state.iterate.iteration) * self.samples_per_step

    @property
    def oracle_calls(self) -> Any:
        """Calls of the constraint's `lmo`."""
        counters = oracle_calls(self.state.iterate.inner)
        return sum((_large(c.high) * 2**16 * 2**16 + _large(c.low) for c in counters), 0 * self.samples)

    def __repr__(self) -> str:
        if not all(isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in jax.tree.leaves(self)) or _trees.traced(self):
            return f"Solution(params={self.params!r}, ...)"
        if np.ndim(self.status):
            codes, counts = np.unique(self.status, return_counts=True)
            tally = ", ".join(f"{n} {_words(code)}" for code, n in zip(codes, counts, strict=True))
            return f"Solutions of shape {np.shape(self.status)}: {tally}. nasajax.table lists them."
        lines = [
            f"Solution: {_words(self.status)} after {self.steps:,} steps and {self.samples:,} samples",
            f"  objective  {self.objective:.6g} (running estimate)",
            f"  params     {_brief(self.params)}",
        ]
        if self.oracle_calls:
            lines.append(f"  lmo calls  {self.oracle_calls:,}")
        if self.skipped:
            lines.append(f"  skipped    {self.skipped:,} steps whose samples were not finite")
        if int(self.status) in ADVICE:
            lines.append(f"  {ADVICE[int(self.status)]}")
        return "\n".join(lines)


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
}


class SolveError(RuntimeError):
    """A run failed. `solution.state` is its last good state, from which `solve` can resume."""

    def __init__(self, message: str, solution: Solution | None = None) -> None:
        super().__init__(message)
        self.solution = solution


class SettingError(SolveError, ValueError):
    """A run failed on a setting whose value could not be checked beforehand."""


def _large(count: Any) -> Any:
    """A type that holds a product of counts: int64, or under a trace the widest float."""
    return jnp.asarray(count, float) if _trees.traced(count) else np.asarray(count, np.int64)[()]


def _words(status: Any) -> str:
    return Status(int(status)).name.lower().replace("_", " ")


def _brief(params: Tree) -> str:
    if not hasattr(params, "shape") or params.ndim > 1:
        return _trees.describe(params)
    options: dict[str, Any] = {"threshold": 8, "max_line_width": 200}
    return np.array2string(np.asarray(params, float), formatter={"all": "{:.4g}".format}, **options)
