"""1000 × 1000 low-rank problems in a nuclear ball: ICG against projection by SVD.

Both get the same grid of tau and beta. The target is the error that the SVD method's best setting
has after `STEPS` steps, and each is then timed, warm, for the fewest steps that reach it.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import nasajax as nj
from experiments.common import best_of, show

SIDE, STEPS, KEY = 1000, 40, jax.random.key(0)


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
    return levels, target, jnp.zeros((SIDE, SIDE)), (3e-7, 1e-6, 3e-6)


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

    return [nj.level(loss, observe)], target, jnp.full((SIDE, SIDE), 0.5), (3e-6, 1e-5, 3e-5)


def compare(levels, target, start, betas):
    ball = nj.sets.NuclearBall(np.linalg.norm(np.asarray(target), "nuc"))
    constraints = {"SVD": (ball, STEPS), "ICG": (nj.icg(ball, delta=1e-3), 5 * STEPS)}
    goal = None
    for name, (constraint, limit) in constraints.items():

        def run(setting, steps, constraint=constraint):
            def error(snapshot):
                return jnp.mean((snapshot.params - target) ** 2)

            options = {
                "constraint": constraint,
                "output": "last",
                "record": error,
                "progress": False,
            }
            method, at = nj.linasa(*setting), range(1, steps + 1)
            try:
                return nj.solve(levels, start, KEY, steps, method=method, at=at, **options)
            except nj.SolveError as error:
                return error.solution

        paths = {
            s: np.asarray(run(s, limit).history["value"])
            for s in itertools.product((0.05, 0.1, 0.25), betas)
        }
        goal = goal or min(path.min() for path in paths.values())
        needed = {
            s: 1 + int(np.argmax(path <= goal)) for s, path in paths.items() if path.min() <= goal
        }
        best = min(needed, key=needed.get)
        took = best_of(lambda best=best, needed=needed: run(best, needed[best]).params, 2)
        yield {
            "step": name,
            "tau": best[0],
            "beta": best[1],
            "error": goal,
            "steps": needed[best],
            "seconds": took,
        }


def main():
    for problem in (completion, single_index):
        table = pd.DataFrame(compare(*problem()))
        table["× SVD"] = table["seconds"][0] / table["seconds"]
        show(problem.__doc__, table, index=False)


if __name__ == "__main__":
    main()
