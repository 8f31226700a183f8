"""Ready-made objectives. Each function returns a list of levels."""

from nasajax.problems._risk import mean_deviation

__all__ = ["mean_deviation"]
