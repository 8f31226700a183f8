"""Plain SGD on the composed samples, which is biased."""

import jax.numpy as jnp

from nasajax._core.estimator import Update
from nasajax._levels.composition import Composition, Draw, Move
from nasajax._methods.linasa import Proximal
from nasajax._methods.method import Method, Setting
from nasajax._methods.nasa import NASA


class PlugIn(NASA):
    """Samples each level at the sample of the one below, as if there were no estimates."""

    multilevel = False

    def delay(self, levels: Composition) -> int:
        return 0

    def update(self, levels: Composition, move: Move, *draws: Draw) -> Update:
        return super().update(levels, move._replace(fresh=jnp.array(True)), *draws)


def plug_in(tau: Setting = None, beta: Setting = None, *, theory: bool = False) -> Method:
    """Plain SGD with momentum on the composed samples. It is biased, and is here as a control.

    Its arguments and its step are `linasa`'s, so that the two differ in the estimator alone.
    """
    return Method(PlugIn(), Proximal(), tau, beta, theory=theory)
