import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from tests.common import KEY, START, TARGET, bowl

X0 = jnp.zeros(3)
# No samplers: their batches come from the caller.
FED = [nj.level(lambda x, _, rows: x * rows["scale"].mean(0)), bowl()[1]]


def train(tx, steps, params=X0, extra=lambda x: 0 * x):
    def step(carry, key):
        params, state = carry
        updates, state = tx.update(extra(params), state, params, key=key, unknown=None)
        return (optax.apply_updates(params, updates), state), params

    (_, state), path = jax.lax.scan(step, (params, tx.init(params)), jax.random.split(KEY, steps))
    return path, state


def test_it_chains_with_clipping_adam_and_schedules():
    tx = optax.chain(
        nj.estimate_gradient(bowl(), tau=optax.linear_schedule(0.3, 0.02, 2000)),
        optax.clip_by_global_norm(1.0),
        optax.adam(optax.cosine_decay_schedule(0.02, 5000)),
    )
    path, state = train(tx, 5000)
    np.testing.assert_allclose(path[-1], TARGET, atol=0.08)
    assert abs(optax.tree.get(state, "objective")) < 0.1


def test_it_adds_to_the_incoming_gradients():
    tx = optax.chain(nj.estimate_gradient(bowl(sigma=0.0), 0.5), optax.sgd(0.1))
    np.testing.assert_allclose(train(tx, 500, extra=lambda x: x)[0][-1], TARGET / 2, atol=1e-4)


def test_the_correction_follows_the_move_that_really_happened():
    # For a linear level with no noise, LiNASA's w is exact whatever moved x.
    tx = optax.chain(nj.estimate_gradient(bowl(sigma=0.0), 0.01), optax.adam(0.1))
    path, state = train(tx, 20)
    np.testing.assert_allclose(state[0].estimate.values[0], path[-1], atol=1e-6)


@pytest.mark.slow_but("None-constraint1", "method0-constraint0")
@pytest.mark.parametrize("constraint", [nj.sets.Simplex(), nj.icg(nj.sets.Simplex())])
@pytest.mark.parametrize("method", [nj.linasa(0.1, 2), nj.nasa(0.1, 2), None])
def test_the_whole_method_takes_solves_steps(method, constraint, x64):
    levels, start = bowl(sigma=0.0), jnp.array([0.0, 3.0, 0.0])
    path, _ = train(nj.as_optax(levels, method, constraint=constraint), 41, start)
    steps = 40 if method else 25  # With beta unset, the first updates are the warm-up.
    found = nj.solve(levels, start, KEY, steps, method=method, constraint=constraint, output="last")
    np.testing.assert_allclose(path[-1], found.params, atol=1e-10)


def test_the_whole_method_converges_at_its_defaults():
    np.testing.assert_allclose(
        train(nj.as_optax(bowl()), 10_000)[0][5000:].mean(0), TARGET, atol=0.06
    )


def test_samples_from_a_loader_and_a_nan_among_them():
    tx = nj.estimate_gradient(FED, 0.5)
    state = tx.init(X0)
    for scale in (np.nan, 2.0, np.nan, 2.0):
        updates, state = tx.update(X0, state, X0, samples=[{"scale": np.full((4, 3), scale)}, None])
        assert np.isfinite(updates).all()
    np.testing.assert_allclose(updates, -2 * TARGET)
    assert optax.tree.get(state, "skipped") == 2
    for _ in range(10):
        updates, state = tx.update(
            X0, state, X0, samples=[{"scale": np.full((4, 3), np.nan)}, None]
        )
    assert np.isnan(updates).all()


def test_the_state_keeps_its_shape_and_suits_optaxs_tools():
    params = {"w": jnp.zeros(3, jnp.bfloat16)}
    levels = [nj.level(lambda p, _, key: p["w"] + jax.random.normal(key)), bowl()[1]]
    for tx in (
        optax.inject_hyperparams(nj.estimate_gradient)(levels, tau=0.1),
        nj.as_optax(levels),
    ):
        state = tx.init(params)
        updates, later = tx.update(params, state, params, key=KEY)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, later)
        chex.assert_trees_all_equal_dtypes(updates, params)
    assert later.estimate.gradient["w"].dtype == jnp.float32
    mapped = optax.tree.map_params(tx, lambda leaf: "mapped", later)
    assert mapped.params == mapped.estimate.gradient == {"w": "mapped"}


def test_updates_outside_jit_compile_once(compilations):
    tx, keys = nj.estimate_gradient(bowl()), list(jax.random.split(KEY, 3))
    _, state = tx.update(X0, tx.init(X0), X0, key=keys[0])
    with compilations() as seen:
        for key in keys[1:]:
            _, state = tx.update(X0, state, X0, key=key)
    assert not seen and state.iteration == 3


def test_bad_updates_are_named():
    tx, batch = nj.estimate_gradient(bowl()), np.zeros(3)
    state = tx.init(START)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(X0, state, key=KEY)
    with pytest.raises(ValueError, match=r"needs key=.*levels \[0\]"):
        tx.update(X0, state, X0)
    with pytest.raises(ValueError, match="one entry for each of the 2 levels"):
        tx.update(X0, state, X0, samples=[batch])
    with pytest.raises(ValueError, match="same batch"):
        tx.update(X0, state, X0, samples=[batch, batch])
    with pytest.raises(ValueError, match="tau must be in"):
        nj.estimate_gradient(bowl(), 2.0)
    with pytest.raises(ValueError, match="must return a scalar"):
        nj.estimate_gradient(bowl()[:1]).init(X0)


def test_integer_parameters_are_refused():
    with pytest.raises(TypeError, match="int32"):
        nj.as_optax(bowl()).init(jnp.zeros(3, jnp.int32))
