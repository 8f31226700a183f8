"""Everything lowers for accelerators, with no product that they would round to fewer bits."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from nasajax._certify.stationarity import descent, gap
from nasajax.sets._icg import bind_constraint
from tests import test_conformance, test_given, test_objectives, test_sets
from tests.common import KEY, returns


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setenv("NASAJAX_FUSION", "0")


def lowered(fn, *args):
    text = jax.export.export(jax.jit(fn), platforms=["cuda", "tpu"])(*args).mlir_module()
    assert "xla_cpu_small_call" not in text and "lapack" not in text
    return text


def rounded_products(text):
    return [line for line in re.findall(r"stablehlo.dot_general.*", text) if "HIGHEST" not in line]


@pytest.mark.parametrize("name", test_conformance.NAMES)
def test_each_method(name):
    levels = nj.problems.mean_deviation(returns(), 1.0)
    options = {"method": getattr(nj, name)(), "constraint": nj.sets.Simplex(), "record": None}
    options["tol"] = 1e-3 if name == "linasa" else None

    def run(key):
        return nj.solve(levels, np.full(5, 0.2), key, 100, **options).params

    assert not rounded_products(lowered(jax.vmap(run), jax.random.split(KEY, 4)))


@pytest.mark.parametrize("name", test_sets.CASES)
def test_each_set(name):
    given, shape, _ = test_sets.CASES[name]

    def step(x):
        region = bind_constraint(given, x)
        found = region.project_fully(x, x)[0]
        return found, descent(region, found, x), gap(region, found, x)

    assert not rounded_products(lowered(step, jnp.ones(shape)))


def test_per_item_and_log_space_levels_and_penalties():
    levels = test_objectives.CASES["partial_auc"][0]()
    penalty = nj.penalties.Group(0.1, [0, 0, 1])
    text = lowered(
        lambda w: nj.solve(levels, w, KEY, 10, constraint=penalty).params, test_objectives.W
    )
    assert "scatter" in text and rounded_products(text)  # The model's own, which are left to it.


def test_conditional_levels():
    text = lowered(lambda x: nj.solve(test_given.regression(), x, KEY, 10).params, jnp.zeros(()))
    assert "stablehlo.while" in text and not rounded_products(text)


def test_the_certified_gap_overrides_a_models_precision():
    levels = [nj.level(lambda x, _, r: jnp.mean((r @ x) ** 2), nj.minibatch(returns(), 4))]
    text = lowered(lambda x: nj.diagnose(levels, x, constraint=nj.sets.Simplex()).gap, jnp.ones(5))
    assert "stablehlo.dot_general" in text and not rounded_products(text)
