"""What a solution says of itself, against the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from experiments.gauntlet import raw_columns
from tests.common import FIXED, KEY, START, TARGET, bowl

pytestmark = pytest.mark.judged
X, SCORE, RNG = raw_columns(50_000, 6, 3)
X = X.astype(np.float32).astype(float)
Y = SCORE + RNG.normal(size=len(X))
BEST = np.linalg.lstsq(X, Y)[0]


def squares(X, y):
    return [nj.level(lambda x, _, r: jnp.mean((r[0] @ x - r[1]) ** 2), nj.minibatch((X, y), 8))]


def true_excess(x):
    return np.mean((X @ (np.asarray(x, float) - BEST)) ** 2)


def runs(method):
    solve = jax.jit(
        lambda key, steps: nj.solve(
            squares(X, Y), np.zeros(6), key, steps, method=method, record=None
        )
    )
    return [solve(key, steps) for steps in (100, 3000) for key in jax.random.split(KEY, 10)]


@pytest.mark.reviewed
def test_good_runs_know_their_excess_and_are_settled():
    found = runs(None)
    ratios = np.array([one.excess / true_excess(one.params) for one in found])
    assert np.mean(np.abs(np.log(ratios)) < np.log(5)) >= 0.9
    assert all(one.settled for one in found) and "Settled" in repr(found[0])
    assert found[-1].objective == pytest.approx(
        np.mean((X @ np.asarray(found[-1].params) - Y) ** 2), rel=1e-4
    )


def test_poor_runs_know_their_excess_and_are_not_settled():
    # One beta for raw columns leaves the flat directions where they began.
    found = runs(nj.linasa(0.1, np.mean(X**2, 0).sum()))
    truth = [true_excess(one.params) for one in found]
    np.testing.assert_allclose([one.excess for one in found], truth, rtol=0.3)
    assert not any(one.settled for one in found) and "more steps should help" in repr(found[0])


@pytest.mark.slow
def test_a_large_model_knows_its_excess_too():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 300)) * 10 ** rng.uniform(-1, 1, 300)
    y = X @ (rng.normal(size=300) / X.std(0)) + rng.normal(size=len(X))
    best = np.linalg.lstsq(X, y)[0]
    found = nj.solve(squares(X, y), np.zeros(300), KEY, 2000, method=nj.linasa(0.1, 2000.0))
    assert 0.2 < found.excess / np.mean((X @ (found.params - best)) ** 2) < 5 and not found.settled

    found = nj.solve(squares(X, y), np.zeros(300), KEY, 100, optimizer=optax.adam(0.01))
    assert np.isnan(found.excess) and not found.settled and "not known" in repr(found)
    assert found.objective == pytest.approx(
        np.mean((X @ np.asarray(found.params) - y) ** 2), rel=1e-4
    )


def test_fields_that_are_not_read_are_not_even_traced():
    def program(*names):
        def run(key):
            found = nj.solve(bowl(), START, key, 100, method=FIXED)
            return [getattr(found, name) for name in names]

        return str(jax.make_jaxpr(run)(KEY))

    unused = program("params")
    assert "final_objective" not in unused and "final_quality" not in unused
    assert "final_objective" in program("objective") and "final_quality" in program("excess")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.reviewed),
        {"method": FIXED, "tol": 1e-3},
        {"method": FIXED},
    ],
    ids=["default", "tol", "beta"],
)
def test_a_domain_that_changes_the_answer_is_an_error_that_names_the_level(options):
    values = np.random.default_rng(0).normal(-10, 0.1, 1000)

    def solve(floor):
        levels = [
            nj.level(lambda x, _, v: jnp.mean(jnp.exp(v + x**2)), nj.minibatch(values, 8)),
            nj.level(lambda x, y, _: jnp.log(y), domain=lambda y: jnp.maximum(y, floor)),
        ]
        return nj.solve(levels, 0.5, KEY, 2000, **options)

    with pytest.raises(ValueError, match=r"domain of levels\[1\]"):
        solve(jnp.float32(1e-3))
    assert solve(jnp.float32(1e-6)).objective == pytest.approx(-10, abs=0.02)


@pytest.mark.slow_but("options0")
@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.reviewed), {"method": FIXED, "tol": 0.01}]
)
def test_an_objective_with_no_minimum_is_reported_as_such(options):
    def solve(slope, bend):
        def loss(x, _, key):
            return x @ (slope * (1 + jax.random.normal(key, (3,)))) + bend * (x @ x)

        return nj.solve([nj.level(loss)], TARGET, KEY, 2000, **options)

    for slope, bend in jnp.array([[1, 0], [1e-6, 0], [1e6, 0]]):
        with pytest.raises(nj.SolveError, match="no minimum") as caught:
            solve(slope, bend)
        assert caught.value.solution.status == nj.Status.UNBOUNDED
    assert solve(*jnp.array([1, 1e-8])).ok  # Its minimum is far, but it has one.


@pytest.mark.slow
def test_a_run_with_beta_given_is_not_settled_where_there_is_no_minimum():
    levels = [nj.level(lambda x, _, key: x @ (1 + jax.random.normal(key, (3,))))]
    found = nj.solve(levels, START, KEY, 2000, method=FIXED)
    assert found.excess == np.inf and not found.settled and "no minimum" in repr(found)
