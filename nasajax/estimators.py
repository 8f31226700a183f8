"""Estimators: how the levels' values w and the gradient z follow x."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nasajax import _trees
from nasajax._kernel import once
from nasajax._trees import Node, Scalar, Tree
from nasajax.chain import Chain, chain_rule

_MAX_ROLES = 3


class Estimate(NamedTuple):
    values: tuple[Tree, ...]  # w for each inner level, innermost first.
    objective: jax.Array  # w for the outermost level, which estimates F.
    gradient: Tree  # z.


class Sampled(NamedTuple):
    """What one step saw, before any averaging."""

    objective: jax.Array
    gradient: Tree


def blank(chain: Chain, x: Tree) -> Estimate:
    *values, objective = _trees.zeros(chain.shapes)
    return Estimate(tuple(values), objective, _trees.zeros(x))


class MovingAverage(Node):
    """NASA's estimator, or with `linearized` LiNASA's (arXiv 2008.10526).

        z⁺   = (1 - tau) z + tau (J_1 … J_T)ᵀ
        w_i⁺ = (1 - tau) w_i + tau G_i  [+ J_i (w_{i+1}⁺ - w_{i+1})]

    Every G and J is sampled at the old x and w.
    """

    static = ("linearized", "outermost")

    def __init__(self, linearized: bool) -> None:
        self.linearized = linearized
        self.outermost = (
            True  # Whether the last level's w, which never affects x, is corrected too.
        )

    def delay(self, chain: Chain) -> int:
        """How many averages stand between a move of x and the outermost level's input."""
        return 0 if self.linearized else len(chain.links) - 1

    def track(
        self,
        chain: Chain,
        old: Estimate,
        x: Tree,
        dx: Tree,
        samples: Tree,
        tau: Scalar,
        *,
        fresh: Scalar,
    ) -> tuple[tuple[Tree, ...], Sampled]:
        """Returns every level's w⁺, and the samples of F and its gradient."""
        values = (*old.values, old.objective)
        linears = chain.linearize(x, values, samples, fresh)
        updated, dy = [], None
        for i, (w, linear) in enumerate(zip(values, linears, strict=True)):
            new = _trees.toward(w, linear.value, tau)
            if self.linearized and (self.outermost or i < len(old.values)):
                new = _trees.add(new, linear.push(dx, dy))
            updated.append(once(chain.admit(i, new)))
            dy = _trees.scale(~fresh, _trees.sub(updated[-1], w))
        return tuple(updated), Sampled(linears[-1].value, chain_rule(linears))


class PlugIn(MovingAverage):
    """The biased control: each level is sampled at the sample of the one below, not at w."""

    def delay(self, chain: Chain) -> int:
        return 0

    def track(self, chain: Chain, *step: Any, fresh: Scalar) -> tuple[tuple[Tree, ...], Sampled]:
        return super().track(chain, *step, fresh=jnp.array(True))


def in_every_role(chain: Chain, samples: Tree) -> Tree:
    """Stacks rotations of the samples among the levels that share a sampler.

    Those samples are independent and alike, so each rotation is as valid a draw as the first.
    """
    roles = min(max(map(len, chain.twins)), _MAX_ROLES)
    stacks = [[sample] * roles for sample in samples]
    for group in chain.twins:
        for place, i in enumerate(group):
            stacks[i] = [samples[group[(place + turn) % len(group)]] for turn in range(roles)]
    return tuple(jax.tree.map(lambda *turns: jnp.stack(turns), *stack) for stack in stacks)
