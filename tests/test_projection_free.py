import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from nasajax.sets._icg import bind_constraint
from tests.common import FIXED, KEY, START, TARGET, bowl, primitives
from tests.test_sets import CASES, UNBOUNDED, minimum, violation


class Cube:
    """A user's set, with an oracle and nothing else."""

    def lmo(self, direction):
        return jnp.where(direction < 0, 1.0, -1.0)


def toward(target):
    return [
        nj.level(lambda x, _, e: x + 0.1 * e, lambda key: jax.random.normal(key, target.shape)),
        nj.level(lambda x, y, _: jnp.sum((y - target) ** 2)),
    ]


@pytest.mark.slow_but("simplex")
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", sorted(CASES.keys() - UNBOUNDED))
def test_icg_solves_a_problem_on_every_bounded_set(name):
    import cvxpy as cp

    region, shape, _ = CASES[name]
    target, start = np.random.default_rng(1).normal(size=(2, *shape))
    found = nj.solve(toward(target), 5 * start, KEY, 1500, constraint=nj.icg(region))
    assert violation(name, found.params) < 1e-4 and found.oracle_calls >= 1500
    best = minimum(name, lambda x: cp.sum_squares(x - target))
    assert np.sum((found.params - target) ** 2) == pytest.approx(best, abs=5e-3)


def test_icg_matches_its_rule_in_numpy(x64):
    target, tau, beta, cap = np.array([0.3, -0.2, 0.4]), 0.2, 1.5, 4
    x, z, calls = START, -target, 0
    for k in range(1, 31):
        y = x
        for _ in range(min(int(np.ceil(np.sqrt(k))), cap)):
            g = z + beta * (y - x)
            v = -np.sign(g) * (np.arange(3) == np.argmax(np.abs(g)))
            y = y + np.clip(g @ (y - v) / (beta * (v - y) @ (v - y)), 0, 1) * (v - y)
            calls += 1
        x, z = x + tau * (y - x), (1 - tau) * z + tau * (x - target)

    levels = [nj.level(lambda x, *_: jnp.sum((x - target) ** 2) / 2)]
    constraint = nj.icg(nj.sets.L1Ball(1), max_calls=cap, tol=0)
    found = nj.solve(
        levels, START, KEY, 30, method=nj.linasa(tau, beta), constraint=constraint, output="last"
    )
    np.testing.assert_allclose(found.params, x, atol=1e-10)
    assert found.oracle_calls == calls


@pytest.mark.slow_but("None")
@pytest.mark.parametrize("method", [FIXED, nj.nasa(0.05, 2.0, 4), None])
def test_an_object_with_only_an_lmo_is_a_constraint(method):
    found = nj.solve(
        bowl(TARGET * 1.5), np.full(3, 9.0), KEY, 5000, method=method, constraint=Cube()
    )
    np.testing.assert_allclose(found.params, [1, -1, 0.75], atol=0.05)
    assert np.abs(found.params).max() <= 1 + 1e-6


def test_the_early_stop_saves_calls():
    def calls(tol):
        constraint = nj.icg(nj.sets.L1Ball(5), tol=tol)
        return nj.solve(bowl(), START, KEY, 2000, method=FIXED, constraint=constraint).oracle_calls

    assert calls(10.0) < calls(0.0) / 2


@pytest.mark.slow
@pytest.mark.parametrize("region", [nj.sets.NuclearBall(2), nj.sets.Spectraplex(2)])
def test_matrix_oracles_take_no_decomposition_and_may_be_inexact(optimised, region):
    target = np.random.default_rng(0).normal(size=(30, 30)) / 5

    def run(constraint):
        return nj.solve(
            toward(target), np.zeros((30, 30)), KEY, 300, method=FIXED, constraint=constraint
        ).params

    assert not primitives(lambda: run(nj.icg(region))) & {"svd", "eigh"}
    assert primitives(lambda: run(region)) & {"svd", "eigh"}
    best = float(np.sum((region.project(target) - target) ** 2))
    for delta in (0.0, 0.01):
        assert np.sum((run(nj.icg(region, delta=delta)) - target) ** 2) == pytest.approx(
            best, rel=0.005
        )


@pytest.mark.slow
def test_a_feasible_start_is_kept():
    start = np.full((4, 4), 0.25, np.float32)
    for region in (nj.sets.Birkhoff(), nj.sets.LpBall(3, 1), nj.icg(nj.sets.NuclearBall(3))):
        np.testing.assert_array_equal(
            nj.solve(toward(start), start, KEY, 0, constraint=region).params, start
        )


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (nj.icg(nj.sets.HalfSpace(TARGET, 1)), "HalfSpace is unbounded"),
        (nj.icg(nj.sets.Box(0, None)), "Box is unbounded"),
        (type("Ray", (), {"lmo": lambda self, d: -jnp.inf * d})(), "lmo returns finite points"),
        (type("Short", (), {"lmo": lambda self, d: d[:2]})(), "shaped like the parameters"),
    ],
)
def test_sets_that_cannot_serve_are_refused(constraint, message):
    with pytest.raises(ValueError, match=message):
        nj.solve(bowl(), TARGET, KEY, 10, constraint=constraint)


def test_a_review_projects_only_where_that_is_cheap():
    x = {"a": jnp.ones(3), "b": jnp.eye(3), "c": jnp.ones(3)}
    parts = {
        "a": nj.icg(nj.sets.Simplex()),
        "b": nj.icg(nj.sets.NuclearBall()),
        "c": nj.sets.LpBall(3),
    }
    region = bind_constraint(parts, x)
    direct, _ = region.direct(*region.start(x))
    assert [type(part).__name__ for part in direct.parts] == ["Simplex", "ICG", "ICG"]
