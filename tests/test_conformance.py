"""The public checks, on every built-in method. float64 is covered by the transcriptions."""

import chex
import jax
import numpy as np
import optax
import pytest

import nasajax as nj
from nasajax import _conformance
from tests.common import KEY, START, TARGET, bowl

NAMES = ["linasa", "nasa", "plug_in", "tscgd", "scsc", "nested_spider", "storm"]
TRIALS = {name: _conformance.method_trial(getattr(nj, name)()) for name in NAMES}
TRIALS["plug_in"] = TRIALS["plug_in"]._replace(optimum={"free": 0.8, "boxed": [-1, 0.4]})
TRIALS["storm_icg"] = TRIALS["storm"]._replace(
    constraint={"free": None, "boxed": nj.icg(nj.sets.Box(-1, 1))}
)
TRIALS["scsc_adam"] = TRIALS["scsc"]._replace(method=nj.scsc().with_optimizer(optax.adam(2e-3)))
each = pytest.mark.parametrize("name", TRIALS)


@pytest.mark.slow_but("linasa", "scsc")
@each
def test_it_converges_at_its_defaults_resumes_exactly_and_compiles_once(name, compilations):
    trial, other = TRIALS[name]._replace(tolerance=0.03), jax.random.key(1)
    _conformance.in_solve(trial)
    with compilations() as seen:
        found = trial._replace(levels=_conformance.method_trial(None).levels).solve(other, 500)
    assert not seen
    chex.assert_trees_all_equal_dtypes(found.params, trial.start)


@pytest.mark.slow_but("linasa")
@each
def test_it_converges_under_jit_and_vmap(name):
    _conformance.in_sweep(TRIALS[name]._replace(tolerance=0.02))


@pytest.mark.slow_but("linasa", "storm")
@each
def test_it_converges_as_an_optax_transformation(name):
    _conformance.in_optax(TRIALS[name])


def test_another_estimator_converges_in_an_optax_chain():
    tx = optax.chain(nj.estimate_gradient(bowl(), method=nj.scsc()), optax.adam(2e-3))

    def step(carry, key):
        updates, state = tx.update(None, carry[1], carry[0], key=key)
        return (optax.apply_updates(carry[0], updates), state), carry[0]

    path = jax.lax.scan(step, (np.float32(START), tx.init(START)), jax.random.split(KEY, 8000))[1]
    np.testing.assert_allclose(np.mean(path[4000:], 0), TARGET, atol=0.04)
