"""Conditional nesting, against closed forms."""

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import nasajax as nj
from experiments import conditional
from nasajax._jax import repeats
from nasajax._levels import allocation, ladder
from tests import stored_runs
from tests.common import KEY

normal = jax.random.normal


def near(spread=1.0):
    return nj.given(lambda key, above: above + spread * normal(key, above.shape))


def regression(spread=1.0, slope=2.0):
    """F = (x - slope)². With m inner draws the minimum is at slope / (1 + spread² / m)."""
    return [
        nj.level(lambda x, _, seen: x * seen, near(spread)),
        nj.level(lambda x, y, a: jnp.mean((y - slope * a) ** 2), lambda key: normal(key, (4,))),
    ]


@hypothesis.given(st.integers(2, 3), st.lists(st.floats(-9, 9), min_size=3, max_size=3))
def test_the_weights_cancel_the_first_powers_of_the_bias(height, terms):
    blocks = np.polyval(terms[-height:], 2.0 ** -ladder.heights(height, 0))
    assert ladder.weights(height, height, 1) @ blocks == pytest.approx(terms[-1], abs=1e-9)


@pytest.mark.parametrize("log", [False, True])
def test_a_mean_of_a_traced_count_has_the_derivative_of_the_written_out_one(log):
    def term(args, number):
        return jnp.sin(args[0] * (number + args[1]))

    def looped(x, count):
        return repeats.reversible_mean(term, log, jax.ShapeDtypeStruct((), "f4"), count, (x, 1))

    def written(x):
        return (nj.log_mean_exp if log else jnp.mean)(term((x, 1), jnp.arange(5)))

    ours = jax.jit(jax.value_and_grad(looped))(0.3, 5)
    np.testing.assert_allclose(ours, jax.value_and_grad(written)(0.3), rtol=1e-5)


@jax.custom_vjp
def times(x, value):
    return x * value


times.defvjp(lambda x, v: (x * v, (x, v)), lambda kept, c: (c * kept[1], c * kept[0]))

SCALED = nj.level(lambda x, _, b: x * b, near())
SQUARE = nj.level(lambda x, y, _: y**2, near())
MEAN = nj.level(lambda x, y, _: y, normal)
CLOSED_FORMS = {
    # One inner draw would give exp(x²).
    "smooth": ([SCALED, nj.level(lambda x, y, _: jnp.exp(y), normal)], lambda x: jnp.exp(x**2 / 2)),
    "log inside": (
        [
            nj.level(lambda x, _, b: x * b + 500, near(2.0), log=True),
            nj.level(lambda x, y, _: y - 500, normal),
        ],
        lambda x: 2 * x**2,
    ),
    "log outside": (
        [SCALED, nj.level(lambda x, y, _: y, normal, log=True)],
        lambda x: x**2 / 2,
    ),
    "two deep": (
        [SCALED, SQUARE, nj.level(lambda x, y, _: y**2, normal)],
        lambda x: 6 * x**4,  # E (a² + 1)².
    ),
    "three deep": (
        [SCALED, SQUARE, nj.level(lambda x, y, _: y, near()), MEAN],
        lambda x: 3 * x**2,
    ),
    "between ordinary levels": (
        [
            nj.level(lambda x, _, e: 2 * x + e, normal),
            nj.level(lambda x, y, b, key: times(y, b) + normal(key), near()),
            nj.level(lambda x, y, _: (y, y**2), normal),
            nj.level(
                lambda x, y, _: y[0] + jnp.sqrt(y[1]),
                domain=lambda y: (y[0], jnp.maximum(y[1], 0.01)),
            ),
        ],
        lambda x: 2 * x,
    ),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
@pytest.mark.slow_but("log inside", "log outside", "two deep", "between ordinary levels")
def test_value_and_gradient_match_closed_forms(name):
    levels, exact = CLOSED_FORMS[name]
    found = nj.diagnose(levels, 0.7, draws=40_000)
    np.testing.assert_allclose(found[:2], jax.value_and_grad(exact)(0.7), rtol=0.05)
    assert not found.exact


@pytest.mark.parametrize("name", ["between ordinary levels", "log outside"])
@pytest.mark.slow_but("between ordinary levels")
def test_steps_find_the_minimum_under_further_levels(name):
    levels, exact = CLOSED_FORMS[name]
    levels = [*levels, nj.level(lambda x, y, _: (y - exact(0.7)) ** 2)]
    assert nj.solve(levels, 1.0, KEY, 20_000).params == pytest.approx(0.7, rel=0.04)


def test_the_draws_follow_the_noise_in_any_units_are_counted_and_resume(optimised):
    def run(spread=8.0, steps=3000, slope=2.0, **options):
        # The outcome has noise of its own. Without any, every number of draws is as good.
        outer = nj.level(
            lambda x, y, a, key: jnp.mean((y - slope * (a + normal(key, (4,)))) ** 2),
            lambda key: normal(key, (4,)),
        )
        return nj.solve([regression(spread)[0], outer], 0.0, KEY, steps, **options)

    quiet, loud, raw = run(0.3), run(), run(slope=2e8)
    doublings = [one.state.iterate.allocations[0].doublings for one in (quiet, loud, raw)]
    assert doublings[0] <= 1 and 3 <= doublings[1] <= 6 and abs(doublings[2] - doublings[1]) <= 1
    np.testing.assert_allclose([quiet.params, loud.params, raw.params / 1e8], 2, rtol=0.05)
    assert run(0.0).samples == 3016 * (1 + 8) and loud.samples > 2 * quiet.samples
    chex.assert_trees_all_equal(run(steps=2000, state=run(steps=1000).state).state, loud.state)


@pytest.mark.reviewed
@pytest.mark.slow
def test_samples_counts_every_inner_draw_and_those_that_the_fit_adds():
    keys = set()

    def draw(key, above):
        jax.debug.callback(lambda words: keys.add(words.tobytes()), jax.random.key_data(key))
        return above + 8 * normal(key, above.shape)

    # A callback turns the fit off. The warm-up's block is padded with steps that are not counted.
    found = nj.solve([nj.level(SCALED.fn, nj.given(draw)), regression()[1]], 1.0, KEY, 256)
    assert found.samples > 2 * 9 * 272 and len(keys) == found.samples - 272 + 8 * 112
    fitted = nj.solve(regression(8.0), 1.0, KEY, 1000)
    last = fitted.state.iterate.allocations[0].doublings
    assert last > 1 and fitted.samples >= 1016 * (1 + 8 * 2**last)


def ladder_of(draws, fn):
    blocks = np.concatenate([draws.reshape(len(draws), -1, 2**h).mean(2) for h in range(4)], 1)
    return np.stack([fn(blocks), 0 * blocks], 2)[..., None].astype("f4")


def test_a_bias_that_shows_doubles_the_draws_and_none_leaves_them():
    draws = np.random.default_rng(0).normal(size=(4000, 8))

    def one(old, row):
        return allocation.adapt(allocation.counted(old), row, False, 1), None

    step = jax.jit(lambda rows: jax.lax.scan(one, allocation.start(1, "f4"), rows)[0])
    assert step(ladder_of(draws, np.square)).doublings == 0
    assert step(ladder_of(0 * draws + 0.1, np.exp)).doublings == 0
    assert step(ladder_of(draws, np.abs)).doublings >= 2  # A cusp, whose bias falls as 1 / √m.


def test_a_mean_that_few_draws_leave_at_zero_gets_more():
    hit = nj.given(lambda key, _: jax.random.bernoulli(key, 0.45))
    levels = [
        nj.level(lambda x, _, hit: x**2 * hit, hit),
        nj.level(lambda x, y, _: (jnp.log(y) - jnp.log(0.45 * 4)) ** 2),
    ]
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert nj.solve(levels, 1.0, KEY, 3000).params == pytest.approx(2, rel=0.02)


def test_optax_takes_the_cases_from_a_loader_and_plug_in_stays_biased():
    levels, cases = regression(), normal(KEY, (3000, 4))

    def train(**options):
        adam = optax.adam(optax.cosine_decay_schedule(0.05, len(cases)))
        tx = optax.chain(nj.estimate_gradient(levels, **options), adam)

        def step(carry, batch):
            updates, state = tx.update(None, carry[1], carry[0], key=KEY, samples=[None, batch])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (jnp.zeros(()), tx.init(0.0)), cases)[0][0]

    np.testing.assert_allclose([train(), train(method=nj.plug_in())], [2, 1], rtol=0.04)


def test_groups_of_unequal_size_count_once_each():
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat([f"c{i}" for i in range(40)], rng.integers(1, 30, 40)))
    frame = pd.DataFrame({"seen": rng.normal(size=len(codes)), "case": codes})
    frame["label"] = frame.groupby("case").seen.transform(lambda s: 3 * s.mean() + len(s) / 30)
    rows, cases = nj.grouped((frame.seen, frame.label), frame.case, 16)
    levels = [
        nj.level(lambda x, _, row: x * row[0], rows),
        nj.level(lambda x, mean, first: jnp.mean((mean - first[1]) ** 2), cases),
    ]
    seen, label = frame.groupby("case").mean().to_numpy().T
    found = nj.solve(levels, 0.0, KEY, 3000, constraint=nj.sets.Box(0, 9))
    assert found.params == pytest.approx(seen @ label / (seen @ seen), rel=0.02)


@pytest.mark.slow
def test_a_checkpoint_resumes_and_knows_the_conditional_draw(optimised, tmp_path):
    def run(spread, folder=tmp_path):
        return nj.solve(regression(spread), 0.0, KEY, 17_000, checkpoint=folder)

    with stored_runs.stopped_after(1):
        run(3.0)
    with pytest.raises(nj.CheckpointError, match=r"levels\[0\]"):
        run(2.0)
    chex.assert_trees_all_equal(run(3.0).state, run(3.0, None).state)


@pytest.mark.slow
@pytest.mark.reviewed
@pytest.mark.judged
def test_intervals_cover_tolerances_hold_and_the_excess_is_honest(optimised):
    levels = conditional.PROBLEMS["instrumental"].levels()

    def run(key):
        found = nj.solve(levels, 9.0, key, 2000, confidence=0.9)
        return found.interval, found.params, found.excess, found.settled

    (lower, upper), x, excess, settled = nj.sweep(run, KEY, 100)
    assert np.mean((lower < 2) & (upper > 2)) == pytest.approx(0.9, abs=0.08)
    assert excess.mean() == pytest.approx(np.mean((x - 2) ** 2), rel=0.6) and settled.mean() > 0.95
    stopped = nj.solve(levels, 9.0, KEY, 10**5, atol=1e-3)
    assert stopped.status == nj.Status.CONVERGED and (stopped.params - 2) ** 2 < 1e-3


@pytest.mark.slow
@pytest.mark.judged
def test_the_judge_shows_plug_ins_bias():
    found = nj.solve(regression(), 0.0, KEY, 5000, method=nj.plug_in())
    assert found.excess == pytest.approx(1, rel=0.2) and not found.settled


@pytest.mark.slow
@pytest.mark.reviewed
def test_the_answer_has_a_derivative():
    slope = jax.grad(lambda slope: nj.solve(regression(slope=slope), 0.0, KEY, 3000).params)(2.0)
    assert slope == pytest.approx(1, rel=0.05)


@pytest.mark.slow
@pytest.mark.reviewed
def test_it_has_a_third_of_the_error_of_the_best_fixed_size(optimised):
    problem = conditional.PROBLEMS["logistic"]
    error, draws = conditional.ours(problem, 120_000, 48)
    assert 3 * error < conditional.best_fixed(conditional.fixed_sizes(problem, 200_000), draws)[0]


@pytest.mark.slow
@pytest.mark.parametrize("method", [nj.nasa(batch=2), nj.scsc(), nj.storm(), nj.linasa(0.01, 3.0)])
def test_every_method_takes_it(method):
    assert nj.solve(regression(), 0.0, KEY, 5000, method=method).params == pytest.approx(
        2, rel=0.05
    )


@pytest.mark.slow
def test_a_model_state_and_a_markov_chain_of_cases():
    chain = nj.markov(lambda s, x, key: (0.6 * s + 0.8 * normal(key, (4,)),) * 2, np.zeros(4))
    inner = nj.level(lambda x, _, seen, state: (x * seen, state + 1), near())
    found = nj.solve([inner, nj.level(regression()[1].fn, chain)], 0.0, KEY, 5000, model_state=0)
    assert found.params == pytest.approx(2, rel=0.05) and found.model_state == 5016


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nj.solve([SCALED], 0.0, KEY, 1), "last level cannot be given"),
        (lambda: nj.given(3), "needs a function"),
        (lambda: nj.per_item(lambda *_: 0, 3, near()), "takes no given"),
        (lambda: nj.solve([SCALED, *[SQUARE] * 8, MEAN], 0.0, KEY, 1), "limit is 8"),
        (lambda: nj.grouped(np.ones(3), [1, 2], 2), "one entry for each of the 3 rows"),
        (
            lambda: nj.diagnose([nj.level(SCALED.fn, nj.grouped([1.0], [1], 2)[0]), MEAN], 0.0),
            "must draw from the cases",
        ),
        (
            lambda: nj.estimate_gradient([SCALED, MEAN], example=[1.0, 1.0]).init(0.0),
            "must hold None",
        ),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
