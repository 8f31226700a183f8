import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import nasajax as nj
from nasajax._levels.binding import bind
from tests.common import FIXED, KEY, START, TARGET, bowl, returns, written_out

MATRIX = np.array([[1.0, 2, 0], [0, 1, 3]], np.float32)
SQUARE = nj.level(lambda x, y, _: jnp.sum(y**2))


def first_gradient(levels, params):
    return nj.solve(levels, params, KEY, 0, method=FIXED).gradient


def test_pytree_jacobians_have_the_layout_of_jax_jacobian():
    params = {"w": np.float32([[1, 2], [3, 4]]) / 4, "b": np.float32([0.5, -1])}

    def inner(p):
        return {"h": jnp.tanh(p["w"] @ p["b"]), "s": jnp.sum(p["w"] ** 2)}

    def middle(y):
        return y["h"] * y["s"], jnp.outer(y["h"], y["h"])

    def outer(p, y):
        return jnp.sum(y[0] * p["b"]) + jnp.sum(jnp.sin(y[1]))

    levels = [
        lambda p, _, key: (inner(p), jax.jacobian(inner)(p)),
        lambda p, y, key: (middle(y), jax.jacobian(middle)(y)),
        lambda p, y, key: (outer(p, y), nj.Jacobian(*jax.jacobian(outer, (0, 1))(p, y))),
    ]
    expected = jax.grad(lambda p: outer(p, middle(inner(p))))(params)
    for name, leaf in first_gradient(levels, params).items():
        np.testing.assert_allclose(leaf, expected[name], rtol=1e-5)


def test_no_jacobian_is_formed():
    # A dense one would take 4 TB.
    levels = [nj.level(lambda x, _, key: jnp.sin(x)), SQUARE]
    found = nj.solve(levels, np.ones(1_000_000), KEY, 2, method=FIXED, output="last")
    assert found.params[0] < 1


def test_a_custom_vjp_works_in_the_forward_correction():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    runs = [
        nj.solve([nj.level(lambda x, _, k, f=f: f(x) - 1), SQUARE], START, KEY, 30, method=FIXED)
        for f in (double, lambda x: 2 * x)
    ]
    np.testing.assert_allclose(runs[0].params, runs[1].params, rtol=1e-6)


def test_functions_that_differ_only_in_a_derivative_rule_are_told_apart():
    def with_slope(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return [nj.level(lambda x, _, key: jnp.sum(identity(x)))]

    for slope in (2.0, 3.0, np.full(3, 4.0), np.full(3, 5.0)):
        np.testing.assert_allclose(first_gradient(with_slope(slope), START), slope)


def test_a_value_changed_after_a_first_call_is_seen():
    settings = {"target": 1.0}
    levels = [nj.level(lambda x, _, key: jnp.sum((x - settings["target"]) ** 2) / 2)]
    np.testing.assert_allclose(first_gradient(levels, START), -1)
    settings["target"] = 2.0
    np.testing.assert_allclose(first_gradient(levels, START), -2)


def test_a_level_is_itself_an_oracle():
    value, jacobian = nj.level(lambda x, y, _: x * y)(jnp.array([2.0]), jnp.array([3.0]), KEY)
    assert value == 6 and jacobian.params(jnp.ones(1)) == 3 and jacobian.y(jnp.ones(1)) == 2


def test_levels_that_share_a_sampler_draw_independently():
    # On one shared row, a variance's gradient would be exactly zero.
    table = returns()
    levels = written_out(table, 1)[:2] + [nj.level(lambda x, y, _: y[1])]
    x = np.full(5, 0.2)
    method = nj.linasa(lambda k: 1 / (k + 17), 1e9)
    found = nj.solve(levels, x, KEY, 200_000, method=method).gradient
    np.testing.assert_allclose(found, 2 * np.cov(table.T, bias=True) @ x, rtol=0.03)


@pytest.mark.parametrize("rows", [7, 100_003])
def test_rows_are_uniform_and_independent_across_levels_and_steps(rows):
    sampler = nj.minibatch(np.arange(rows), 2)
    chain = bind([nj.level(lambda x, y, r: jnp.mean(x * r), sampler)] * 2, jnp.zeros(()))
    drawn = np.hstack(jax.vmap(lambda k: chain.draw(KEY, k, 1)[0][0])(jnp.arange(50_000))).astype(
        int
    )
    assert drawn.min() >= 0 and drawn.max() < rows
    cells = drawn * 7 // rows
    for a, b in (
        (cells[:, 0], cells[:, 1]),
        (cells[:, 0], cells[:, 2]),
        (cells[1:, 0], cells[:-1, 0]),
    ):
        assert stats.chisquare(np.bincount(7 * a + b)).pvalue > 1e-3


@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_two_words_give_the_exact_row(high, low):
    sampler = nj.minibatch(np.zeros(70_001, bool), 1)
    assert sampler.draw(jnp.array([high, low], jnp.uint32)) == (high << 32 | low) * 70_001 >> 64


def test_a_domain_keeps_the_estimate_where_the_level_is_defined():
    inner = nj.level(lambda x, _, key: jnp.sum(x**2) + 0.1 + jax.random.normal(key))

    def run(domain):
        levels = [inner, nj.level(lambda x, y, _: jnp.sqrt(y), domain=domain)]
        return nj.solve(levels, TARGET, KEY, 3000, method=nj.linasa(0.1, 10), record="values")

    assert run(lambda y: jnp.maximum(y, 0.01)).history["values"][0].min() == np.float32(0.01)
    with pytest.raises(nj.SolveError, match="domain="):
        run(None)


def test_an_oracle_can_have_a_sampler_and_a_domain():
    rows = nj.minibatch(np.array([[1.0, 2, 3], [3, 4, 5]]), 2)
    levels = [
        nj.oracle(lambda x, _, r: (r.mean(0) @ x, r.mean(0)), rows),
        nj.oracle(lambda x, y, _: (jnp.log(y), 1 / y), domain=lambda y: jnp.maximum(y, 1e-3)),
    ]
    np.testing.assert_allclose(
        nj.diagnose(levels, np.ones(3)).gradient, np.array([2, 3, 4]) / 9, rtol=1e-6
    )


def test_check_jacobian():
    def written(factor, noise=0.0):
        def fn(x, _, key):
            a, b = jax.random.normal(key, (2, 2, 3))
            return jnp.sin((MATRIX + a) @ x), factor * jnp.cos((MATRIX + a) @ x)[:, None] * (
                MATRIX + a
            ) + noise * b

        return fn

    x = np.array([0.1, 0.2, 0.1])
    nj.check_jacobian(written(1), x)
    nj.check_jacobian(written(1, noise=1.0), x)
    for wrong in (written(1.01), written(-1), written(2, noise=1.0)):
        with pytest.raises(ValueError, match="J does not match G in params"):
            nj.check_jacobian(wrong, x)
    with pytest.raises(ValueError, match="J does not match G in y"):
        nj.check_jacobian(lambda x, y, key: (MATRIX[:, :2] @ y, MATRIX[:, :2].T), x, np.ones(2))


def test_data_as_people_hold_it():
    table = np.round(returns() * 1000)
    forms = (
        table.astype(np.float32),
        table,
        table.astype(int),
        table.tolist(),
        pd.DataFrame(table),
    )
    starts = (np.ones(5, np.float32), np.ones(5), np.ones(5, int), [1] * 5, pd.Series([1.0] * 5))
    options = {"method": FIXED, "constraint": nj.sets.Simplex()}
    runs = [
        nj.solve(written_out(t), x, KEY, 50, **options) for t, x in zip(forms, starts, strict=True)
    ]
    for run in runs[1:]:
        np.testing.assert_allclose(run.params, runs[0].params, atol=1e-5)


def test_changing_an_array_later_does_not_change_the_sampler():
    table = np.ones((1024, 16), np.float32)
    levels = [nj.level(lambda x, _, r: jnp.mean(x * r), nj.minibatch(table, 2))]
    table[:] = np.nan
    assert nj.diagnose(levels, 1.0).objective == pytest.approx(1)


@pytest.mark.parametrize(
    ("data", "size", "message"),
    [
        ([], 1, "empty"),
        (np.zeros((0, 3)), 1, "empty"),
        ([[1, 2], [3]], 1, "ragged"),
        ((np.zeros(3), np.zeros(4)), 1, "ragged"),
        ({"X": np.array([[1.0, np.nan]])}, 1, r"data\['X'\] holds nan at index \[0, 1\]"),
        (np.array([1.0, np.inf]), 1, "holds inf"),
        (np.array([1e300]), 1, "does not fit float32"),
        (np.array([2**40]), 1, "does not fit int32"),
        ([[1.0, None]], 1, "holds nan"),
        (["a", "b"], 1, "real numbers"),
        (3.0, 1, "scalar"),
        (np.zeros(3), 0, "size must be a whole number"),
        (np.zeros(3), 1.5, "size must be a whole number"),
    ],
)
def test_bad_data_is_named(data, size, message):
    with pytest.raises(ValueError, match=message):
        nj.minibatch(data, size)


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([], "non-empty list"),
        (bowl()[:1], r"levels\[0\], the last, must return a scalar"),
        (bowl()[::-1], r"(?s)levels\[0\] failed.*innermost first"),
        (
            [nj.level(lambda x, _, k: MATRIX @ x), nj.level(lambda x, y, k: y @ x)],
            r"(?s)levels\[1\] failed.*y = array\(2,\) from levels\[0\]",
        ),
        (
            [nj.level(lambda x, _, k: x), nj.level(lambda x, y, k: y[3])],
            r"levels\[1\] failed.*out of bounds",
        ),
        ([lambda x, _, k: (MATRIX @ x, MATRIX.T), SQUARE], r"levels\[0\].*must be array\(2, 3\)"),
        ([lambda x, _, k: (MATRIX @ x, lambda v: v), SQUARE], "matrix-free J"),
        ([lambda x, _, k: x @ x], r"must return \(G, J\).*nasajax.level"),
        ([bowl()[0], lambda x, y, k: (x @ y, x)], r"levels\[1\].*reads params.*Jacobian"),
        ([nj.level(lambda x, _, k: None)], "must return an array"),
        ([nj.level(lambda x, _, k: x @ x, domain=abs)], "innermost level has no y"),
        ([bowl()[0], nj.level(lambda x, y, k: y @ y, domain=jnp.sum)], "domain returns"),
    ],
)
def test_bad_levels_are_named(levels, message):
    with pytest.raises(ValueError, match=message):
        nj.solve(levels, START, KEY, 10)


def test_the_level_above_a_domain_follows_the_clamped_estimate():
    levels = [
        nj.level(lambda x, *_: x),
        nj.level(lambda x, y, _: y, domain=lambda y: jnp.maximum(y, 0)),
        nj.level(lambda x, y, _: x + 0 * y),
    ]
    with pytest.raises(nj.SolveError, match="domain") as caught:
        nj.solve(levels, 0.55, KEY, 20, method=nj.linasa(0.1, 1.0), record="values")
    inner, outer = caught.value.solution.history["values"]
    assert inner[0] > 0 == inner[-1]
    np.testing.assert_allclose(outer, inner, atol=1e-6)


def test_a_new_number_inside_a_jitted_helper_is_seen():
    def gradient(slope):
        levels = [nj.level(lambda x, *_: jax.jit(lambda x: slope * x)(x))]
        return nj.solve(levels, 0.0, KEY, 0, method=nj.linasa(0.1, 1.0)).gradient

    np.testing.assert_allclose([gradient(2.0), gradient(3.0)], [2, 3], rtol=1e-6)
