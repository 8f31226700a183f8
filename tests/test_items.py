import pickle

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import nasajax as nj
from experiments import per_item
from nasajax._levels.binding import bind
from nasajax._levels.rowwise import separate
from tests.common import KEY

X0 = jnp.ones(2)


def fed(items=5, **options):
    """The loader's sample is G itself, at x = 1."""
    return [
        nj.per_item(lambda x, _, values, ids: x[0] * values, items, **options),
        nj.level(lambda x, y, ids: jnp.mean(y(ids) ** 2)),
    ]


def drawn(ids=range(5), items=5, **options):
    return [
        nj.per_item(
            lambda x, _, key, ids: x[0] * ids + jax.random.normal(key, ids.shape), items, **options
        ),
        nj.level(lambda x, y, i: jnp.mean((y(i) - 2 * i) ** 2), nj.minibatch(np.array(ids), 4)),
    ]


@pytest.mark.parametrize("log", [False, True])
def test_rows_follow_their_rule_through_first_visits_and_repeats(log):
    tx = nj.estimate_gradient(fed(rate=0.3, log=log), example=[np.ones(4), np.arange(4)])
    update = jax.jit(lambda state, *samples: tx.update(None, state, X0, samples=samples))
    batch = st.lists(st.tuples(st.floats(1, 4), st.integers(0, 4)), min_size=4, max_size=4)

    @hypothesis.given(st.lists(batch, min_size=1, max_size=8))
    def check(batches):
        state, rows, visits = tx.init(X0), np.zeros(5), np.zeros(5, int)
        for pairs in batches:
            values, ids = map(np.array, zip(*pairs, strict=True))
            _, state = update(state, values, ids)
            for i in set(ids):
                own = values[ids == i]
                kept = (1 - max(0.3, 1 / (1 + visits[i]))) ** len(own)
                parts, weights = [rows[i], *own], [kept, *[(1 - kept) / len(own)] * len(own)]
                rows[i] = logsumexp(parts, b=weights) if log else np.dot(parts, weights)
                visits[i] += len(own)
        np.testing.assert_allclose(state.estimate.values[0].rows, rows, rtol=1e-5)
        np.testing.assert_array_equal(state.estimate.values[0].visits, visits)

    check()


def test_a_first_visit_is_unbiased_a_repeat_counts_twice_and_a_nan_is_dropped():
    tx = nj.estimate_gradient(fed())
    _, state = tx.update(None, tx.init(X0), X0, samples=[np.ones(3), np.zeros(3, int)])
    ids = np.array([3, 3, 1])
    _, state = tx.update(None, state, X0, samples=[np.array([1, np.nan, 1]), ids])
    assert state.skipped == 1 and state.estimate.values[0].visits.tolist() == [3, 0, 0, 0, 0]
    z, _ = tx.update(None, state, X0, samples=[np.array([1.0, 3.0, 5.0]), ids])
    np.testing.assert_allclose(z, [2 * (2**2 + 2**2 + 5**2) / 3, 0], rtol=1e-6)

    for bad in (5, -1):
        samples = [np.ones(3), np.array([0, bad, 1])]
        with pytest.raises(ValueError, match="index is out of range"):
            tx.update(None, state, X0, samples=samples)
    z, after = jax.jit(tx.update)(None, state, X0, samples=samples)
    assert np.isnan(z).all() and optax.tree.get(after, "strayed")
    chex.assert_trees_all_equal(after.estimate, state.estimate)


@pytest.mark.parametrize("fresh", [None, False])
def test_solve_converges_resumes_exactly_and_refuses_a_stray_index(fresh, compilations):
    levels = drawn(fresh=fresh)
    whole, part = (nj.solve(levels, X0, KEY, steps) for steps in (3000, 1234))
    assert whole.params[0] == pytest.approx(2, abs=0.02)
    # Twice from the same arrays, as resuming must not use them up.
    for state in (part.state, part.state, pickle.loads(pickle.dumps(part.state))):
        rest = nj.solve(levels, X0, KEY, 1766, state=state)
        chex.assert_trees_all_equal(rest.state, whole.state)
    with compilations() as seen, pytest.raises(nj.SolveError, match="out of range") as error:
        nj.solve(drawn([0, 1, 2, 3, 5], fresh=fresh), X0, KEY, 3000)
    assert error.value.solution.status == nj.Status.BAD_INDEX and not seen


def test_a_step_makes_no_copy_of_the_table():
    tx = nj.estimate_gradient(drawn(items=10**7))
    update = jax.jit(lambda state: tx.update(None, state, X0, key=KEY), donate_argnums=0)
    memory = update.lower(jax.eval_shape(tx.init, X0)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**5 and memory.alias_size_in_bytes > 8 * 10**7


def chained(**options):
    chain = nj.markov(lambda state, x, key: (state, state), 1.0)
    return nj.per_item(lambda x, _, state, ids: x[0] * state * ids, 5, chain, **options)


def above(fn, below=None):
    return [below or drawn()[0], nj.level(fn, nj.minibatch(np.arange(5), 2))]


@pytest.mark.parametrize(
    ("levels", "options", "message"),
    [
        (drawn()[:1], {}, "last level cannot be per-item"),
        (above(lambda x, y, i: y[i].sum()), {}, r"call y\(ids\) once"),
        (above(lambda x, y, i: (y(i) + y(i)).sum()), {}, r"call y\(ids\) once"),
        (above(lambda x, y, i: jax.vmap(y)(i).sum()), {}, "outside any vmap"),
        (above(lambda x, y, i: x.sum()), {}, "never reads the level below"),
        (above(lambda x, y, i: y(i * 1.0).sum()), {}, "must be integers"),
        (above(lambda x, y, i: y(i, np.ones(3)).sum()), {}, "need a row for each"),
        (above(lambda x, y, i: y(x.astype(int)).sum()), {}, "not from params"),
        (above(lambda x, y, i: y(i).sum(), nj.per_item(lambda x, *_: x[0], 5)), {}, "asked for 2"),
        (
            above(lambda x, y, i: y(i).sum(), nj.per_item(lambda *_: jnp.ones((2, 99)), 10**9)),
            {},
            "GiB",
        ),
        (above(lambda x, y, i: y(i).sum(), chained()), {"tol": 0.1}, "Markov chain"),
        (above(lambda x, y, i: y(i).sum(), chained(fresh=True)), {}, "need fresh draws"),
        (drawn(), {"method": nj.nasa(batch=2)}, "one draw a step"),
    ],
)
def test_misuse_is_named(levels, options, message):
    with pytest.raises(ValueError, match=message):
        nj.solve(levels, X0, KEY, 10, **options)


def test_levels_above_a_per_item_one_take_no_correction():
    levels = [
        fed()[0],
        nj.level(lambda x, y, ids: y(ids).mean() + x[1]),
        nj.level(lambda x, y, _: y),
    ]
    tx, samples = nj.estimate_gradient(levels), [np.zeros(1), np.zeros(1, int), None]
    _, state = tx.update(None, tx.init(X0), X0, samples=samples)
    _, state = tx.update(None, state, 11 * X0, samples=samples)
    assert state.estimate.values[1] == pytest.approx(0.9 * 1 + 0.1 * 11)


def slope(problem, found):
    optimum = problem.optimum
    return np.sum(found.params * optimum) / np.sum(optimum**2)


@pytest.mark.parametrize(
    ("name", "count"),
    [(name, count) for name in per_item.PROBLEMS for count in (160, 400_000)],
)
@pytest.mark.slow_but("instrumental-400000")
def test_the_default_has_no_bias_however_often_an_item_is_seen(name, count, optimised):
    problem = per_item.PROBLEMS[name](count)
    found = nj.solve(problem.levels, problem.start, KEY, 20_000)
    # With fewer rows than classes, even the exact gradient's steps are still 3.5% short here.
    slack = 0.06 if (name, count) == ("softmax", 160) else 0.02
    assert slope(problem, found) == pytest.approx(1, abs=slack)
    logged = found.history["objective"][-30:].mean()
    assert logged == pytest.approx(float(problem.exact(found.params)), rel=0.03, abs=0.01)


def test_running_means_have_no_bias_from_their_own_sample_and_ignore_frozen_parameters():
    problem = per_item.instrumental(160, fresh=False)

    def run(origin, frozen):
        inner, outer = problem.levels
        moved = inner.replace(fn=lambda x, *rest: inner.fn(x[0] - origin, *rest))
        start = problem.start + origin, jnp.full(3, frozen)
        adam = optax.adam(optax.cosine_decay_schedule(0.02, 4000))
        return nj.solve([moved, outer], start, KEY, 4000, optimizer=adam).params[0] - origin

    found = run(0.0, 0.0)
    np.testing.assert_allclose(found, problem.optimum, rtol=0.03)
    np.testing.assert_allclose([run(100.0, 0.0), run(0.0, 1e4)], [found] * 2, atol=1e-3)


def among_the_batch(x, _, __, ids, rows):
    """Each item's mean of x times the other rows of its batch."""
    return x[0] * (rows.sum() - rows) / (len(rows) - 1) + rows


@pytest.mark.parametrize(
    ("fn", "alone"),
    [
        (lambda x, _, key, ids, rows: x[0] * rows + jax.random.normal(key, rows.shape), True),
        (lambda x, _, key, ids, rows: jnp.exp(x * rows[:, None]).sum(1) * jnp.arange(9)[ids], True),
        (among_the_batch, False),
        (lambda x, _, key, ids, rows: jnp.cumsum(x[0] * rows), False),
        (lambda x, _, key, ids, rows: jnp.exp(x[0] * (rows[:, None] - rows)).mean(1), False),
    ],
)
def test_rows_that_read_each_other_are_told_from_those_that_do_not(fn, alone):
    items = nj.minibatch((np.arange(9), np.linspace(0, 1, 9)), 4)
    levels = [nj.per_item(fn, 9), nj.level(lambda x, y, batch: y(*batch).sum(), items)]
    assert separate(bind(levels, X0)[0]) == alone


def test_diagnose_draws_new_company_for_rows_that_read_their_batch():
    rows = np.linspace(-2, 3, 9)
    levels = [
        nj.per_item(among_the_batch, 9),
        nj.level(lambda x, y, b: jnp.mean(y(*b) ** 2), nj.minibatch((np.arange(9), rows), 2)),
    ]
    found = nj.diagnose(levels, 2 * X0, draws=40_000)
    means = 2 * rows.mean() + rows
    assert found.objective == pytest.approx(np.mean(means**2), rel=0.03)
    assert found.gradient[0] == pytest.approx(2 * rows.mean() * means.mean(), rel=0.1)


@pytest.mark.slow
@pytest.mark.reviewed
@pytest.mark.judged
@pytest.mark.parametrize("fresh", [None, False])
def test_tolerances_intervals_and_the_excess_are_fs(fresh):
    problem = per_item.instrumental(400_000, fresh=fresh)
    found = nj.solve(problem.levels, problem.start, KEY, 8000, atol=2e-3, confidence=0.99)
    excess = float(problem.exact(found.params) - problem.exact(problem.optimum))
    assert found.interval[0] < problem.optimum < found.interval[1]
    # Running means of items that are seen once are biased, and the answer must say so.
    assert (
        (found.status == nj.Status.CONVERGED) == found.settled == (excess < 2e-3) == (fresh is None)
    )
    assert found.excess == pytest.approx(excess, rel=0.2, abs=1e-3)
