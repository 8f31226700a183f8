import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nasajax as nj
from nasajax._support import progress_bar
from tests.common import FIXED, KEY, START, TARGET, bowl, noise, returns, written_out

SETUPS = {
    "default": {},
    "fixed": {"method": FIXED, "output": "random"},
    "scheduled": {
        "method": nj.nasa(optax.linear_schedule(0.2, 0.01, 200), 5.0, 3),
        "output": "last",
    },
    "tau alone": {"method": nj.linasa(0.01), "constraint": nj.sets.L1Ball(2)},
    "icg": {"constraint": nj.icg(nj.sets.L2Ball(1))},
    "adam": {"optimizer": optax.adam(0.01), "confidence": 0.9},
}


@pytest.mark.slow_but("default")
@pytest.mark.parametrize("name", SETUPS)
@given(first=st.integers(0, 300))
def test_resuming_is_exact(name, first):
    whole = nj.solve(bowl(), START, KEY, 300, **SETUPS[name])
    state = pickle.loads(pickle.dumps(nj.solve(bowl(), START, KEY, first, **SETUPS[name]).state))
    rest = nj.solve(bowl(), START, KEY, 300 - first, state=state, **SETUPS[name])
    chex.assert_trees_all_equal(
        *((s.params, s.state, s.samples, s.interval) for s in (whole, rest))
    )


@pytest.mark.slow_but("default")
@pytest.mark.parametrize("name", SETUPS)
def test_jit_and_vmap_give_the_plain_result(name, x64):
    def run(key):
        return nj.solve(bowl(), START, key, 200, **SETUPS[name]).params

    keys = jax.random.split(KEY, 2)
    np.testing.assert_allclose(jax.jit(jax.vmap(run))(keys)[1], run(keys[1]), atol=1e-9)


@pytest.mark.slow_but("method0")
@pytest.mark.parametrize(
    "method", [None, nj.nasa(), nj.linasa(theory=True), nj.nasa(theory=True), nj.linasa(beta=2)]
)
def test_the_optimum_is_found(method):
    np.testing.assert_allclose(
        nj.solve(bowl(), START, KEY, 20_000, method=method).params, TARGET, atol=0.04
    )


def test_plug_in_finds_the_biased_point():
    found = nj.solve(bowl(), START, KEY, 20_000, method=nj.plug_in())
    np.testing.assert_allclose(found.params, TARGET / 1.25, atol=0.04)


def test_adam_finds_the_optimum_on_a_set_that_couples_the_entries():
    # The gradient is far from zero there, and Adam's rescaling of it would point along the set.
    levels = [nj.level(lambda x, _, e: jnp.sum((x - np.array([1.0, 1.2, 1.4]) + e) ** 2), noise)]
    adam = optax.adam(optax.cosine_decay_schedule(0.01, 20_000))
    found = nj.solve(levels, START, KEY, 20_000, optimizer=adam, constraint=nj.sets.Simplex())
    np.testing.assert_allclose(found.params, np.array([0.4, 1, 1.6]) / 3, atol=0.03)


def test_an_optax_optimizer_takes_the_steps():
    options = {"optimizer": optax.adam(0.01), "constraint": nj.sets.Box(-1, 2)}
    np.testing.assert_allclose(
        nj.solve(bowl(), START, KEY, 5000, **options).params, [1, -1, 0.5], atol=0.06
    )


def test_the_theorems_settings():
    found = nj.solve(bowl(), START, KEY, 400, method=nj.nasa(theory=True), record=("tau", "beta"))
    np.testing.assert_allclose([found.history["tau"][0], found.history["beta"][0]], [0.05, 2**0.5])
    assert found.samples == 416 * 20


def test_the_average_weighs_step_k_by_k():
    found = nj.solve(bowl(), START, KEY, 500, method=FIXED, record="params", every=1)
    expected = np.average(found.history["params"], 0, weights=np.arange(1, 501))
    np.testing.assert_allclose(found.params, expected, atol=1e-5)


def test_the_random_iterate_is_drawn_in_proportion_to_tau():
    def run(key):
        method = nj.linasa(lambda k: 0.5 / (k + 1), 2.0)
        found = nj.solve(
            bowl(), START, key, 6, method=method, output="random", record=("params", "gradient")
        )
        hits = [(found.history[n] == getattr(found, n)).all(1) for n in ("params", "gradient")]
        return hits[0] & hits[1]

    counts, tau = nj.sweep(run, KEY, 4000).sum(0), 1 / np.arange(1, 7)
    assert counts.sum() == 4000
    assert stats.chisquare(np.asarray(counts), 4000 * tau / tau.sum()).pvalue > 1e-3


def test_the_history_is_thinned():
    def run(**options):
        return nj.solve(bowl(), START, KEY, 1050, method=FIXED, **options).history

    full, thin = run(every=1), run()
    assert len(thin["step"]) <= 100 and thin["step"][-1] == 1050
    np.testing.assert_allclose(thin["objective"], full["objective"][thin["step"] - 1], atol=1e-6)
    chosen = run(at=[1, 10, 1000], record=lambda s: {"twice": 2 * s.objective})
    np.testing.assert_allclose(
        chosen["twice"], 2 * full["objective"][np.array([0, 9, 999])], atol=1e-6
    )
    assert list(run(record=None)) == ["step"]


def test_a_start_outside_the_set_is_projected():
    found = nj.solve(bowl(), [5, 4.5, -3], KEY, 0, constraint=nj.sets.Simplex())
    np.testing.assert_allclose(found.params, [0.75, 0.25, 0])


def test_pytrees_with_a_set_for_each_part():
    class Positive:
        def project(self, x):
            return jnp.maximum(x, 0)

    levels = [
        nj.level(
            lambda p, _, key: jax.tree.map(lambda a: a + 0.1 * jax.random.normal(key, (3,)), p)
        ),
        nj.level(lambda p, y, _: sum(jnp.sum((leaf - TARGET) ** 2) for leaf in y.values())),
    ]
    parts = {
        "free": None,
        "own": Positive(),
        "ball": nj.sets.L2Ball(1),
        "oracle": nj.sets.LpBall(2, 1),
    }
    found = nj.solve(levels, dict.fromkeys(parts, START), KEY, 3000, constraint=parts)
    unit = TARGET / np.linalg.norm(TARGET)
    expected = {"free": TARGET, "own": np.maximum(TARGET, 0), "ball": unit, "oracle": unit}
    chex.assert_trees_all_close(found.params, expected, atol=0.02)


def test_bfloat16_parameters_move_at_a_small_tau():
    found = nj.solve(bowl(), jnp.ones(3, jnp.bfloat16), KEY, 30_000, method=nj.linasa(0.001, 1.0))
    assert found.params.dtype == jnp.bfloat16 and found.gradient.dtype == jnp.float32
    np.testing.assert_allclose(found.params.astype(float), TARGET, atol=0.05)


def test_both_kinds_of_key_give_one_run():
    runs = [
        nj.solve(bowl(), START, key, 50).params
        for key in (jax.random.key(3), jax.random.PRNGKey(3), KEY)
    ]
    assert np.array_equal(runs[0], runs[1]) and not np.array_equal(runs[0], runs[2])


def test_new_numbers_compile_nothing(compilations):
    def run(seed, tau, beta, table, steps):
        method = nj.linasa(optax.constant_schedule(tau), beta), nj.linasa(tau, beta), None
        for levels, one in zip(
            (written_out, written_out, lambda t: nj.problems.mean_deviation(t, beta)),
            method,
            strict=True,
        ):
            nj.solve(
                levels(table),
                np.full(5, 0.2),
                seed,
                steps,
                method=one,
                constraint=nj.sets.Simplex(),
            )

    other_key = jax.random.key(1)
    with compilations() as seen:
        run(KEY, 0.1, 1.0, returns(123, seed=0), 100)
    assert seen
    with compilations() as seen:
        run(other_key, 0.02, 3, returns(123, seed=1), 30_000)
    assert not seen


def test_closed_over_data_compile_nothing_and_are_not_baked_in(compilations):
    def run(matrix):
        levels = [
            nj.level(lambda x, _, key: jax.nn.softplus(matrix @ x)),
            nj.level(lambda x, y, _: y.mean()),
        ]
        return nj.solve(levels, START, KEY, 0, method=FIXED).gradient

    run(np.ones((1000, 3)))
    with compilations() as seen:
        gradient = run(np.full((1000, 3), 4.0))
    assert not seen
    np.testing.assert_allclose(gradient, 2, rtol=1e-5)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps():
    def memory(steps):
        run = jax.jit(lambda key: nj.solve(bowl(), START, key, steps))
        sizes = run.lower(KEY).compile().memory_analysis()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    assert memory(10**9) < 1.1 * memory(10**3)


def test_a_long_plain_call_shows_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(progress_bar, "DELAY", 0.0)
    nj.solve(bowl(), START, KEY, 100_000, progress=False)
    assert not capsys.readouterr().err
    nj.solve(bowl(), START, KEY, 100_000)
    assert "/100k" in capsys.readouterr().err


@pytest.mark.judged
def test_a_solution_prints_as_a_summary():
    text = repr(nj.solve(bowl(), START, KEY, 2000))
    assert (
        text.startswith("Solution: completed after 2,000 steps, 2,016 samples")
        and "Settled" in text
    )
    assert len(text.splitlines()) < 8


def test_importing_changes_no_setting():
    import subprocess
    import sys

    code = "import jax; a = dict(jax.config.values); import nasajax; b = jax.config.values; "
    subprocess.run([sys.executable, "-c", code + "assert all(b[k] == a[k] for k in a)"], check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nj.linasa(tau=0), r"tau must be in \(0, 1\]"),
        (lambda: nj.linasa(tau=1.5), r"tau must be in \(0, 1\]"),
        (lambda: nj.nasa(beta=0), "beta must be positive"),
        (lambda: nj.linasa(beta=np.nan), "beta holds nan"),
        (lambda: nj.linasa(beta=[1, 2]), "one number.*sweep"),
        (lambda: nj.nasa(batch=0), "batch must be"),
        (lambda: nj.solve(bowl(), START, KEY, -1), "steps must be"),
        (lambda: nj.solve(bowl(), START, KEY, 10**10), "steps must be"),
        (lambda: nj.solve(bowl(), START, 0, 10), r"jax.random.key\(0\)"),
        (lambda: nj.solve(bowl(), [0, np.nan, 0], KEY, 10), "params holds nan"),
        (lambda: nj.solve(bowl(), START, KEY, 10, output="best"), "output must be"),
        (lambda: nj.solve(bowl(), START, KEY, 10, record="loss"), "record has no 'loss'"),
        (lambda: nj.solve(bowl(), START, KEY, 10, at=[20]), "at must list"),
        (lambda: nj.solve(bowl(), START, KEY, 10**9, every=1), "Raise every"),
        (lambda: nj.solve(bowl(), START, KEY, 10, tol=0), "tol must be positive"),
        (lambda: nj.solve(bowl(), START, KEY, 10, confidence=95), "such as 0.95"),
        (lambda: nj.solve(bowl(), START, KEY, 10, constraint=nj.sets.Budget(0, 0.2)), "empty"),
        (lambda: nj.solve(bowl(), START, KEY, 10, constraint=nj.sets.Simplex), "Call it"),
        (lambda: nj.solve(bowl(), START, KEY, 10, constraint=(0, 1)), "project or an lmo"),
        (lambda: nj.solve(bowl(), START, KEY, 10, method=nj.linasa), "such as nasajax.linasa"),
        (lambda: nj.solve(bowl(), START, KEY, 10, method=FIXED, optimizer=optax.sgd(1)), "beta"),
        (
            lambda: nj.solve(bowl(), START, KEY, 9, method=nj.linasa(lambda k: k / 4, 1)),
            "Keep tau in",
        ),
        (
            lambda: nj.solve(
                bowl(), START, KEY, 9, method=FIXED, state=nj.solve(bowl(), START, KEY, 9).state
            ),
            "different problem",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_parameters_may_be_a_pytree_class_with_no_repr():
    made = []  # Keeps each instance alive, so that no two have one address.

    @jax.tree_util.register_pytree_node_class
    class Weights:
        def __init__(self, w):
            self.w = w
            made.append(self)

        def tree_flatten(self):
            return (self.w,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    levels = [nj.level(lambda p, *_: jnp.sum((p.w - TARGET) ** 2))]
    found = nj.solve(levels, Weights(START), KEY, 1000, method=FIXED, output="last")
    np.testing.assert_allclose(found.params.w, TARGET, atol=1e-3)
