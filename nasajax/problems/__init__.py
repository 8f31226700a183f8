"""Ready-made objectives. Each function but `propagate` returns a list of levels.

A model's function, such as `loss` or `score`, may take `key` and `state` as a level's may.
"""

from nasajax.problems._contrastive import contrastive
from nasajax.problems._graph import graph_network, propagate
from nasajax.problems._maml import maml
from nasajax.problems._ranking import average_precision, ndcg, partial_auc
from nasajax.problems._risk import mean_cvar, mean_deviation, mean_variance
from nasajax.problems._robust import entropic_risk, group_robust
from nasajax.problems._sine_chain import sine_chain, sine_chain_gradient
from nasajax.problems._survival import cox

__all__ = [
    "average_precision",
    "contrastive",
    "cox",
    "entropic_risk",
    "graph_network",
    "group_robust",
    "maml",
    "mean_cvar",
    "mean_deviation",
    "mean_variance",
    "ndcg",
    "partial_auc",
    "propagate",
    "sine_chain",
    "sine_chain_gradient",
]
