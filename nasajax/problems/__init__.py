"""Ready-made objectives. Each function returns a list of levels."""

from nasajax.problems._risk import mean_cvar, mean_deviation, mean_variance
from nasajax.problems._sine_chain import sine_chain, sine_chain_gradient

__all__ = ["mean_cvar", "mean_deviation", "mean_variance", "sine_chain", "sine_chain_gradient"]
