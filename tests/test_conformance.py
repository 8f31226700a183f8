"""What every method must do. float64 is covered where each is checked against its rule."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from tests.common import KEY, TARGET, noise

START = {"free": jnp.zeros(1), "boxed": jnp.zeros(2)}
BOX = nj.sets.Box(-1, 1)
NAMES = ["linasa", "nasa", "plug_in", "tscgd", "scsc", "nested_spider", "storm"]
CASES = {
    name: {"method": getattr(nj, name)(), "constraint": {"free": None, "boxed": BOX}}
    for name in NAMES
}
CASES["storm_icg"] = CASES["storm"] | {"constraint": {"free": None, "boxed": nj.icg(BOX)}}
CASES["scsc_adam"] = CASES["scsc"] | {"optimizer": optax.adam(2e-3)}
pytestmark = pytest.mark.parametrize("name", CASES)


def best(name):
    point = TARGET / (1 + 0.5**2) if name == "plug_in" else TARGET
    return {"free": point[:1], "boxed": np.clip(point[1:], -1, 1)}


def levels(sigma=0.5):
    return [
        nj.level(lambda x, _, e: jnp.append(x["free"], x["boxed"]) * (1 + sigma * e), noise),
        nj.level(lambda x, y, _: jnp.sum((y - TARGET) ** 2) / 2),
    ]


def run(name, key, steps=8000, sigma=0.5, **options):
    return nj.solve(levels(sigma), START, key, steps, **CASES[name], **options)


def test_it_converges_at_its_defaults_resumes_exactly_and_compiles_once(name, compilations):
    whole = run(name, KEY)
    chex.assert_trees_all_close(whole.params, best(name), atol=0.03)
    chex.assert_trees_all_equal_dtypes(whole.params, START)
    rest = run(name, KEY, 7001, state=run(name, KEY, 999).state)
    chex.assert_trees_all_equal(rest.state, whole.state)
    other = jax.random.key(1)
    with compilations() as seen:
        run(name, other, 500, sigma=0.1)
    assert not seen


def test_it_converges_under_jit_and_vmap(name):
    batched = jax.jit(jax.vmap(lambda key: run(name, key, record=None).params))
    keys = jax.random.split(KEY, 4)
    found = jax.tree.map(lambda leaf: leaf.mean(0), batched(keys))
    chex.assert_trees_all_close(found, best(name), atol=0.02)


def test_it_converges_as_an_optax_transformation(name):
    case = CASES[name]
    if "optimizer" in case:  # A chain keeps no constraint, so the optimum is the free one.
        tx = optax.chain(nj.estimate_gradient(levels(), method=case["method"]), case["optimizer"])
        expected = {"free": TARGET[:1], "boxed": TARGET[1:]}
    else:
        tx, expected = nj.as_optax(levels(), **case), best(name)

    def step(carry, key):
        updates, state = tx.update(None, carry[1], carry[0], key=key)
        return (optax.apply_updates(carry[0], updates), state), carry[0]

    path = jax.lax.scan(step, (START, tx.init(START)), jax.random.split(KEY, 8000))[1]
    chex.assert_trees_all_close(
        jax.tree.map(lambda a: np.mean(a[4000:], 0), path), expected, atol=0.04
    )
