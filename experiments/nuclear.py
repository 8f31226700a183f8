"""1000 × 1000 low-rank problems in a nuclear ball: ICG against projection by SVD.

Both get the same samples in a step, and the same grid of tau and beta. For each of several errors,
each is timed, warm, at the setting that reaches it in the fewest steps.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import nasajax as nj
from experiments.common import seconds, show

SIDE, GOALS, KEY = 1000, (0.1, 0.05, 0.03), jax.random.key(0)


def truth(rank, shift):
    left, right = np.random.default_rng(0).normal(size=(2, SIDE, rank))
    left[:, 0], right[:, 0] = (shift + f[:, 0] / (1 + 3 * shift) for f in (left, right))
    matrix = left @ right.T
    return jnp.asarray(matrix / np.sqrt(np.mean(matrix**2)))


def entries(key, shape):
    # One 32-bit word an entry: `randint` would cost as much as the rest of an ICG step.
    return jax.random.bits(key, shape) % SIDE**2


def completion():
    """The root mean squared error of noisy entries of a matrix of rank 5: two levels."""
    target = truth(5, 0)

    def observe(key):
        places = entries(key, (50_000,))
        return places, target.ravel()[places] + jax.random.normal(
            jax.random.fold_in(key, 1), places.shape
        )

    levels = [
        nj.level(lambda b, _, seen: jnp.mean((b.ravel()[seen[0]] - seen[1]) ** 2), observe),
        nj.level(lambda b, y, _: jnp.sqrt(y), domain=lambda y: jnp.maximum(y, 0.01)),
    ]
    return levels, target, jnp.zeros((SIDE, SIDE)), (3e-7, 1e-6)


def single_index():
    """y = <A, B>² + noise, B of rank 3, A with four entries of ±1/2."""
    target = truth(3, 1.5)  # Mostly positive, so that a constant start has its sign right.

    def observe(key):
        first, second, third = jax.random.split(key, 3)
        places, signs = entries(first, (4, 20_000)), jax.random.rademacher(second, (4, 20_000)) / 2
        return (
            places,
            signs,
            jnp.sum(target.ravel()[places] * signs, 0) ** 2
            + 0.3 * jax.random.normal(third, (20_000,)),
        )

    def loss(b, _, seen):
        places, signs, y = seen
        return jnp.mean((jnp.sum(b.ravel()[places] * signs, 0) ** 2 - y) ** 2)

    return [nj.level(loss, observe)], target, jnp.full((SIDE, SIDE), 0.5), (3e-6, 1e-5)


def race(levels, target, start, betas, constraint, limit):
    """Yields the steps and seconds to reach each goal, in mean squared error of the matrix."""

    def run(setting, steps, **options):
        options |= {"constraint": constraint, "output": "last", "progress": False}
        return nj.solve(levels, start, KEY, steps, method=nj.linasa(*setting), **options)

    def path(setting):
        try:
            found = run(
                setting, limit, record=lambda s: jnp.mean((s.params - target) ** 2), every=1
            )
        except nj.SolveError as error:
            found = error.solution
        return np.asarray(found.history["value"])

    paths = {s: path(s) for s in itertools.product((0.04, 0.1, 0.25), betas)}
    least = min(errors.min(initial=np.inf) for errors in paths.values())
    run(next(iter(paths)), 1)  # Compiles the timed call.
    for goal in GOALS:
        reached = [(1 + np.argmax(e <= goal), s) for s, e in paths.items() if np.any(e <= goal)]
        row = {"error": goal, "least error": least, "steps": np.nan, "seconds": np.nan}
        if reached:
            steps, setting = min(reached)
            row |= {"steps": steps, "seconds": seconds(functools.partial(run, setting, steps))}
        yield row


def main():
    for make in (completion, single_index):
        problem = make()
        ball = nj.sets.NuclearBall(np.linalg.norm(np.asarray(problem[1]), "nuc"))
        ways = {"SVD": (ball, 32), "ICG": (nj.icg(ball, delta=1e-3), 160)}
        frames = {
            n: pd.DataFrame(race(*problem, *way)).set_index("error") for n, way in ways.items()
        }
        table = pd.concat(frames, axis=1)
        table["speed-up"] = table["SVD", "seconds"] / table["ICG", "seconds"]
        show(make.__doc__, table)


if __name__ == "__main__":
    main()
