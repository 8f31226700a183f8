"""The default against exact fits to its own samples, in raw units and from poor starts."""

import chex
import cvxpy as cp
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize

import nasajax as nj
from experiments import gauntlet
from nasajax._curvature import axes, subproblem
from nasajax._curvature.low_rank import LowRank
from nasajax._levels.binding import bind
from nasajax._levels.replay import Replay
from nasajax.sets._icg import bind_constraint
from tests.common import KEY

pytestmark = pytest.mark.reviewed
X, SCORE, RNG = gauntlet.raw_columns(20_000, 6, 0)
X = X.astype(np.float32).astype(float)
Y = SCORE + RNG.normal(size=len(X))
EVENTS = np.r_[np.full(10, 1000.0), np.zeros(9990)]


def rows_drawn(levels, start, steps, key=KEY):
    """Each level's, by step."""
    bound = bind(levels, jnp.asarray(start, float))
    return jax.vmap(lambda number: bound.draw(key, number, 1)[0][0])(jnp.arange(16 + steps))


def squares(X, y, unit=1.0):
    table = nj.minibatch((X, y), 8)
    return [nj.level(lambda x, _, r: unit * jnp.mean((r[0] @ x - r[1]) ** 2), table)]


@jax.jit
def fit(X, start, steps, unit, state=None):
    return nj.solve(squares(X, Y, unit=unit), start, KEY, steps, state=state, record=None)


def excess(X, x, steps):
    """Over the exact fit to the run's rows, as a share of what such a fit leaves."""
    rows = np.ravel(rows_drawn(squares(X, Y), np.zeros(6), steps)[0])
    sizes = np.abs(X).max(0) + 1e-30
    best = np.linalg.lstsq(X[rows] / sizes, Y[rows], 1e-6)[0] / sizes
    return np.mean((X[rows] @ (np.asarray(x, float) - best)) ** 2) / (6 / len(rows))


def rare(exponential):
    def loss(x, _, events):
        return jnp.mean((1 - exponential) * x**2 / 2 + jnp.exp(exponential * x) - events * x)

    return [nj.level(loss, nj.minibatch(EVENTS, 1))]


@jax.jit
def fit_rare(key, exponential):
    return nj.solve(rare(exponential), 0.001, key, 20_000).params


def test_any_linear_change_of_the_parameters_gives_the_exact_fit():
    @hypothesis.given(st.integers(0, 10**6), st.floats(0, 4), st.sampled_from([0, 1e-8, 1, -100]))
    def check(seed, digits, start):
        rng = np.random.default_rng(seed)
        turn = np.linalg.qr(rng.normal(size=(6, 6)))[0]
        mixed = np.linalg.qr(X)[0] * np.logspace(0, -digits, 6) @ turn * 10 ** rng.uniform(-2, 5, 6)
        mixed = mixed.astype(np.float32).astype(float)
        assert excess(mixed, fit(mixed, np.full(6, start, float), 2000, 1.0).params, 2000) < 0.5

    check()


@pytest.mark.parametrize("unit", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("steps", [100, 5000])
def test_the_units_of_f_do_not_matter_even_in_a_short_run(unit, steps):
    assert excess(X, fit(X, np.zeros(6), steps, unit).params, steps) < 0.5


def test_collinear_and_empty_columns_do_not_wander():
    twice = np.c_[X[:, :4], X[:, 1], 0 * Y]
    found = fit(twice, np.zeros(6), 5000, 1.0).params
    assert excess(twice, found, 5000) < 0.5 and found[5] == 0
    assert np.abs(found * twice.std(0)).max() < 100


@pytest.mark.parametrize("first", [0, 32, 100, 128])
def test_a_resumed_run_is_the_unbroken_one(first):
    whole, part = (fit(X, np.zeros(6), steps, 1.0) for steps in (600, first))
    rest = fit(X, np.zeros(6), 600 - first, 1.0, state=part.state)
    chex.assert_trees_all_equal((rest.params, rest.state), (whole.params, whole.state))


def test_pauses_keep_the_path_itself_near_the_answer():
    assert excess(X, fit(X, np.zeros(6), 2100, 1.0).state.params, 2100) < 300


@pytest.mark.parametrize("exponential", [0.0, 1.0])
def test_rare_events_count_in_full(exponential):
    keys = jax.random.split(KEY, 8)
    rows = [rows_drawn(rare(0.0), 0.0, 20_000, key)[0] for key in keys]
    found = np.array([fit_rare(key, exponential) for key in keys])
    errors = (np.exp(found) if exponential else found) - EVENTS[np.array(rows)].mean((1, 2))
    assert np.mean(errors**2) < 0.3 * 1000 / 20_000


def test_it_comes_down_an_exponential_in_a_hundred_steps():
    table = np.random.default_rng(0).normal(0.2, 1, (1000, 3))
    counts = np.random.default_rng(1).poisson(np.exp(table @ [0.3, -0.2, 0.1]))
    rows = nj.minibatch((table, counts), 8)
    levels = [nj.level(lambda *args: jnp.mean(gauntlet.poisson(*args)), rows)]
    run = jax.jit(lambda key, start: nj.solve(levels, start, key, 100).params)
    for seed, start in enumerate(np.random.default_rng(2).uniform(-12, 12, (20, 3))):
        np.testing.assert_allclose(run(jax.random.key(seed), start), [0.3, -0.2, 0.1], atol=0.2)


@pytest.mark.slow_but("cash_column")
@pytest.mark.parametrize("make", [gauntlet.quantile, gauntlet.cash_column, gauntlet.rare_defaults])
def test_a_kink_a_constraint_and_separable_first_rows_match_exact_fits(make):
    problem = make(gauntlet.Tables())
    levels, steps = problem.levels(), problem.steps(40_000)
    run = jax.jit(
        lambda key: (
            nj.solve(levels, problem.start, key, steps, constraint=problem.constraint).params
        )
    )
    ours = problem.excess([run(key) for key in jax.random.split(KEY, 16)])
    assert ours.mean() < 2 * problem.excess(problem.exact_fits(40_000, 16)).mean()


def test_an_objective_with_no_minimum_still_raises():
    for unit in ([-1.0, 0.0], [0.0, 1.0]):
        with pytest.raises(nj.SolveError):
            levels = [nj.level(lambda x, *_, u=np.array(unit): u[0] * x @ x + u[1] * x.sum())]  # noqa: B008
            nj.solve(levels, np.ones(3), KEY, 10_000)


def test_a_level_that_calls_out_of_jax_is_left_to_the_steps():
    def level(x, _, key):
        return (x - jax.pure_callback(lambda: np.float32(2), jnp.float32(0))) ** 2

    assert jax.eval_shape(lambda: nj.solve([nj.level(level)], 0.0, KEY, 9)).state.memories == {}


def test_a_replay_is_the_plug_in_on_every_levels_rows():
    problem = gauntlet.regression(
        (X, Y), **gauntlet.with_deviation(gauntlet.squared, 0.5), batch=64
    )
    levels, x = problem.levels(), np.linalg.lstsq(X, Y)[0] * 1.01
    weights = np.bincount(np.ravel(rows_drawn(levels, x, 284)[:2]), minlength=len(X)) / 38_400
    past = Replay(bind(levels, jnp.asarray(x)), KEY, 1, jnp.int32(300))
    # At several points at once and on many rows, where XLA has miscompiled Hessians.
    w, gradient = jax.jit(jax.vmap(past.__call__))(jnp.asarray([x, 1.1 * x]))
    with jax.enable_x64(True):
        value, expected = jax.value_and_grad(problem.objective)(1.1 * x, weights)
    np.testing.assert_allclose(w[-1][1], value, rtol=1e-4)
    np.testing.assert_allclose(gradient[1], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("constraint", "limits", "penalty"),
    [
        (nj.sets.Box(-0.01, 0.01), lambda u: [cp.abs(u) <= 0.01], 0),
        (nj.sets.L2Ball(0.1), lambda u: [cp.norm(u) <= 0.1], 0),
        (nj.sets.Simplex(), lambda u: [u >= 0, cp.sum(u) == 1], 0),
        (nj.penalties.L1(0.1), lambda u: [], 0.1),
    ],
)
def test_the_step_in_a_raw_metric_is_cvxpys(constraint, limits, penalty):
    root, slope = np.linalg.qr(X / len(X) ** 0.5, "r"), -X.T @ Y / len(X)
    u = cp.Variable(6)
    goal = cp.sum_squares(root @ u + np.linalg.solve(root.T, slope)) / 2 + penalty * cp.norm1(u)
    least = cp.Problem(cp.Minimize(goal), limits(u)).solve(cp.CLARABEL)
    region = bind_constraint(constraint, jnp.zeros(6))
    u.value, state = jax.device_get(
        region.start(jnp.asarray(u.value * 0.95 + 1e-3 / X.std(0).clip(1)))
    )
    metric = axes.Axes(jnp.asarray(np.linalg.inv(root).T), jnp.asarray(root))
    gradient, before = jnp.asarray(slope + root.T @ root @ u.value), goal.value
    u.value = np.asarray(
        jax.jit(subproblem.solve)(metric, gradient, jnp.asarray(u.value), region, state)[0]
    )
    assert abs(goal.value - least) < 0.05 * (before - least)


def test_bfgs_meets_the_secant_equation_and_keeps_both_roots_in_step():
    rng = np.random.default_rng(0)
    rows = np.eye(5) + 0.3 * rng.normal(size=(5, 5))
    old, step = axes.Axes(jnp.asarray(rows), jnp.asarray(np.linalg.inv(rows).T)), rng.normal(size=5)
    change = 2 * old.dual.T @ old.dual @ step + 0.3 * rng.normal(size=5)
    new = axes.after_step(old, jnp.asarray(step), change)
    np.testing.assert_allclose(new.rows.T @ new.rows @ change, step, atol=1e-4)
    np.testing.assert_allclose(new.rows @ new.dual.T, np.eye(5), atol=1e-4)


@pytest.mark.slow_but("lasso")
@pytest.mark.parametrize("kind", ["free", "box", "lasso"])
def test_a_large_model_in_raw_units_comes_near_the_exact_fit(kind):
    table, score, rng = gauntlet.raw_columns(6000, 300, 0)
    y, sizes = score + rng.normal(size=len(score)), np.sqrt(np.mean(table**2, 0))
    lower = np.r_[-np.inf, np.full(299, 0 if kind == "box" else -np.inf)]
    region = {"box": nj.sets.Box(lower), "lasso": nj.penalties.L1(1e-7 * sizes)}.get(kind)
    found = nj.solve(squares(table, y), 0 * sizes, KEY, 4000, constraint=region).params
    Q, R = np.linalg.qr(table / sizes)
    best = optimize.lsq_linear(R, Q.T @ y, (lower, np.inf), "bvls").x / sizes
    ours, least = (np.mean((table @ np.asarray(x, float) - y) ** 2) for x in (found, best))
    assert ours - least < 2.5 * 300 / 32_000


@hypothesis.given(st.integers(0, 10**6))
def test_a_box_step_in_a_low_rank_metric_is_the_quadratic_programs(seed):
    rng, box = np.random.default_rng(seed), nj.sets.Box(0, 1).bind(jnp.zeros(40))
    basis, scales = np.linalg.qr(rng.normal(size=(40, 3)))[0].T, 10 ** rng.uniform(-1, 0, 40)
    shrink, x = 10 ** rng.uniform(-2, 0, 3), rng.random(40)
    target, rank = x + rng.normal(size=40) * scales, rng.integers(4)
    root = (np.eye(40) + basis[:rank].T * (1 / shrink[:rank] - 1) @ basis[:rank]) / scales
    best = optimize.lsq_linear(root, root @ target, (0, 1), "bvls").x
    metric = LowRank(*map(jnp.asarray, (scales, basis, shrink, rank)))
    ours = np.clip(jax.jit(LowRank.prox)(metric, box, target, 1.0, x), 0, 1)
    assert np.linalg.norm(root @ (ours - best)) < 0.05 * np.linalg.norm(root @ (best - x))


@pytest.mark.parametrize("size", [2**16 + 1, 2**24])
def test_the_state_is_linear_in_the_parameters_and_has_no_cliff(size):
    levels = [nj.level(lambda x, *_: x @ x)]
    found = jax.eval_shape(
        lambda x: nj.solve(levels, x, KEY, 1), jax.ShapeDtypeStruct((size,), "f4")
    )
    assert {"lead", "metric"} <= found.refinements.keys()
    assert sum(leaf.size for leaf in jax.tree.leaves(found.state)) < 9 * size + 2**22


def test_errors_in_a_curvature_of_low_rank_do_not_compound():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 200))
    images = rows.T @ rows / 30 + 0.1 * rng.normal(size=(200, 200))
    unit = axes.Axes.diagonal(jnp.ones(200))
    new, _ = jax.jit(axes.measured)(unit, images, 0.0, jnp.inf, True)
    assert new.stiffness.min() > 0.5 and new.stiffness.max() < 10


@pytest.mark.slow
def test_intervals_in_raw_units_are_the_exact_fits():
    def run(key):
        return nj.solve(
            squares(X, Y), np.zeros(6), key, 2000, confidence=0.95, record=None
        ).interval

    lower, upper = np.swapaxes([jax.jit(run)(key) for key in jax.random.split(KEY, 100)], 0, 1)
    fit = sm.OLS(Y, X).fit(cov_type="HC0")
    assert 0.92 < np.mean((lower < fit.params) & (fit.params < upper)) < 0.985
    ideal = 2 * 1.96 * fit.bse * np.sqrt(len(X) / (8 * 2016))
    np.testing.assert_allclose(np.median(upper - lower, 0), ideal, rtol=0.1)


def test_first_samples_that_have_no_minimum_do_not_strand_the_run():
    def loss(x, _, key):
        return jnp.sum(jnp.exp(x) - x + 4 * jax.random.normal(key, (3,)) * x)

    run = jax.jit(lambda key: nj.solve([nj.level(loss)], np.full(3, -2.0), key, 4000).params)
    assert np.abs([run(key) for key in jax.random.split(KEY, 240)[170:]]).max() < 0.35
