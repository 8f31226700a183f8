"""Small problems with known answers."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import nasajax as nj
from nasajax._certify import quality
from nasajax._refinements import defaults
from nasajax._solve import outcome

KEY = jax.random.key(0)
TARGET = np.array([1.0, -2.0, 0.5])
START = np.zeros(3)
FIXED = nj.linasa(0.05, 2.0)


def noise(key):
    return jax.random.normal(key, (3,))


def bowl(target=TARGET, sigma=0.5):
    """F = |x - target|² / 2. The plug-in gradient is biased: its zero is target / (1 + sigma²)."""
    return [
        nj.level(lambda x, _, e: x * (1 + sigma * e), noise),
        nj.level(lambda x, y, _: jnp.sum((y - target) ** 2) / 2),
    ]


def returns(rows=500, assets=5, seed=0):
    rng = np.random.default_rng(seed)
    market = rng.normal(size=(rows, 1))
    return 1e-3 + 0.01 * (market / 2 + rng.normal(size=(rows, assets)) * np.linspace(1, 2, assets))


def written_out(table, size=4):
    """Mean-deviation as a user writes it."""
    rows = nj.minibatch(table, size)
    return [
        nj.level(lambda x, _, r: jnp.mean(r @ x), rows),
        nj.level(lambda x, m, r: (m, jnp.mean((m - r @ x) ** 2)), rows),
        nj.level(
            lambda x, y, _: -y[0] + jnp.sqrt(y[1]), domain=lambda y: (y[0], jnp.maximum(y[1], 1e-8))
        ),
    ]


def primitives(fn, *args):
    from nasajax._jax.staging import equations

    return {e.primitive.name for e in equations(jax.make_jaxpr(fn)(*args).jaxpr)}


def steps_only():
    """A context in which the default lacks the refinements that review a run."""
    untuned = defaults.untuned
    return mock.patch.object(
        defaults, "untuned", lambda *args: [one for one in untuned(*args) if not one.reviews]
    )


def unjudged():
    """A context in which a solution's excess is unknown, unless it has a tolerance."""

    def unknown(subject, status):
        return quality.Quality(jnp.nan * jnp.sum(subject.flat), status < 0)

    return mock.patch.object(outcome, "final_quality", unknown)
