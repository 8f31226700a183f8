"""Linearized NASA (Balasubramanian, Ghadimi and Nguyen, arXiv 2008.10526)."""

from nasajax._core.estimator import Estimator, Update
from nasajax._core.schedule import Clock
from nasajax._core.step import Position, Step
from nasajax._jax import trees
from nasajax._jax.trees import Tree
from nasajax._levels.composition import Composition, Draw, Move
from nasajax._methods.method import Method, Setting
from nasajax.sets._base import Set


class Proximal(Step):
    """u = project(x - z / beta), and x⁺ = x + tau (u - x)."""

    pauses = True

    def move(self, at: Position, z: Tree, region: Set, clock: Clock) -> Position:
        tau, length = clock.tau, 1 / clock.beta
        u, at = at.project(trees.sub(at.x, trees.scale(length, z)), length, region, clock)
        return at.plus(trees.scale(tau, trees.sub(u, at.x)), kept=1 - tau)


class LiNASA(Estimator):
    """With G_i and J_i sampled at the old x and w, and w_{i+1} the estimate of the level below:

    w_i⁺ = (1 - tau) w_i + tau G_i + J_i (w_{i+1}⁺ - w_{i+1})
    z⁺   = (1 - tau) z + tau (J_1 … J_T)ᵀ
    """

    late = per_item = curvature = True

    def update(self, levels: Composition, move: Move, *draws: Draw) -> Update:
        linears = levels.linearize(move.x, move.w, draws[0], move)  # Each G_i and J_i.
        changes, dw = [], None
        for level, w, linear in zip(levels, move.w, linears, strict=True):
            dw = level.change(w, linear.value, move, shift=linear.push(move.dx, dw))
            changes.append(dw)
        return Update.of(linears, changes, tau=move.tau)  # z moves toward the product of the J_i.


def linasa(tau: Setting = None, beta: Setting = None, *, theory: bool = False) -> Method:
    """Linearized NASA, the default method. It needs one sample of each level per step.

        u    = project(x - z / beta)
        x⁺   = x + tau (u - x)
        z⁺   = (1 - tau) z + tau (J_1 … J_T)ᵀ
        w_i⁺ = (1 - tau) w_i + tau G_i + J_i (w_{i+1}⁺ - w_{i+1})

    Print the result to see what it adds to the paper (arXiv 2008.10526).

    Args:
      tau: the averaging weight, in (0, 1]. A number, an Optax schedule, or None to have it chosen.
      beta: the proximal weight, likewise. With no constraint, the step size is tau / beta.
      theory: choose the theorem's settings for what is None: tau = steps^-1/2 and beta = √T, or
        with Markov data tau_k = (steps + k)^-3/5.
    """
    return Method(LiNASA(), Proximal(), tau, beta, theory=theory)
