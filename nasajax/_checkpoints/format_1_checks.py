"""Tells a problem from that of a format 1 save, which has checksums but no probes."""

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._checkpoints import sums
from nasajax._checkpoints.marks import TABLE_ENTRIES
from nasajax._checkpoints.names import Header
from nasajax._core.iteration import Iterate, Iteration
from nasajax._jax import trees
from nasajax._jax.staging import is_staged
from nasajax._jax.trees import Tree
from nasajax._levels import nesting
from nasajax._methods.linasa import LiNASA

_MEMORIES = 10  # An estimate forgets a sample over about 1 / tau steps.
_DEVIATIONS = 12


def other_input(header: Header, program: Tree, chosen: Tree, named: dict[str, Tree]) -> str | None:
    """Compares checksums. `program` has all the call's numbers, and `chosen` the user's alone."""
    leaves = jax.tree.leaves(program)
    ours = sums.checksums(leaves)
    pairs = zip(ours, leaves, strict=True)
    inputs = {"data": sorted({n for n, leaf in pairs if np.size(leaf) >= TABLE_ENTRIES})}
    for name, checksums in (inputs | {n: sums.checksums(t) for n, t in named.items()}).items():
        if header["inputs"][name] != checksums:
            return name
    if header["software"][1] != jax.__version__:  # The same code may trace to other numbers.
        chosen = [node for node in jax.tree.leaves(chosen, is_staged) if not is_staged(node)]
    # A release may add a number or drop one. Where one has taken another's place, the user did it.
    theirs = set(header["program"][1:])
    replaced = theirs - set(ours) and set(sums.checksums(chosen)) - theirs
    return "numbers in its code" if replaced else None


def other_level(iteration: Iteration, start: Tree, key: jax.Array, state: Iterate) -> str | None:
    """Names a level whose stored estimate is far from its mean on the run's last samples.

    Only LiNASA's estimates of plain means keep up with x, so no others are judged.
    """
    levels = iteration.levels
    if (
        type(iteration.estimator) is not LiNASA
        or (levels.markov or nesting.indexed(levels) or levels[0].model_state is not None)
        or any(one.average.logarithmic or "io_callback" in one.fn.operations for one in levels)
        or state.skipped
    ):
        return None
    far = _far_off(iteration, trees.widen(start), key, state)
    return next((f"values of levels[{i}]" for i, flag in enumerate(far) if flag), None)


@jax.jit
def _far_off(iteration: Iteration, start: Tree, key: jax.Array, state: Iterate) -> list[jax.Array]:
    levels, x, w = iteration.levels, state.params, list(state.estimate.w)
    tau, steps = iteration.clock(state.iteration).tau, state.iteration - iteration.warm_up
    count = jnp.minimum(_MEMORIES / tau + 32, steps).astype(jnp.int32)
    # Levels that share a sampler may have traded samples.
    turns = max(map(len, levels.shared), default=1)
    sources = np.tile(np.arange(len(levels)), (turns, 1))
    for group in levels.shared:
        sources[:, group] = [np.roll(group, turn) for turn in range(turns)]

    def plugged_in(x: Tree, samples: list[Tree]) -> list[Tree]:
        values, y = [], None
        for level, sample in zip(levels, samples, strict=True):
            values.append(y := level.admit(level(x, y, sample)))
        return values

    def add(back: jax.Array, totals: Tree) -> Tree:
        drawn = levels.draw(key, state.iteration - 1 - back, 1)[0][0]
        taken = levels.take(drawn, state.sampler_states, x)[1]
        for order in sources:
            samples = [taken[i] for i in order]
            rows = zip(levels, [None, *w], samples, strict=False)
            now = plugged_in(x, samples)
            noise = trees.sub(now, w)
            values = [level(x, y, sample) for level, y, sample in rows]
            travel = trees.sub(plugged_in(start, samples), now)
            totals = trees.add(totals, (values, noise, trees.multiply(noise, noise), travel))
        return totals

    def far(stored: Tree, mean: Tree, noise: Tree, square: Tree, travel: Tree) -> jax.Array:
        variance = square - noise**2
        margin = _DEVIATIONS * jnp.sqrt(tau * variance) + (jnp.abs(travel) + jnp.abs(stored)) / 5
        # What does not vary has no scale by which to judge x's own jitter.
        return jnp.any((variance > 1e-3 * square) & (jnp.abs(stored - mean) > margin))

    totals = jax.lax.fori_loop(0, count, add, (trees.zeros(w),) * 4)
    means, *rest = trees.scale(1 / (count * turns), totals)
    means = [level.admit(mean) for level, mean in zip(levels, means, strict=True)]
    flags = jax.tree.map(far, w, means, *rest)
    return [jnp.array(jax.tree.leaves(own)).any() & (steps * tau > _MEMORIES) for own in flags]
