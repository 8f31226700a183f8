"""Every set against cvxpy: projections as QPs, oracles as LPs or cone programs."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nasajax import sets

N = 6
LOWER, UPPER = np.linspace(-0.5, 0.1, N), np.linspace(0.2, 0.9, N)
NORMAL = np.array([1.0, -2, 0, 3, 0.5, 1])
GROUPS = ["a", "b", "a", "c", "b", "b"]
LIMITS = [([0, 1, 2], 0.2, 0.5), ([0, 1], None, 0.1), ([4, 5], 0.4, None)]

# name: the set, its shape, and its constraints on a cvxpy variable.
CASES = {
    "box": (sets.Box(LOWER, UPPER), (N,), lambda x: [x >= LOWER, x <= UPPER]),
    "orthant": (sets.Box(0, None), (N,), lambda x: [x >= 0]),
    "simplex": (sets.Simplex(2), (N,), lambda x: [x >= 0, cp.sum(x) == 2]),
    "capped": (sets.Budget(0, 0.3), (N,), lambda x: [x >= 0, x <= 0.3, cp.sum(x) == 1]),
    "long-short": (
        sets.Budget(LOWER, UPPER, 0.0),
        (N,),
        lambda x: [x >= LOWER, x <= UPPER, cp.sum(x) == 0],
    ),
    "floors only": (sets.Budget(LOWER), (N,), lambda x: [x >= LOWER, cp.sum(x) == 1]),
    "caps only": (sets.Budget(None, UPPER), (N,), lambda x: [x <= UPPER, cp.sum(x) == 1]),
    "hyperplane": (sets.Budget(None, None), (N,), lambda x: [cp.sum(x) == 1]),
    "group limits": (
        sets.Budget(-0.25, 0.5, groups=LIMITS),
        (N,),
        lambda x: [
            *(x >= -0.25, x <= 0.5, cp.sum(x) == 1, cp.sum(x[:3]) >= 0.2, cp.sum(x[:3]) <= 0.5),
            *(cp.sum(x[:2]) <= 0.1, cp.sum(x[4:]) >= 0.4),
        ],
    ),
    "half-space": (sets.HalfSpace(NORMAL, 0.5), (N,), lambda x: [NORMAL @ x <= 0.5]),
    "l1": (sets.L1Ball(1.5), (N,), lambda x: [cp.norm1(x) <= 1.5]),
    "l2": (sets.L2Ball(1.5), (N,), lambda x: [cp.norm2(x) <= 1.5]),
    "l3": (sets.LpBall(3, 1.5), (N,), lambda x: [cp.pnorm(x, 3, approx=False) <= 1.5]),
    "l1.5": (sets.LpBall(1.5, 2), (N,), lambda x: [cp.pnorm(x, 1.5, approx=False) <= 2]),
    "k-sparse": (sets.KSparse(2, 0.5), (N,), lambda x: [cp.norm1(x) <= 1, cp.norm_inf(x) <= 0.5]),
    "group-l1": (
        sets.GroupL1Ball(1.5, GROUPS),
        (N,),
        lambda x: [cp.norm2(x[[0, 2]]) + cp.norm2(x[[1, 4, 5]]) + cp.abs(x[3]) <= 1.5],
    ),
    "rows": (sets.GroupL1Ball(1.5), (3, 2), lambda x: [cp.sum(cp.norm(x, 2, axis=1)) <= 1.5]),
    "nuclear": (sets.NuclearBall(2), (4, 3), lambda x: [cp.normNuc(x) <= 2]),
    "spectraplex": (sets.Spectraplex(2), (3, 3), lambda x: [x == x.T, x >> 0, cp.trace(x) == 2]),
    "birkhoff": (sets.Birkhoff(), (4, 4), lambda x: [x >= 0, x.sum(0) == 1, x.sum(1) == 1]),
}
UNBOUNDED = {"orthant", "hyperplane", "half-space"}
ORACLE_ONLY = {"l3", "l1.5", "birkhoff"}
PROJECTING = [name for name in CASES if name not in ORACLE_ONLY]
# Whole numbers make ties and zeros common.
ENTRIES = st.integers(-3, 3).map(float) | st.floats(-4, 4).map(lambda v: round(v, 3))


def minimum(name, objective):
    _, shape, constraints = CASES[name]
    x = cp.Variable(shape)
    return cp.Problem(cp.Minimize(objective(x)), constraints(x)).solve(cp.CLARABEL)


def violation(name, point):
    _, shape, constraints = CASES[name]
    x = cp.Variable(shape, value=np.asarray(point, float))
    return max(np.max(constraint.violation()) for constraint in constraints(x))


def check_oracle(name, direction):
    with jax.enable_x64(True):
        vertex = np.asarray(CASES[name][0].lmo(direction))
    assert violation(name, vertex) < 1e-12
    best = minimum(name, lambda x: cp.sum(cp.multiply(direction, x)))
    assert np.sum(direction * vertex) == pytest.approx(best, abs=1e-6)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", PROJECTING)
@given(draw=st.data())
def test_projection_matches_a_qp(name, draw):
    region, shape, _ = CASES[name]
    point = draw.draw(arrays(float, shape, elements=ENTRIES))
    with jax.enable_x64(True):
        ours = np.asarray(region.project(point))
    # The objective is strongly convex, so a feasible point with its least value is the projection.
    assert violation(name, ours) < 1e-12
    best = minimum(name, lambda x: cp.sum_squares(x - point))
    assert np.sum((ours - point) ** 2) == pytest.approx(best, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNBOUNDED))
@given(draw=st.data())
def test_oracle_matches_a_solver(name, draw):
    check_oracle(name, draw.draw(arrays(float, CASES[name][1], elements=ENTRIES)))


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNBOUNDED))
def test_oracle_on_zero_tied_and_one_signed_directions(name):
    shape = CASES[name][1]
    ramp = 1 + np.arange(np.prod(shape), dtype=float).reshape(shape)
    for direction in (0 * ramp, 0 * ramp + 1, 0 * ramp - 1, ramp, -ramp, (-1) ** ramp):
        check_oracle(name, direction)


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNBOUNDED))
def test_float32_stays_feasible_at_any_scale(name):
    region, shape, _ = CASES[name]
    point = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for moved in (point + 1e6, point * 1e6, point * 1e25, point * 1e-25):
        assert violation(name, region.lmo(moved)) < 1e-5
        if name not in ORACLE_ONLY and np.abs(moved).max() < 1e20:
            assert violation(name, region.project(moved)) < 1e-5
    value = float(np.sum(point * region.lmo(point)))
    for factor in (1e25, 1e-25):
        assert np.sum(point * region.lmo(point * factor)) == pytest.approx(value, rel=1e-5)


def test_l2_ball_does_not_overflow():
    np.testing.assert_allclose(sets.L2Ball(5).project(np.float32([3e30, 4e30])), [3, 4], rtol=1e-6)


@pytest.mark.parametrize("ball", [sets.L1Ball, sets.L2Ball, sets.NuclearBall, sets.GroupL1Ball])
def test_radius_zero_gives_zero(ball):
    for point in (np.ones((2, 2)), np.zeros((2, 2))):
        assert not np.any(ball(0).project(point)) and not np.any(ball(0).lmo(point))


@pytest.mark.parametrize("shape", [(60, 40), (40, 60)])
def test_iterative_oracles_match_a_decomposition(shape, x64):
    matrix = np.random.default_rng(0).normal(size=shape)
    top = np.linalg.svd(matrix, compute_uv=False)[0]
    assert np.sum(matrix * sets.NuclearBall(1).lmo(matrix)) == pytest.approx(-top, rel=1e-9)
    square = matrix[:40, :40]
    least = np.linalg.eigvalsh(square + square.T)[0] / 2
    assert np.sum(square * sets.Spectraplex().lmo(square)) == pytest.approx(least, rel=1e-9)


def test_a_pytree_is_one_vector():
    point = {"a": np.array([0.5, 2.0]), "b": np.array([[1.5]])}
    found = sets.Simplex().project(point)
    np.testing.assert_allclose([*found["a"], found["b"][0, 0]], [0, 0.75, 0.25])


def test_box_bounds_may_be_scalars_or_prefixes():
    point = {"a": np.array([-3.0, 3.0]), "b": {"c": np.array(3.0)}}
    assert sets.Box(-1, 1).project(point)["b"]["c"] == 1
    found = sets.Box(-1, {"a": np.array([0.0, 0.5]), "b": 2}).project(point)
    np.testing.assert_array_equal([*found["a"], found["b"]["c"]], [-1, 0.5, 2])


def test_a_set_for_each_part():
    product = sets.Product({"w": sets.L2Ball(1), "b": None})
    found = product.project({"w": [3.0, 4.0], "b": [7.0]})
    np.testing.assert_allclose([*found["w"], *found["b"]], [0.6, 0.8, 7], rtol=1e-6)


def test_caps_that_just_hold_the_budget():
    for n in (3, 10, 20, 49):
        found = sets.Budget(0, 1 / n).project(np.arange(n))
        np.testing.assert_allclose(found, 1 / n, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sets.Budget(0, 0.04).project(np.zeros(20)), "empty.*20 entries.*0.8"),
        (lambda: sets.Budget(0.1, 1).project(np.zeros(20)), "empty.*between 2 "),
        (
            lambda: sets.Budget(0, 0.3, groups=[([0, 1], 0.7, 1)]).project(np.zeros(9)),
            "empty.*group 0",
        ),
        (lambda: sets.Budget(groups=[([0], 0.7, 1), ([1], 0.7, 1)]).project(np.zeros(3)), "empty"),
        (lambda: sets.Budget(groups=[([0, 5], 0, 1)]).project(np.zeros(3)), "group 0.*3 entries"),
        (lambda: sets.Box(1, 0), "empty.*lower is 1 and upper 0"),
        (lambda: sets.Box([0, 0], [1, 1]).project(np.zeros(3)), "lower is .*does not fit"),
        (lambda: sets.Box(np.nan, 1), "lower holds nan"),
        (lambda: sets.L1Ball(-1), "radius must be zero or more"),
        (lambda: sets.Simplex(-1), "total must be"),
        (lambda: sets.HalfSpace([0, 0], -1), "empty"),
        (lambda: sets.LpBall(0.5), "not convex"),
        (lambda: sets.LpBall(1), "L1Ball"),
        (lambda: sets.NuclearBall().project(np.zeros(3)), "holds matrices"),
        (lambda: sets.Birkhoff().lmo(np.zeros((2, 3))), "square"),
        (lambda: sets.GroupL1Ball(1, [0, 1]).project(np.zeros(3)), "a label for each"),
        (lambda: sets.Box(0, None).lmo(np.zeros(3)), "unbounded"),
        (lambda: sets.Product({"w": None}).project({"w": [1.0], "b": [1.0]}), "every part"),
    ],
)
def test_bad_sets_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_traced_empty_set_gives_nan_for_that_run_alone():
    found = jax.vmap(lambda cap: sets.Budget(0, cap).project(jnp.zeros(4)))(jnp.array([0.1, 0.5]))
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1], 0.25)
