import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import nasajax as nj
from tests.common import KEY, START, bowl, returns

BETAS = [1.0, 3.0, 30.0]


def run(key, beta):
    return nj.solve(bowl(), START, key, 300, method=nj.linasa(0.05, beta))


@pytest.fixture(scope="module")
def grid():
    return nj.sweep(run, KEY, seeds=4, beta=BETAS)


@settings(max_examples=10)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 5))
def test_any_grid_comes_back_in_order_with_shared_seeds(seeds, first, second):
    a, b = np.arange(first), np.arange(second) / 2
    found = nj.sweep(
        lambda key, b, a: {"key": jax.random.key_data(key), "at": 100 * a + b}, KEY, seeds, a=a, b=b
    )
    np.testing.assert_array_equal(found["at"], np.tile((100 * a[:, None] + b)[..., None], seeds))
    keys = jax.random.key_data(jax.random.split(KEY, seeds))
    np.testing.assert_array_equal(found["key"], np.broadcast_to(keys, (first, second, seeds, 2)))


def test_each_run_is_the_run_on_its_own(grid):
    assert grid.params.shape == (3, 4, 3) and grid.history["objective"].shape == (3, 4, 100)
    np.testing.assert_allclose(
        grid.params[1, 2], run(jax.random.split(KEY, 4)[2], 3.0).params, atol=1e-5
    )


def test_it_works_under_jit(grid):
    found = jax.jit(lambda key: nj.sweep(run, key, 4, beta=BETAS).params)(KEY)
    np.testing.assert_allclose(found, grid.params, atol=1e-5)


@pytest.mark.slow
def test_the_problems_own_settings_and_data_can_be_swept(x64):
    def run(key, table, aversion, cap, steps):
        levels = nj.problems.mean_deviation(table, aversion)
        return nj.solve(
            levels, np.full(5, 0.2), key, steps, constraint=nj.sets.Budget(0, cap)
        ).params

    tables = [returns(seed=0), returns(seed=1)]
    found = nj.sweep(run, KEY, 1, table=tables, aversion=[0.1, 2], cap=[0.3, 1], steps=[50, 200])
    alone = run(jax.random.split(KEY, 1)[0], tables[1], 0.1, 0.3, 200)
    np.testing.assert_allclose(found[1, 0, 0, 1, 0], alone, atol=1e-8)


def test_new_numbers_and_data_compile_nothing(compilations):
    def study(key, table, tau, betas):
        levels = nj.problems.mean_deviation(table, 1.0)

        def run(key, beta):
            options = {"method": nj.linasa(tau, beta), "constraint": nj.sets.Simplex()}
            return nj.solve(levels, np.full(5, 0.2), key, 100, **options).params

        return nj.sweep(run, key, 2, beta=betas)

    first, other_key = study(KEY, returns(seed=0), 0.1, [1.0, 2.0]), jax.random.key(1)
    with compilations() as seen:
        second = study(other_key, returns(seed=1), 0.2, [3.0, 4.0])
    assert not seen and not np.allclose(first, second)


def test_batched_linear_algebra_does_not_starve_the_threads():
    def run(key):
        def shrink(_, x):
            return nj.sets.NuclearBall(3.0).project(2 * x)

        return jax.lax.fori_loop(0, 30, shrink, jax.random.normal(key, (12, 12)))

    norms = np.linalg.norm(nj.sweep(run, KEY, 256), "nuc", (1, 2))
    np.testing.assert_allclose(norms, 3, rtol=1e-4)


def test_a_table_of_solutions(grid):
    table = nj.table(grid, beta=BETAS)
    assert table.index.names == ["beta", "seed"] and len(table) == 12
    row = table.loc[(3.0, 2)]
    assert row["status"] == "completed" and row["samples"] == 316
    assert row["params[1]"] == grid.params[1, 2, 1] and row["objective"] == grid.objective[1, 2]


def test_a_table_of_any_pytree():
    starts = [[0.0, 1.0], [2.0, 3.0]]
    found = nj.sweep(lambda key, start: {"a": {"b": start}, "c": start.sum()}, KEY, 2, start=starts)
    table = nj.table(found, start=starts)
    assert list(table) == ["a.b[0]", "a.b[1]", "c"] and table.loc[(1, 0), "c"] == 5
    assert nj.table(jnp.arange(3))["value"].tolist() == [0, 1, 2]


def test_the_seed_interval_is_students(grid):
    values = np.asarray(grid.params, float)
    expected = stats.t.interval(0.9, 3, values.mean(1), stats.sem(values, 1))
    np.testing.assert_allclose(nj.seed_interval(grid.params, 0.9, axis=1), expected)


def test_plots_draw_the_data_and_keep_labels_as_text(grid):
    label = r"_costs $\nonsense$"
    ax = nj.plots.convergence({label: grid}, optimum=0.0)
    median = np.median(np.abs(grid.history["objective"]).reshape(12, -1), 0)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), median, rtol=1e-6)
    assert ax.get_legend().get_texts()[0].get_text() == label
    ax.figure.canvas.draw()  # This would raise on the label, were it read as a formula.

    table = nj.table(grid, beta=BETAS).rename(columns={"objective": label})
    ax = nj.plots.sweep(table, "beta", label)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.median(grid.objective, 1), rtol=1e-6)
    ax.figure.canvas.draw()
    plt.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nj.sweep(run, KEY, 0, beta=[1]), "seeds must be"),
        (lambda: nj.sweep(run, KEY, 2, beta=[]), "axis beta is empty"),
        (lambda: nj.sweep(run, KEY, 2, beta=1.0), "axis beta must be a non-empty list"),
        (lambda: nj.sweep(run, KEY, 2, beta=["a", "b"]), "Loop in Python"),
        (lambda: nj.sweep(run, KEY, 2, beta=[np.zeros(2), np.zeros(3)]), "one shape"),
        (lambda: nj.sweep(run, KEY, 10**9, beta=[1]), "the limit is"),
        (lambda: nj.sweep(lambda key: jnp.zeros(10**6), KEY, 10**6), "GiB"),
        (lambda: nj.sweep(lambda key, b: nj.minibatch(START, b), KEY, 2, b=[1, 2]), "sets a shape"),
        (lambda: nj.table(np.zeros((3, 4)), beta=[1, 2]), "same axes"),
        (lambda: nj.seed_interval(np.zeros((1, 3))), "two seeds"),
    ],
)
def test_bad_sweeps_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
