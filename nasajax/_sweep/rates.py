"""Measures how fast V falls with the length of a run, as the theorems state it."""

from __future__ import annotations  # Or `inspect` would look up names that are imported late.

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from nasajax._certify.diagnostics import diagnose
from nasajax._certify.stationarity import lyapunov
from nasajax._jax.trees import Tree
from nasajax._levels.level import Levels
from nasajax._methods.linasa import linasa
from nasajax._methods.method import Method
from nasajax._solve.solver import solve
from nasajax._support import checks
from nasajax._sweep.sweeps import sweep
from nasajax.sets._icg import bind_constraint
from nasajax.sets._product import Constraint

if TYPE_CHECKING:
    import pandas as pd

_STRATA = 48
_RESAMPLES = 2000


class Slope(NamedTuple):
    """A least-squares slope on logarithmic axes, in a 95% bootstrap interval over seeds."""

    value: float
    lower: float
    upper: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.lower:+.2f}, {self.upper:+.2f}]"


@dataclasses.dataclass(frozen=True, repr=False)
class RateStudy:
    """V along runs of several lengths. A failed run's V is infinite."""

    steps: np.ndarray
    samples: np.ndarray
    oracle_calls: np.ndarray
    values: np.ndarray  # V, by length, seed and stretch of the run.
    weights: np.ndarray  # The chance that the random iterate falls in that stretch.

    @property
    def means(self) -> np.ndarray:
        """E V for each length and seed, over the choice of the random iterate."""
        return np.sum(np.where(self.weights > 0, self.values, 0) * self.weights, axis=-1)

    def quantile(self, q: float) -> np.ndarray:
        """For each length, a quantile of V over seeds and the choice of the random iterate."""
        pairs = zip(self.values, self.weights, strict=True)
        return np.array([np.quantile(v, q, weights=w, method="inverted_cdf") for v, w in pairs])

    def slope(self, against: str = "steps") -> Slope:
        """The slope of E V against "steps", "samples" or "oracle_calls"."""
        if against not in ("steps", "samples", "oracle_calls") or not np.all(
            getattr(self, against)
        ):
            raise ValueError(f"There is no count of {against!r} to take a slope against.")
        x, means = np.log(getattr(self, against)), self.means
        if not np.isfinite(means).all():
            return Slope(np.nan, np.nan, np.nan)
        seeds = means.shape[1]
        resampled = means[:, np.random.default_rng(0).integers(seeds, size=(_RESAMPLES, seeds))]
        lower, upper = np.quantile(np.polyfit(x, np.log(resampled.mean(-1)), 1)[0], [0.025, 0.975])
        return Slope(float(np.polyfit(x, np.log(means.mean(-1)), 1)[0]), float(lower), float(upper))

    def table(self) -> pd.DataFrame:
        """For each length: its costs, the mean and quantiles of V, and the runs that failed."""
        import pandas as pd

        costs = {name: getattr(self, name) for name in ("steps", "samples", "oracle_calls")}
        quantiles = {f"q{q}": self.quantile(q / 100) for q in (50, 95, 99)}
        failed = np.isinf(self.means).sum(1)
        return pd.DataFrame({**costs, "mean": self.means.mean(1), **quantiles, "failed": failed})

    def __repr__(self) -> str:
        return f"{self.table().to_string(index=False)}\nslope against steps: {self.slope()}"


def rate_study(
    levels: Levels,
    params: Tree,
    key: jax.Array,
    steps: Sequence[int],
    *,
    method: Method | None = None,
    constraint: Constraint = None,
    seeds: int = 32,
    gradient: Callable[[Tree], Tree] | None = None,
    draws: int = 4096,
) -> RateStudy:
    """Runs a method for each number of `steps`, and measures V at the theorems' random iterate.

    Rare early iterates carry much of E V, and one draw per seed would miss them. So V is taken in
    each of 48 stretches of every run, spaced geometrically, and weighed by the stretch's chance.

    Args:
      levels, params, key, constraint: as for `solve`.
      steps: two or more lengths of run, best spread over two decades or more.
      method: by default `linasa(theory=True)`.
      seeds: the runs of each length.
      gradient: the true ∇F, as a function of the parameters. By default `diagnose` finds it.
      draws: for `diagnose`. Its sampling error, about variance / draws, is a floor under V.
    """
    lengths = sorted({checks.count(n, "steps") for n in np.ravel(steps)})
    if len(lengths) < 2:
        raise ValueError("A rate needs two lengths of run or more, such as steps=[1000, 100_000].")
    params, method = checks.parameters(params), method or linasa(theory=True)
    region = bind_constraint(constraint, params)

    def measure(key: jax.Array, x: Tree, z: Tree) -> jax.Array:
        if gradient is None:
            return diagnose(levels, x, key, constraint=region, z=z, draws=draws).lyapunov
        return lyapunov(region, x, z, gradient(x))

    def study(n: int) -> tuple[int, int, int, np.ndarray, np.ndarray]:
        # Each stretch gets one step and a geometric share of the rest.
        count = min(_STRATA, lengths[0])
        ends = np.geomspace(1, n - count + 1, count + 1)[1:].round() + np.arange(count)
        widths = np.diff(ends, prepend=0)
        middles = (ends - widths // 2).astype(int)

        def run(key: jax.Array) -> Tree:
            running, measuring = jax.random.split(key)
            options: Any = {
                "output": "last",
                "record": ("params", "gradient", "tau"),
                "at": middles,
            }
            solution = solve(
                levels, params, running, n, method=method, constraint=region, **options
            )
            path = solution.history["params"], solution.history["gradient"]
            values = jax.lax.map(lambda point: measure(measuring, *point), path)
            return (
                values,
                solution.history["tau"],
                solution.ok,
                solution.samples,
                solution.oracle_calls,
            )

        values, tau, ok, samples, calls = (np.asarray(a, float) for a in sweep(run, key, seeds))
        weights = np.where(ok[:, None], tau, 1) * widths
        weights /= weights.sum(1, keepdims=True)
        return (
            n,
            round(samples.max()),
            round(calls.mean()),
            np.where(ok[:, None], values, np.inf),
            weights,
        )

    return RateStudy(*map(np.array, zip(*map(study, lengths), strict=True)))
