"""Checks labels, grades and group codes, in the forms that users hold them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nasajax._jax import trees
from nasajax._support import checks


def vector(values: ArrayLike, name: str, length: int | None = None) -> Any:
    """One number for each row. A single column counts as a vector."""
    values = checks.array(values, name)
    if values.shape[1:] not in ((), (1,)) or not values.ndim or length not in (None, len(values)):
        rows = "row" if length is None else f"of the {length} rows"
        raise ValueError(f"{name} needs one entry for each {rows}, but has shape {values.shape}.")
    return values.reshape(-1)


def _known(values: ArrayLike, name: str) -> np.ndarray:
    if trees.traced(values):
        raise ValueError(f"{name} sets shapes, so it cannot be traced or swept. Close over it.")
    return np.asarray(values)


def binary(y: ArrayLike, length: int) -> np.ndarray:
    """Which rows are positive."""
    mend = "Pass booleans, as in y == the_positive_label."
    given = _known(y, "y")
    if given.dtype.kind in "USO" and any(isinstance(label, str) for label in given.flat):
        raise ValueError(f"y holds text, and so does not say which class is positive. {mend}")
    y = np.asarray(vector(y, "y", length))
    classes = np.unique(y).tolist()
    if len(classes) < 2:
        raise ValueError(f"y needs both classes, but holds only {classes}.")
    if classes not in ([0, 1], [-1, 1]):
        raise ValueError(f"y must be 0 and 1, or -1 and 1, but holds {classes[:5]}. {mend}")
    return y > 0


def grades(relevance: ArrayLike, length: int) -> np.ndarray:
    """The gains 2^grade - 1."""
    relevance = np.asarray(vector(_known(relevance, "relevance"), "relevance", length), float)
    if relevance.min() < 0 or not 0 < relevance.max() <= 64:
        raise ValueError(
            f"relevance must lie from 0 to 64, and not all be 0, but runs from "
            f"{relevance.min():g} to {relevance.max():g}."
        )
    return np.exp2(relevance) - 1


class RiskSets:
    """Rows in order of time, events ahead of their censored ties, so that a risk set is a tail.

    For each event it has its place, where its risk set and its tied events begin, where those ties
    end, and the share of them that Efron's rule has taken out.
    """

    def __init__(self, time: ArrayLike, event: ArrayLike, length: int) -> None:
        time, event = (
            _known(time, "time"),
            np.asarray(vector(_known(event, "event"), "event", length)),
        )
        if time.dtype.kind in "mM":
            time = np.where(np.isnat(time), np.nan, time.view(np.int64))
        vector(time, "time", length)
        time = time.astype(float).ravel()  # Float32 would make ties of its own.
        if not np.isin(event, (0, 1)).all() or not event.any():
            raise ValueError(
                f"event must be booleans, or 0 and 1, with at least one event, but holds "
                f"{np.unique(event)[:5].tolist()}."
            )
        self.order = np.lexsort((event == 0, time))
        time, (self.places,) = time[self.order], np.nonzero(event[self.order])
        times = time[self.places]
        self.firsts = np.searchsorted(time, times)
        ties = np.searchsorted(times, times, "right") - np.searchsorted(times, times)
        self.ends, self.shares = self.firsts + ties, (self.places - self.firsts) / ties


class Groups:
    """Rows sorted by any codes, numbers or text, so that each group is one stretch."""

    def __init__(self, codes: ArrayLike, name: str, length: int) -> None:
        import pandas as pd  # Slow to import.

        codes = _known(codes, name)
        if codes.shape not in ((length,), (length, 1)):
            raise ValueError(
                f"{name} needs one entry for each of the {length} rows, but has shape "
                f"{codes.shape}."
            )
        # Numbered by first appearance, so that the choice of codes changes nothing.
        self.of_row = pd.factorize(codes.ravel())[0]
        if self.of_row.min() < 0:
            raise ValueError(f"{name} is missing at row {np.argmin(self.of_row)}.")
        self.order = np.argsort(self.of_row, kind="stable")
        self.sizes = np.bincount(self.of_row)
        self.starts = np.cumsum(self.sizes) - self.sizes

    @property
    def places(self) -> np.ndarray:
        """Each sorted row's place within its group."""
        return np.arange(len(self.order)) - np.repeat(self.starts, self.sizes)

    def ranks(self, gains: np.ndarray) -> np.ndarray:
        """Each row's rank in its group, from 1 for the highest gain. Ties share their mean."""
        import pandas as pd

        return pd.Series(-gains).groupby(self.of_row).rank().to_numpy()

    def ideal_gain(self, gains: np.ndarray, k: float = np.inf) -> np.ndarray:
        """Each group's discounted gain at its best order."""
        best = np.lexsort((-gains, self.of_row))
        return np.bincount(self.of_row[best], gains[best] * self.discounts(k))

    def discounts(self, k: float) -> np.ndarray:
        return (self.places < k) / np.log2(self.places + 2)
