"""What every method must do. float64 is covered where each is checked against its rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from tests.common import KEY, TARGET, noise

METHODS = ["linasa", "nasa", "tscgd", "scsc", "nested_spider", "storm"]
START = {"free": jnp.zeros(1), "boxed": jnp.zeros(2)}
REGION = {"free": None, "boxed": nj.sets.Box(-1, 1)}
BEST = {"free": jnp.array([1.0]), "boxed": jnp.array([-1.0, 0.5])}
pytestmark = pytest.mark.parametrize("name", METHODS)


def levels(sigma=0.5):
    return [
        nj.level(lambda x, _, e: jnp.append(x["free"], x["boxed"]) * (1 + sigma * e), noise),
        nj.level(lambda x, y, _: jnp.sum((y - TARGET) ** 2) / 2),
    ]


def run(name, key, steps=8000, sigma=0.5, **options):
    method = getattr(nj, name)()
    return nj.solve(levels(sigma), START, key, steps, method=method, constraint=REGION, **options)


def test_it_converges_at_its_defaults_resumes_exactly_and_compiles_once(name, compilations):
    whole = run(name, KEY)
    chex.assert_trees_all_close(whole.params, BEST, atol=0.03)
    chex.assert_trees_all_equal_dtypes(whole.params, START)
    rest = run(name, KEY, 7001, state=run(name, KEY, 999).state)
    chex.assert_trees_all_equal(rest.state, whole.state)
    with compilations() as seen:
        run(name, jax.random.key(1), 500, sigma=0.1)
    assert not seen


def test_it_converges_under_jit_and_vmap(name):
    batched = jax.jit(jax.vmap(lambda key: run(name, key, record=None).params))
    keys = jax.random.split(KEY, 4)
    found = jax.tree.map(lambda leaf: leaf.mean(0), batched(keys))
    chex.assert_trees_all_close(found, BEST, atol=0.02)


def test_it_converges_as_an_optax_transformation(name):
    tx = nj.as_optax(levels(), getattr(nj, name)(), constraint=REGION)

    def step(carry, key):
        updates, state = tx.update(None, carry[1], carry[0], key=key)
        return (optax.apply_updates(carry[0], updates), state), carry[0]

    path = jax.lax.scan(step, (START, tx.init(START)), jax.random.split(KEY, 8000))[1]
    chex.assert_trees_all_close(jax.tree.map(lambda a: np.mean(a[4000:], 0), path), BEST, atol=0.04)
