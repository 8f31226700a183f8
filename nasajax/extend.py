"""What you subclass or combine to write a method, a set, a penalty or a sampler of your own."""

from nasajax._conformance import check_method, check_sampler, check_set
from nasajax._core.estimator import Estimate, Estimator, Update
from nasajax._core.refinement import Fit, Pause, Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._core.step import Position, Step
from nasajax._jax import trees
from nasajax._levels.composition import BoundLevel, Composition, Linear, Move, chain_rule
from nasajax._levels.expectation import over_draws
from nasajax._methods.linasa import LiNASA, Proximal
from nasajax._methods.method import Method
from nasajax._methods.two_draws import GradientStep
from nasajax._refinements.adapt_beta import AdaptBeta
from nasajax._refinements.answer import FinalStep, FreshAverage, PlainObjective
from nasajax._refinements.for_optimizers import NoMomentum, SampleAhead
from nasajax._refinements.lead import Lead
from nasajax._refinements.metric import Metric
from nasajax._refinements.newton import Newton
from nasajax._refinements.reuse import Reuse
from nasajax._refinements.rounding import Rounding
from nasajax._refinements.trust import Trust
from nasajax._refinements.warm_up import Scouting, WarmUp
from nasajax._sampling.samplers import Sampler
from nasajax._support.counter import Counter
from nasajax.sets._base import Penalty, Set

__all__ = [
    "AdaptBeta",
    "BoundLevel",
    "Clock",
    "Composition",
    "Counter",
    "Estimate",
    "Estimator",
    "FinalStep",
    "Fit",
    "FreshAverage",
    "GradientStep",
    "Lead",
    "LiNASA",
    "Linear",
    "Method",
    "Metric",
    "Move",
    "Newton",
    "NoMomentum",
    "Pause",
    "Penalty",
    "PlainObjective",
    "Position",
    "Proximal",
    "Refinement",
    "Reuse",
    "Review",
    "Rounding",
    "SampleAhead",
    "Sampler",
    "Scouting",
    "Set",
    "Step",
    "Trust",
    "Update",
    "WarmUp",
    "chain_rule",
    "check_method",
    "check_sampler",
    "check_set",
    "over_draws",
    "trees",
]
