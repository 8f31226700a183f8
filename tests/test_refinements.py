"""The lists that the released calls stand for, and what each refinement is there to do.

test_default_transcription.py has their rules, and takes them out one at a time.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from nasajax import extend
from tests.common import KEY, START, TARGET, bowl, returns, written_out

ADAM = optax.adam(0.01)
TUNING = "trust lead rounding adapt_beta fresh_average final_step"


def names(method):
    return " ".join(one.name for one in method.refinements)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (nj.linasa(), f"warm_up plain_objective reuse {TUNING} metric newton"),
        (nj.nasa(0.1), f"warm_up scouting plain_objective {TUNING}"),
        (nj.scsc(), "warm_up trust rounding adapt_beta fresh_average final_step"),
        (nj.linasa(beta=2), "warm_up rounding final_step"),
        (nj.linasa(theory=True), "warm_up rounding final_step"),
        (
            nj.linasa().with_optimizer(ADAM),
            "warm_up plain_objective sample_ahead no_momentum rounding",
        ),
        (nj.linasa(0.1).with_optimizer(ADAM), "warm_up plain_objective sample_ahead rounding"),
        (nj.scsc().with_optimizer(ADAM), "warm_up rounding"),
        (
            nj.linasa(0.1).without("rounding").adding(extend.Lead()).with_optimizer(ADAM),
            "warm_up plain_objective sample_ahead lead",
        ),
    ],
)
def test_each_call_stands_for_a_list_that_it_prints(method, expected):
    assert names(method) == expected
    assert [line.split()[0] for line in repr(method).splitlines()[7:]] == expected.split()


def test_what_is_on_follows_from_the_list_and_not_from_the_settings():
    def run(method, **options):
        return nj.solve(written_out(returns()), np.full(5, 0.2), KEY, 50, method=method, **options)

    published = nj.linasa(0.1, 2.0)
    stripped = nj.linasa().replace(tau=0.1, beta=2.0, refinements=published.refinements)
    chex.assert_trees_all_equal(run(stripped), run(published))
    assert np.abs(run(published.adding(extend.Reuse())).params - run(published).params).max() > 1e-4
    chex.assert_trees_all_equal(run(None, optimizer=ADAM), run(nj.linasa().with_optimizer(ADAM)))


def test_with_no_refinements_it_is_the_paper_from_its_first_sample():
    method = nj.linasa(0.5, 2.0).replace(refinements=[])
    found = nj.solve(bowl(sigma=0.0), START, KEY, 1, method=method)
    assert found.samples == 2 and found.refinements == {}
    np.testing.assert_allclose(found.params, TARGET / 4)
    with pytest.raises(nj.SolveError, match="diverged"):
        nj.solve(bowl(sigma=0.0), START, KEY, 5000, method=method.replace(beta=0.45))


def test_warm_up_holds_x_and_averages_the_first_gradient():
    def run(key):
        levels = [nj.level(lambda x, _, key: x * (1 + jax.random.normal(key)))]
        method = nj.linasa(0.1, 1.0).adding(extend.WarmUp(100))
        return nj.solve(levels, 3.0, key, 0, method=method)

    found = nj.sweep(run, KEY, 400)
    assert (found.params == 3).all() and (found.samples == 100).all()
    # Weights in proportion to k leave 4/3 of a plain mean's variance.
    assert np.var(found.gradient) == pytest.approx(4 / 300, rel=0.2)


@pytest.mark.slow
def test_reuse_lowers_the_noise_and_draws_nothing_more():
    def run(key, method):
        levels = written_out(returns(), 1)[:2] + [nj.level(lambda x, y, _: y[1])]
        return nj.solve(levels, np.full(5, 0.2), key, 0, method=method)

    plain, reused = (
        nj.sweep(lambda key, m=m: run(key, m), KEY, 500)
        for m in (nj.linasa(0.1, 1), nj.linasa(0.1, 1).adding(extend.Reuse()))
    )
    assert (plain.samples == reused.samples).all()
    assert np.var(reused.gradient, 0).sum() < 0.7 * np.var(plain.gradient, 0).sum()


def test_trust_bounds_the_move_of_a_wild_sample_and_keeps_the_sample():
    def run(method):
        spike = nj.markov(lambda k, *_: (k + 1, jnp.where(k == 100, 1e6, 1.0)), 0)
        levels = [nj.level(lambda x, _, slope: slope * x, spike)]
        found = nj.solve(levels, 0.0, KEY, 88, method=method, output="last")
        return -found.params, found.gradient

    method = nj.linasa(0.1, 1.0)
    (short, z), (long, whole) = run(method.adding(extend.Trust())), run(method)
    assert short < 15 < 10_000 < long and z == pytest.approx(whole)


def test_lead_keeps_a_long_step_stable_and_can_be_swept():
    def run(key, steps):
        method = nj.linasa(0.3, 0.25).adding(extend.Lead(steps))
        return nj.solve(bowl(sigma=0.0), START, key, 400, method=method, output="last").params

    none, led = nj.sweep(run, KEY, 1, steps=[0.0, 1.5])[:, 0]
    assert not np.abs(none - TARGET).max() < 1 and np.abs(led - TARGET).max() < 1e-4


def test_rounding_keeps_steps_that_float32_would_lose():
    def travelled(method):
        levels = [nj.level(lambda x, *_: -x)]
        return nj.solve(levels, 1000.0, KEY, 10_000, method=method, output="last").params - 1000

    method = nj.linasa(0.1, 2**13)
    assert travelled(method) == pytest.approx(1000 / 2**13, rel=0.01)
    assert travelled(method.without("rounding")) == 0


def test_rounding_keeps_no_copy_of_a_model_above_its_size():
    method = nj.linasa().adding(extend.Rounding(max_size=2))
    states = jax.eval_shape(lambda: nj.solve(bowl(), START, KEY, 1, method=method)).refinements
    assert states["rounding"].x is states["rounding"].z is None


def test_adapt_beta_follows_the_curvature():
    def run(key, curvature):
        levels = [nj.level(lambda x, _, key: curvature * (x - jax.random.normal(key)) ** 2)]
        return nj.solve(levels, 1.0, key, 2000, record="beta").history["beta"][-1] / curvature

    ratios = np.array(nj.sweep(run, KEY, 1, curvature=[2.0**-12, 2.0**12]))
    assert 1 < ratios.min() < 100 and ratios.max() == pytest.approx(ratios.min(), rel=1e-3)


def test_the_final_step_puts_the_answer_on_the_boundary():
    def answer(method):
        return nj.solve(
            bowl(), START, KEY, 200, method=method, constraint=nj.sets.Box(-1, 2)
        ).params

    method = nj.linasa(0.05, 2.0)
    assert answer(method.adding(extend.FinalStep()))[1] == -1 < answer(method)[1] - 0.01


def test_sample_ahead_and_no_momentum_give_the_gradient_at_the_current_point():
    def gradient(*names):
        method = nj.linasa().with_optimizer(optax.identity()).without(*names)
        tx = nj.estimate_gradient([nj.level(lambda x, *_: x**2 / 2)], method=method)
        _, state = tx.update(None, tx.init(1.0), 1.0)
        return tx.update(None, state, 3.0)[0]

    assert gradient() == 3 and gradient("sample_ahead") == 1
    assert gradient("no_momentum") == pytest.approx(1.2)


def test_rounding_serves_w_and_z_too():
    rises = nj.markov(lambda k, *_: (k + 1, jnp.where(k < 16, 1000, 1000.125)), 0)
    levels = [nj.level(lambda x, _, slope: slope * x, rises)]
    found = nj.solve(levels, 1.0, KEY, 10_000, method=nj.nasa(1e-4, 1e30), output="last")
    last = found.history["objective"][-1], found.gradient
    expected = 1000 + 0.125 * (1 - np.exp(-1))
    np.testing.assert_allclose(last, expected, atol=2e-3, rtol=0)


def test_adapt_beta_sees_moves_too_small_to_change_x():
    def run(key, centre):
        levels = [nj.level(lambda x, _, key: (x - centre - 0.01 * jax.random.normal(key)) ** 2)]
        found = nj.solve(levels, centre + 1, key, 30_000, record="beta")
        return found.history["beta"][-1]

    near, far = np.median(nj.sweep(run, KEY, 8, centre=[1.0, 100.0]), 1)
    assert 0.5 < far / near < 2


def test_adapt_beta_shortens_plain_steps_that_overshoot():
    def loss(x, _, key):
        return np.geomspace(1, 1e-4, 4) @ (x - 1) ** 2 / 2 + 1e-3 * x.sum() * jax.random.normal(key)

    options = {"method": nj.scsc(), "record": "params", "every": 1}
    found = nj.solve([nj.level(loss)], np.zeros(4), KEY, 2000, **options)
    assert np.abs(found.history["params"][300:, 0] - 1).max() < 0.15  # Without that, 0.4.


def test_storm_keeps_its_average_ahead_of_an_optimizer():
    def run(key):
        levels = [nj.level(lambda x, _, key: x * jax.random.normal(key))]
        return nj.solve(levels, 1.0, key, 50, method=nj.storm(), optimizer=optax.set_to_zero())

    assert np.var(nj.sweep(run, KEY, 400).gradient) == pytest.approx(0.1 / 1.9, rel=0.25)


@pytest.mark.parametrize("spoilt", ["model", "refinement"])
def test_a_step_that_spoils_a_state_is_dropped(spoilt):
    def poison(name, key):
        return jnp.where((spoilt == name) & (jax.random.uniform(key) < 0.01), jnp.nan, 0)

    class Noting(extend.Refinement):
        def start(self, x, estimate):
            return 0.0

        def adapt(self, state, clock, move, update, new):
            return state + poison("refinement", move.key)

    levels = [nj.level(lambda x, _, key, state: (x**2, state + poison("model", key)))]
    method = nj.linasa(0.1, 1.0).adding(Noting())
    with pytest.warns(RuntimeWarning, match="skipped"):
        found = nj.solve(levels, 1.0, KEY, 500, method=method, model_state=0.0)
    assert found.model_state == found.refinements["noting"] == 0
