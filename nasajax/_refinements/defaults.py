"""The lists that the named methods start from."""

from nasajax._core.estimator import Estimator
from nasajax._core.refinement import Refinement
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


def published() -> list[Refinement]:
    """With beta given: only what a paper leaves open."""
    return _preset(WarmUp(updates=1), Rounding(), FinalStep(penalties_only=True))


def untuned(estimator: Estimator, tau_given: bool) -> list[Refinement]:
    """With beta to be found."""
    return _preset(
        WarmUp(),
        Scouting() if tau_given else None,
        PlainObjective() if estimator.late else None,
        Reuse() if estimator.draws == 1 and not tau_given else None,
        Trust(),
        Lead() if estimator.late and estimator.momentum else None,
        Rounding(),
        AdaptBeta(),
        FreshAverage(),
        FinalStep(),
        *([Metric(), Newton()] if estimator.curvature and not tau_given else []),
    )


def for_optimizer(estimator: Estimator, tau_given: bool) -> list[Refinement]:
    """With an optimizer taking the steps, of a model that may be large."""
    return _preset(
        WarmUp(updates=1),
        *([PlainObjective(), SampleAhead()] if estimator.late else []),
        NoMomentum() if estimator.momentum and not tau_given else None,
        Rounding(max_size=0),
    )


def _preset(*items: Refinement | None) -> list[Refinement]:
    return [item.replace(preset=True) for item in items if item is not None]
