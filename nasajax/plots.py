"""Plots of runs, sweeps and rate studies. They need matplotlib: `pip install ".[plot]"`.

Each draws on `ax`, or on a new figure, and returns the axes.
"""

from __future__ import annotations  # Or `inspect` would look up names that are imported late.

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from nasajax._solve.solution import Solution
from nasajax._sweep.rates import RateStudy

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


def convergence(
    solutions: Solution | Mapping[str, Solution],
    name: str = "objective",
    *,
    optimum: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A recorded scalar against steps. Many runs are drawn as a median in a 10-90% band.

    Args:
      solutions: a solution, from `solve` or `sweep`, or several by label.
      name: the entry of the history.
      optimum: if given, the distance from it is drawn, on logarithmic axes.
    """
    ax, lines = _axes(ax), {}
    for label, solution in _labelled(solutions).items():
        history = solution.history
        if name not in history or np.shape(history[name]) != np.shape(history["step"]):
            raise ValueError(
                f"The history has no scalar {name!r}; it has {list(history)}. See record=."
            )
        steps, values = (
            np.reshape(history[n], (-1, history["step"].shape[-1])) for n in ("step", name)
        )
        lines[label] = _band(
            ax, steps[0], list((values if optimum is None else abs(values - optimum)).T)
        )
    if optimum is not None:
        ax.set(xscale="log", yscale="log")
    return _label(ax, "step", name if optimum is None else f"|{name} − optimum|", lines)


def sweep(
    table: pd.DataFrame, x: str, y: str, *, by: str | None = None, ax: Axes | None = None
) -> Axes:
    """A column of `nasajax.table` against a swept axis: the median over seeds in a 10-90% band.

    Failed runs, which are NaN, are left out, and a cross on the top edge marks where they were.

    Args:
      table: from `nasajax.table`.
      x, y: the names of an axis and of a column.
      by: another axis, to draw a line for each of its values.
    """
    ax, lines, frame = _axes(ax), {}, table.reset_index()
    for name in (x, y, by or x):
        if name not in frame:
            raise ValueError(f"The table has no {name!r}. It has {list(frame)}.")
    for value, rows in frame.groupby(by) if by else [(None, frame)]:
        places, groups = zip(*rows.groupby(x)[y], strict=True)
        line = lines[f"{by} = {value}" if by else ""] = _band(ax, places, groups, marker="o")
        failed = [place for place, group in zip(places, groups, strict=True) if group.isna().any()]
        style: dict[str, Any] = {
            "color": line.get_color(),
            "transform": ax.get_xaxis_transform(),
            "clip_on": False,
        }
        ax.plot(failed, [1] * len(failed), "x", **style)
    for values, set_scale in ((frame[x], ax.set_xscale), (frame[y], ax.set_yscale)):
        if values.dtype.kind in "fiu" and 0 < 20 * values.min() < values.max():
            set_scale("log")
    return _label(ax, x, y, lines)


def rates(
    studies: RateStudy | Mapping[str, RateStudy],
    against: str = "steps",
    *,
    ax: Axes | None = None,
) -> Axes:
    """E V against "steps", "samples" or "oracle_calls". Dashes are V's 95% quantile."""
    ax, lines = _axes(ax), {}
    for label, study in _labelled(studies).items():
        rows, slope = study.table(), study.slope(against)
        (line,) = ax.loglog(rows[against], rows["mean"], marker="o")
        ax.loglog(rows[against], rows["q95"], "--", color=line.get_color(), linewidth=0.8)
        lines[f"{label}: {slope.value:+.2f}".removeprefix(": ")] = line
    return _label(ax, against.replace("_", " "), "V at the random iterate", lines)


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def _labelled[Item: (Solution, RateStudy)](items: Item | Mapping[str, Item]) -> Mapping[str, Item]:
    return items if isinstance(items, Mapping) else {"": items}


def _band(ax: Axes, x: ArrayLike, groups: Iterable[ArrayLike], **style: Any) -> Line2D:
    finite = [group[np.isfinite(group)] for group in map(np.asarray, groups)]
    rows = [np.quantile(g, [0.1, 0.5, 0.9]) if g.size else [np.nan] * 3 for g in finite]
    low, middle, high = np.array(rows).T
    (line,) = ax.plot(x, middle, **style)
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def _label(ax: Axes, x: str, y: str, lines: Mapping[str, Line2D]) -> Axes:
    """Users' names stay text: "$" starts no formula, and "_" hides nothing from the legend."""
    texts = [ax.set_xlabel(x), ax.set_ylabel(y)]
    if list(lines) != [""]:
        texts += (
            legend := ax.legend(lines.values(), ["-"] * len(lines), fontsize="small")
        ).get_texts()
        for text, label in zip(legend.get_texts(), lines, strict=True):
            text.set_text(str(label))
    for text in texts:
        text.set_parse_math(False)
    return ax
