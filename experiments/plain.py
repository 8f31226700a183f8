"""The benchmarks' peers: the same work, written directly in JAX, NumPy or PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nasajax._sampling.samplers import Markov, Simulator
from nasajax._sampling.tables import Minibatch


def _sample(level, key, x):
    sampler = level.sampler
    if isinstance(sampler, Minibatch):
        rows = jax.random.randint(key, (sampler.size,), 0, sampler.rows)
        return jax.tree.map(lambda column: column[rows], sampler.data)
    if isinstance(sampler, Markov):  # One move costs what any other does.
        return sampler.step(sampler.state, x, key)[1]
    return sampler.simulate(key) if isinstance(sampler, Simulator) else key


def _functions(levels, keys):
    """Each level at a fresh sample, as a function of (x, y)."""

    def at(level, key, x, y, *request):
        extras = {"key": key} if level.needs else {}
        y = y if level.domain is None else level.domain(y)
        return level.fn(x, y, _sample(level, key, jax.lax.stop_gradient(x)), *request, **extras)

    return [functools.partial(at, level, key) for level, key in zip(levels, keys, strict=True)]


def _mix(*terms):
    """The sum of weights times pytrees, given in turn."""
    return jax.tree.map(lambda *v: sum(map(jnp.multiply, terms[::2], v, strict=True)), *terms[1::2])


def _gradient(fns, x, w):
    gradient, cotangent = 0 * x, 1.0
    for fn, y in reversed(list(zip(fns, [None, *w], strict=True))):
        direct, cotangent = jax.vjp(fn, x, y)[1](cotangent)
        gradient += direct
    return gradient


def nested(levels, x, key, steps, method="linasa", project=lambda x: x, tau=0.01, beta=3.0):
    """One run of a method, with no guards, no average and no history."""

    def step(i, carry):
        x, w, z = carry
        first, second = jax.random.split(jax.random.fold_in(key, i), (2, len(levels)))
        fns, moved = _functions(levels, first), x + tau * (project(x - z / beta) - x)
        new = []
        for fn, own, y in zip(fns, w, [None, *w], strict=False):
            later = new[-1] if new else None
            if method == "linasa":
                value, shift = jax.jvp(fn, (x, y), _mix(1, (moved, later), -1, (x, y)))
                new.append(_mix(1 - tau, own, tau, value, 1, shift))
            elif method == "tscgd":
                beyond = _mix(1 - 1 / tau, (x, y), 1 / tau, (moved, later))
                new.append(_mix(1 - tau, own, tau, fn(*beyond)))
            elif method in ("scsc", "storm"):
                new.append(_mix(1 - tau, own, 1, fn(moved, later), tau - 1, fn(x, y)))
            else:
                new.append(
                    fn(x, later) if method == "plug_in" else _mix(1 - tau, own, tau, fn(x, y))
                )
        if method in ("linasa", "nasa", "plug_in"):
            z += tau * (_gradient(fns, x, new if method == "plug_in" else w) - z)
        else:
            fns = _functions(levels, second)
            kept = (1 - tau) * (z - _gradient(fns, x, w)) if method == "storm" else 0
            z = kept + _gradient(fns, moved, new)
        return moved, new, z

    w = []
    for fn in _functions(levels, jax.random.split(key, len(levels)))[:-1]:
        w.append(fn(x, w[-1] if w else None))
    return jax.lax.fori_loop(0, steps, step, (x, w, 0 * x))[0]


def plug_in_adam(levels, params, key, steps):
    """Ordinary, biased training on the same batches: the least that any method could cost."""
    adam = optax.adam(1e-3)

    def loss(x, key):
        y = None
        for level, fn in zip(
            levels, _functions(levels, jax.random.split(key, len(levels))), strict=True
        ):
            y = fn(x, y) if level.items is None else functools.partial(fn, x, y)
        return y

    def step(i, carry):
        updates, state = adam.update(jax.grad(loss)(carry[0], jax.random.fold_in(key, i)), carry[1])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, adam.init(params)))[0]


def eager_linasa(xp, table, runs, steps, tau=0.01, beta=3.0):
    """Mean-deviation on the simplex in NumPy or PyTorch, with the runs along the first axis."""
    rows, assets = table.shape
    x, z = xp.zeros_like(table[:runs]) + 1 / assets, xp.zeros_like(table[:runs])
    mean, variance, counts = 0 * x[:, :1], 0 * x[:, :1] + 1, xp.ones_like(x).cumsum(1)
    for first, second in xp.asarray(np.random.default_rng(0).integers(rows, size=(steps, 2, runs))):
        a, b, target = table[first], table[second], x - z / beta
        ordered = -(np.sort(-target, 1) if xp is np else xp.sort(-target, 1).values)
        dx = tau * ((target - xp.amax((ordered.cumsum(1) - 1) / counts, 1)[:, None]).clip(0) - x)
        error = mean - (b * x).sum(1)[:, None]
        z += tau * (error / variance**0.5 * (a - b) - a - z)
        dm = tau * ((a * x).sum(1)[:, None] - mean) + (a * dx).sum(1)[:, None]
        variance += tau * (error**2 - variance) + 2 * error * (dm - (b * dx).sum(1)[:, None])
        x, mean, variance = x + dx, mean + dm, variance.clip(1e-4)
    return x
