"""The time and memory of a training step, on a large network and on many items."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import nasajax as nj
from experiments.common import seconds, show
from experiments.networks import initial, score

KEY = jax.random.key(0)


def own_loop(step, params, state, batch):
    """A user's jitted step. Returns a function that takes `steps` of them, and the bytes held."""
    carry = jax.tree.map(jnp.array, (params, state))
    step = jax.jit(step, donate_argnums=(0, 1)).lower(*carry, batch).compile()

    def run(steps):
        nonlocal carry
        for _ in range(steps):
            carry = step(*carry, batch)
        return carry

    memory = step.memory_analysis()
    return run, memory.argument_size_in_bytes + memory.temp_size_in_bytes


def optax_loop(levels, params, samples, tau=None):
    tx = optax.chain(nj.estimate_gradient(levels, tau, example=samples), optax.adam(1e-4))

    def step(params, state, batch):
        updates, state = tx.update(None, state, params, key=batch[0], samples=batch[1])
        return optax.apply_updates(params, updates), state

    return own_loop(step, params, tx.init(params), (KEY, samples))


def adam_loop(loss, params, batch):
    adam = optax.adam(1e-4)

    def step(params, state, batch):
        updates, state = adam.update(jax.value_and_grad(loss)(params, batch)[1], state)
        return optax.apply_updates(params, updates), state

    return own_loop(step, params, adam.init(params), batch)


def solve_loop(levels, params):
    return lambda steps: nj.solve(
        levels, params, KEY, steps, optimizer=optax.adam(1e-4), progress=False
    )


def per_step(runs, steps, rounds=3):
    """Seconds for each, timed in turns. Differencing two lengths leaves out a call's own cost."""
    lengths = steps // 4, steps
    times = [
        [[seconds(functools.partial(run, n)) for n in lengths] for run in runs]
        for _ in range(rounds)
    ]
    short, long = np.min(times, axis=0).T
    return (long - short) / (lengths[1] - lengths[0])


def large_network(batch):
    params = jax.device_put(initial([1024, 2560, 2560, 320, 1]))
    copy = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    X = np.random.default_rng(0).standard_normal((4096, 1024), np.float32)
    rows, halves = jnp.asarray(X[:batch]), nj.split_batch(jnp.asarray(X[:batch]))

    def loss(params, rows):
        return (score(params, rows) - rows[:, 0]) ** 2

    variance = [
        nj.level(lambda p, _, r: loss(p, r).mean(), nj.minibatch(X, batch // 2)),
        nj.level(lambda p, m, r: m + jnp.mean((loss(p, r) - m) ** 2), nj.minibatch(X, batch // 2)),
    ]
    moments = [
        nj.level(lambda p, _, r: ((v := loss(p, r)).mean(), (v**2).mean()), nj.minibatch(X, batch)),
        nj.level(lambda p, y, _: y[0] + y[1] - y[0] ** 2),
    ]
    problems = {
        "entropic risk": (nj.problems.entropic_risk(loss, X, 1.0, batch), [rows, None]),
        "mean, then variance": (variance, halves),
        "two moments": (moments, [rows, None]),
        "average precision": (nj.problems.average_precision(score, X, X[:, 0] > 1, batch), None),
    }
    plain, held = adam_loop(lambda p, r: loss(p, r).mean(), params, rows)
    for name, (levels, samples) in problems.items():
        ours, ours_held = optax_loop(levels, params, samples)
        times = per_step([plain, ours, solve_loop(levels, params)], 12)
        yield {
            "objective": name,
            "batch": batch,
            "Adam, ms": 1e3 * times[0],
            "own loop / Adam": times[1] / times[0],
            "solve / Adam": times[2] / times[0],
            "more copies": (ours_held - held) / copy,
        }


def many_items(count):
    params, rng = initial([6, 64, 1]), np.random.default_rng(0)
    X = rng.standard_normal((count, 6), np.float32)
    levels = [
        nj.per_item(
            lambda p, _, others, ids, rows: jnp.tanh(
                score(p, rows)[:, None] - score(p, others)
            ).mean(1),
            count,
            nj.minibatch(X, 64),
        ),
        nj.level(
            lambda p, y, batch: jnp.mean(y(*batch) ** 2), nj.minibatch((np.arange(count), X), 64)
        ),
    ]
    ids = rng.integers(count, size=64)
    ours, _ = optax_loop(levels, params, jax.device_put([X[:64], (ids, X[ids])]))
    times = per_step([ours, solve_loop(levels, params)], 4000)
    return {"items": count, "own loop, µs": 1e6 * times[0], "solve, µs": 1e6 * times[1]}


if __name__ == "__main__":
    show("Ten million parameters", pd.DataFrame(large_network(64)), index=False)
    show("Items", pd.DataFrame([many_items(10**power) for power in (4, 6, 7)]), index=False)
