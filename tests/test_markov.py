import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from experiments import policy_evaluation
from tests.common import KEY, START, TARGET


def response(state, x, key):
    """Its stationary mean is TARGET + x / 2, so the stable point of the loss below is 2 TARGET."""
    state = 0.7 * state + 0.3 * (TARGET + x / 2) + 0.3 * jax.random.normal(key, (3,))
    return state, state


CHAIN = nj.markov(response, [0, 0, 0])
LEVELS = [nj.level(lambda x, _, s: jnp.sum((x - s) ** 2) / 2, CHAIN)]


@pytest.mark.slow_but("icg-None", "<lambda>-None")
@pytest.mark.parametrize("method", [None, nj.linasa(theory=True), nj.nasa(batch=2)])
@pytest.mark.parametrize("wrap", [lambda box: box, nj.icg])
def test_the_stable_point_under_both_kinds_of_step(method, wrap):
    found = nj.solve(
        LEVELS, START, KEY, 100_000, method=method, constraint=wrap(nj.sets.Box(-3, 3))
    )
    np.testing.assert_allclose(found.params, [2, -3, 1], atol=0.04)


def test_a_chain_at_an_inner_level():
    levels = [
        nj.level(lambda x, _, s: x - s, CHAIN),
        nj.level(lambda x, y, _: jnp.sum(jnp.log(jnp.cosh(y)))),
    ]
    np.testing.assert_allclose(nj.solve(levels, START, KEY, 100_000).params, 2 * TARGET, atol=0.04)


def test_the_schedule_for_markov_data():
    found = nj.solve(LEVELS, START, KEY, 100, method=nj.linasa(theory=True), record="tau")
    np.testing.assert_allclose(found.history["tau"], (100 + np.arange(100)) ** -0.6, rtol=1e-5)


def test_the_chain_is_part_of_the_state():
    first = nj.solve(LEVELS, START, KEY, 70)
    rest = nj.solve(LEVELS, START, KEY, 230, state=first.state)
    chex.assert_trees_all_equal(rest.state, nj.solve(LEVELS, START, KEY, 300).state)


def test_the_chain_moves_once_per_update_in_the_optax_form():
    counter = nj.markov(lambda n, x, key: (n + 1, n), 0)
    tx = optax.chain(nj.estimate_gradient([nj.level(lambda x, _, n: n * x, counter)], tau=1.0))
    state, seen = tx.init(0.0), []
    for _ in range(3):
        update, state = tx.update(0.0, state, jnp.zeros(()), key=KEY)
        seen.append(update)
    assert seen == [0, 1, 2]


def test_diagnostics_run_the_chain_at_the_point():
    np.testing.assert_allclose(nj.diagnose(LEVELS, np.ones(3)).gradient, 0.5 - TARGET, atol=0.02)


def test_policy_evaluation_from_one_trajectory():
    process = policy_evaluation.make_process()
    found = policy_evaluation.evaluate(process, KEY, 200_000)
    assert policy_evaluation.error(process, found.params) < 0.03


def test_bad_chains_are_named():
    def solve(step, **options):
        nj.solve(
            [nj.level(lambda x, _, s: x @ x, nj.markov(step, START))], START, KEY, 5, **options
        )

    with pytest.raises(ValueError, match=r"pair \(state, sample\)"):
        solve(lambda s, x, key: s)
    with pytest.raises(ValueError, match="keep its shapes"):
        solve(lambda s, x, key: (s[:2], s))
    with pytest.raises(ValueError, match="seed_interval"):
        solve(response, confidence=0.95)
