"""Portfolios by name: a DataFrame of returns goes in, and labelled weights come out."""

from __future__ import annotations  # Or `inspect` would look up names that are imported late.

import dataclasses
import difflib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from nasajax import problems
from nasajax._jax.trees import Array, Tree
from nasajax._levels.level import Level
from nasajax._methods.linasa import linasa
from nasajax._methods.method import steps_alone
from nasajax._run.health import Status
from nasajax._solve.solution import Solution
from nasajax._solve.solver import solve
from nasajax._support import checks
from nasajax.problems._returns import simulate
from nasajax.sets import Budget

if TYPE_CHECKING:
    import pandas as pd

ByColumn = ArrayLike | Mapping[Any, float | None] | None

_SIMULATED_ROWS = 100_000


def _cvar(gains: np.ndarray, alpha: float) -> float:
    threshold = np.quantile(-gains, alpha, method="inverted_cdf")
    return threshold + np.maximum(-gains - threshold, 0).mean() / (1 - alpha)


# For each risk: its levels, and its value on a series of returns.
_RISKS: dict[str, tuple[Callable[..., list[Level]], Callable[..., float]]] = {
    "std": (lambda r, a, _: problems.mean_deviation(r, a), lambda g, _: g.std()),
    "semi": (
        lambda r, a, _: problems.mean_deviation(r, a, semi=True),
        lambda g, _: np.sqrt(np.mean(np.maximum(g.mean() - g, 0) ** 2)),
    ),
    "variance": (lambda r, a, _: problems.mean_variance(r, a), lambda g, _: g.var()),
    "cvar": (problems.mean_cvar, _cvar),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Allocation:
    """A portfolio, with its figures per period on the table, or on 100,000 simulated rows."""

    weights: pd.Series
    mean: float
    risk: float
    turnover: float  # The sum of |weights - holdings|; NaN with no holdings.
    objective: float  # -mean + risk_aversion * risk + the cost of trading.
    solution: Solution

    def __repr__(self) -> str:
        held = self.weights[self.weights.abs() >= 5e-5].sort_values(ascending=False)
        status = Status(int(self.solution.status)).name.lower().replace("_", " ")
        traded = "" if np.isnan(self.turnover) else f", turnover {self.turnover:.3g}"
        listing = held.to_string(float_format="{:.2%}".format, max_rows=30)
        return (
            f"Allocation ({status}): mean {self.mean:.4g}, risk {self.risk:.4g}{traded}\n{listing}"
        )


def portfolio(
    returns: Any,
    risk_aversion: float = 1.0,
    *,
    risk: str = "std",
    alpha: float = 0.95,
    lower: ByColumn = 0.0,
    upper: ByColumn = None,
    groups: Mapping[Any, tuple[Sequence[Hashable], float | None, float | None]] | None = None,
    holdings: ByColumn = None,
    turnover_cost: ByColumn = 0.0,
    assets: Sequence[Hashable] | None = None,
    key: jax.Array | None = None,
    steps: int = 20_000,
    tol: float = 1e-6,
) -> Allocation:
    """Finds weights that sum to 1 and minimise -mean + risk_aversion * risk + trading costs.

    A table is solved in float64, to `tol`. A simulator is sampled for `steps` steps.

    Args:
      returns: a DataFrame or array with a column for each asset, or a function `key -> row`.
      risk_aversion: zero or more.
      risk: "std", "semi" (the semideviation), "variance" or "cvar".
      alpha: for CVaR, which is the mean loss in the worst 1 - alpha of periods.
      lower, upper: bounds on weights: a number, None for no bound, or a dict or Series by column.
        Columns that it leaves out get the default.
      groups: `{name: (columns, lower, upper)}`, limits on the summed weight of those columns.
      holdings: the current weights, by column. Columns left out are 0.
      turnover_cost: the cost of trading a unit of weight, as a return per period; may be by column.
      assets: the names of the columns, where `returns` has none.
      key: for the sampling. With none, it is `jax.random.key(0)`.
      steps, tol: as for `solve`. A table is also done once its excess is under 10 tol² of a typical
        asset's deviation, or for CVaR under tol / 1000 of it.
    """
    import pandas as pd

    if risk not in _RISKS:
        raise ValueError(f"risk must be one of {list(_RISKS)}, but is {risk!r}.")
    make_levels, measure = _RISKS[risk]
    simulated = callable(returns)
    with jax.enable_x64(jax.config.values["jax_enable_x64"] or not simulated):
        table = (
            simulate(returns, _SIMULATED_ROWS) if simulated else checks.array(returns, "returns")
        )
        # float32 data are widened too, or their rounding would limit the answer.
        wide = returns.astype(float) if hasattr(returns, "columns") else table.astype(float)
        levels = make_levels(returns if simulated else wide, risk_aversion, alpha)
        names = _Names(getattr(returns, "columns", assets), table.shape[1])

        low, high = (
            names.values(lower, "lower", 0.0, -np.inf),
            names.values(upper, "upper", np.inf, np.inf),
        )
        if (low > high).any():
            i = int(np.argmax(low > high))
            raise ValueError(
                f"Column {names.index[i]!r} has lower {low[i]:g} above upper {high[i]:g}."
            )
        limits = {
            g: (names.places(cols, f"group {g!r}"), a, b)
            for g, (cols, a, b) in (groups or {}).items()
        }
        held, cost = _trading(names, holdings, turnover_cost)
        weights_of, start, region = _variables(low, high, limits, held if cost.any() else None)

        cvar = risk == "cvar"
        # A riskless answer has no noise to measure tol against, and CVaR is all but a kink.
        near = tol / 1000 if cvar else 10 * tol**2
        solution = solve(
            _through(levels, weights_of, cost, cvar),
            (start, 0.0) if cvar else start,
            jax.random.key(0) if key is None else key,
            steps,
            constraint=(region, None) if cvar else region,
            tol=None if simulated else tol,
            atol=None if simulated else float(near * np.median(np.std(table, 0))) or None,
            # Exact passes finish a table, so a fit to its samples would only add compile time.
            method=linasa() if simulated else steps_alone(linasa()),
        )
        x = np.asarray(solution.params[0] if cvar else solution.params, float)
    if int(solution.status) == Status.NOT_CONVERGED:
        warnings.warn(f"The portfolio did not reach tol.\n{solution}", RuntimeWarning, stacklevel=2)

    weights = np.clip(weights_of(x), low, high)
    gains, trades = np.asarray(table) @ weights, np.abs(weights - held)
    mean, size = float(gains.mean()), float(measure(gains, alpha))
    turnover = np.nan if holdings is None else float(trades.sum())
    objective = float(risk_aversion * size - mean + cost @ trades)
    return Allocation(
        pd.Series(weights, names.index, name="weight"), mean, size, turnover, objective, solution
    )


class _Names:
    """Looks columns up by name."""

    def __init__(self, names: Any, count: int) -> None:
        import pandas as pd

        self.index = pd.Index(range(count) if names is None else names)
        if len(self.index) != count:
            raise ValueError(f"assets has {len(self.index)} names for {count} columns.")
        if self.index.has_duplicates:
            raise ValueError(f"Column {self.index[self.index.duplicated()][0]!r} appears twice.")

    def places(self, names: Any, what: str) -> np.ndarray:
        names = [names] if isinstance(names, str) else list(names)
        for name in names:
            if name not in self.index:
                known = {str(column).lower(): column for column in self.index}
                close = difflib.get_close_matches(str(name).lower(), known, 1)
                hint = f" Did you mean {known[close[0]]!r}?" if close else ""
                raise ValueError(f"{what} names {name!r}, which is not a column of returns.{hint}")
        return self.index.get_indexer(names)

    def values(self, given: Any, what: str, default: float, none: float) -> np.ndarray:
        """One number for each column, from a number, a list, or a mapping by name."""
        values = np.full(len(self.index), default)
        if hasattr(given, "items"):
            for name, value in given.items():
                value = none if value is None else value
                values[self.places([name], what)] = checks.array(
                    value, f"{what}[{name!r}]", infinite=True
                )
            return values
        given = checks.array(none if given is None else given, what, infinite=True)
        if given.shape not in ((), values.shape):
            raise ValueError(f"{what} has shape {given.shape}, for {values.size} columns.")
        values[:] = given
        return values


def _trading(
    names: _Names, holdings: ByColumn, turnover_cost: ByColumn
) -> tuple[np.ndarray, np.ndarray]:
    held = names.values(holdings, "holdings", 0.0, 0.0)
    cost = names.values(turnover_cost, "turnover_cost", 0.0, 0.0)
    if not np.all((cost >= 0) & np.isfinite(cost)):
        raise ValueError("turnover_cost must be finite, and zero or more.")
    if cost.any() and holdings is None:
        raise ValueError("turnover_cost needs holdings=, the weights to trade from.")
    if not abs(held.sum()) <= 2:
        raise ValueError(
            f"holdings sum to {held.sum():g}. Pass weights: divide by the total value."
        )
    return held, cost


def _variables(
    low: np.ndarray,
    high: np.ndarray,
    limits: Mapping[Hashable, tuple[np.ndarray, float | None, float | None]],
    held: np.ndarray | None,
) -> tuple[Callable[[Array], Array], np.ndarray, Budget]:
    """Returns the map from the solver's variables to weights, their start, and their set.

    With trading costs the variables are a row of purchases and a row of negative sales. The cost
    is then linear, with no kink to stand in the way of a certificate.
    """
    count = len(low)
    region = Budget(low, high, groups=limits).bind(low)
    if held is None:
        return (lambda x: x), np.full(count, 1 / count), region
    bounds = [np.stack([np.maximum(b - held, 0), np.minimum(b - held, 0)]) for b in (low, high)]
    shifted: dict[Hashable, Any] = {
        name: (
            np.r_[places, places + count],
            *(b if b is None else b - held[np.unique(places)].sum() for b in sides),
        )
        for name, (places, *sides) in limits.items()
    }
    region = Budget(bounds[0], bounds[1], 1 - held.sum(), groups=shifted)
    return (lambda x: held + x[0] + x[1]), np.zeros((2, count)), region


def _through(
    levels: list[Level], weights_of: Callable[[Array], Array], cost: np.ndarray, cvar: bool
) -> list[Level]:
    """The levels as functions of the solver's variables, with the cost of trading added."""

    def wrap(one: Level) -> Level:
        def fn(params: Tree, y: Tree, sample: Tree) -> Tree:
            x = params[0] if cvar else params
            value = one.fn((weights_of(x), params[1]) if cvar else weights_of(x), y, sample)
            return value + jnp.sum(cost * (x[0] - x[1])) if one is levels[-1] else value

        return one.replace(fn=fn)

    return [wrap(one) for one in levels] if cost.any() else levels
