"""Users' own parts. docs/extending.md has those that work; these are mostly ones that do not."""

import ast
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from nasajax import extend
from tests import test_docs
from tests.common import KEY, START, TARGET, bowl

PAGE = test_docs.EXAMPLE.findall((test_docs.ROOT / "docs/extending.md").read_text("utf-8"))


def from_the_manual(name):
    nodes = (node for example in PAGE for node in ast.parse(example).body)
    (node,) = (node for node in nodes if getattr(node, "name", None) == name)
    assert node.end_lineno - node.lineno < 40
    exec(ast.unparse(node), namespace := {"nj": nj, "jax": jax, "jnp": jnp})
    return namespace[name]


def test_the_manual_uses_public_names_alone():
    for node in ast.walk(ast.parse("".join(PAGE))):
        assert not getattr(node, "attr", "").startswith("_")
        assert not isinstance(node, ast.ImportFrom)


def test_msvr_tracks_a_linear_level_exactly_when_every_block_is_chosen():
    method = extend.Method(from_the_manual("MSVR")(1.0), extend.Proximal(), 0.1, 2.0)
    found = nj.solve(bowl(sigma=0.0), START, KEY, 20, method=method, record=("params", "values"))
    assert np.abs(found.history["params"][-1]).max() > 0.5
    np.testing.assert_allclose(found.history["values"][0], found.history["params"], atol=1e-5)


def test_the_check_finds_a_biased_method():
    with pytest.raises(AssertionError, match="In solve it reached.*biased"):
        extend.check_method(nj.plug_in())


@pytest.mark.slow
def test_the_check_tries_every_interface():
    @jax.custom_batching.custom_vmap
    def unless_batched(z):
        return z

    unless_batched.def_vmap(lambda size, batched, z: (0 * z, batched[0]))

    class Lazy(extend.Proximal):
        def move(self, at, z, *rest):
            return super().move(at, jax.tree.map(unless_batched, z), *rest)

    method = nj.linasa(lambda k: 0.5 / (1 + k / 10) ** 0.7, 2.0)
    with pytest.raises(AssertionError, match="In sweep"):
        extend.check_method(method.replace(step=Lazy()))
    with pytest.raises(AssertionError, match="In as_optax"):
        extend.check_method(method.adding(extend.WarmUp(16, updates=10**6)))


class Shrinks(extend.Set):
    def project(self, x):
        return x / jnp.maximum(jnp.abs(x).sum(), 1)  # Feasible, but not the nearest point.


class Sphere(extend.Set):
    def project(self, x):
        return x / jnp.linalg.norm(x)


class Backwards(extend.Set):
    def lmo(self, direction):
        return jnp.sign(direction)


class Smaller(extend.Set):
    def project(self, x):
        return jnp.clip(x, -1, 1)

    def lmo(self, direction):
        return -jnp.sign(direction) / 2


class IgnoresLength(extend.Penalty):
    def penalty(self, x):
        return jnp.abs(x).sum()

    def prox(self, x, length):
        return x - jnp.clip(x, -1, 1)


@pytest.mark.parametrize(
    ("part", "blamed"),
    [
        (Shrinks, "project"),
        (Sphere, "project"),
        (Backwards, "lmo"),
        (Smaller, "lmo"),
        (IgnoresLength, "prox"),
    ],
)
def test_the_check_finds_a_wrong_set(part, blamed):
    with pytest.raises(AssertionError, match=f"constraint's {blamed}.* is wrong"):
        extend.check_set(part(), np.zeros(3))


@pytest.mark.slow
def test_a_set_with_only_an_oracle_passes_in_a_pytree():
    class Cube(extend.Set):
        def lmo(self, direction):
            return -jnp.sign(direction)

    parts = {"a": Cube(), "b": nj.sets.Simplex()}
    extend.check_set(parts, {"a": np.zeros(2), "b": np.zeros(2)}, steps=2000)


def test_the_check_finds_a_sampler_with_another_mean():
    with pytest.raises(AssertionError, match="In solve it reached"):
        extend.check_sampler(nj.minibatch(np.arange(10.0), 1), [5.0])


def test_the_check_finds_a_state_that_is_kept_outside():
    calls = iter(np.arange(10**6, dtype=np.float32))

    class Counting(extend.Sampler):
        def take(self, key, state, params):
            return state, jax.pure_callback(lambda _: next(calls) % 7, jnp.float32(0), params[0])

    with pytest.raises(AssertionError, match="was resumed differs"):
        extend.check_sampler(Counting(), 3.0, steps=999)


def test_parts_may_work_in_wider_numbers_than_the_parameters(x64):
    class Wide(extend.Step):
        def start(self, x, region):
            return 0

        def move(self, at, z, region, clock):
            return at._replace(x=at.x - np.full(3, 0.1) * z, state=at.state + 1)

    method = nj.linasa(0.5, 1.0).replace(step=Wide())
    found = nj.solve(bowl(sigma=0.0), np.float32(START), KEY, 200, method=method, output="last")
    assert found.params.dtype == np.float32 and found.state.iterate.step_state == 200
    np.testing.assert_allclose(found.params, TARGET, atol=1e-4)


@pytest.mark.slow
def test_own_parts_get_certificates_and_intervals():
    class Uniform(extend.Sampler):
        def take(self, key, state, params):
            return state, jax.random.uniform(key, (3,), minval=-1)

    levels = [nj.level(lambda x, _, e: x + e, Uniform()), bowl()[1]]
    method = extend.Method(from_the_manual("MSVR")(0.5), extend.Proximal())
    penalty, best = from_the_manual("ElasticNet")(0.75, 1.0), np.array([0.125, -0.625, 0])
    options = {"method": method, "constraint": penalty, "atol": 1e-3, "confidence": 0.999}
    found = nj.solve(levels, START, KEY, 50_000, **options)
    assert found.status == nj.Status.CONVERGED
    assert (found.interval[0] <= best).all() and (best <= found.interval[1]).all()
    assert np.abs(nj.diagnose(levels, best, constraint=penalty).gradient_mapping).max() < 0.01


class Named(extend.Sampler):
    def __init__(self):
        self.kind = "normal"


class Bare(extend.LiNASA):
    def update(self, *args):
        return super().update(*args)._replace(tau=None)


class Forgetful(extend.LiNASA):
    def start(self, levels, x):
        return x


class Walk(extend.Sampler):
    def start(self):
        return 0

    def take(self, key, state, params):
        return (state + jax.random.normal(key),) * 2


def run(method, levels=None, **options):
    return nj.solve(levels or bowl(), START, KEY, 1, method=method, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nj.level(print, Named()), r"Named.kind is a str.*static = \('kind',\)"),
        (lambda: run(extend.LiNASA()), r"extend.Method\(estimator, step\)"),
        (lambda: extend.Method(extend.LiNASA, extend.Proximal()), "instance of.*Estimator"),
        (lambda: run(extend.Method(extend.Estimator(), extend.Proximal())), "must write update"),
        (lambda: run(None, constraint=extend.Penalty()), "must write"),
        (lambda: run(None, constraint=extend.Set()), "has no lmo"),
        (lambda: run(extend.Method(Bare(), extend.Proximal())), "momentum = False"),
        (
            lambda: run(
                extend.Method(from_the_manual("MSVR")(0.5), extend.Proximal()),
                nj.problems.contrastive(lambda x, r: (r, r), np.eye(3)),
            ),
            "msvr has no rule.*per-item",
        ),
        (lambda: run(extend.Method(Forgetful(), extend.Proximal())), "estimator_state.*into None"),
        (lambda: run(None, [nj.level(lambda x, _, s: x @ x + s, Walk())]), "fractions.*sampler's"),
        (lambda: nj.linasa().without("clip"), "no refinement 'clip'. It has.*'trust'"),
        (lambda: run(nj.linasa().without("adapt_beta")), "'fresh_average' needs 'adapt_beta'"),
        (lambda: run(nj.linasa().without("adapt_beta", "fresh_average")), "has neither"),
        (lambda: run(nj.linasa().replace(beta=2)), "has both"),
        (lambda: nj.linasa().replace(tau=2), "tau must be in"),
        (lambda: run(nj.scsc().adding(extend.Lead())), "scsc's z is none"),
        (lambda: run(nj.linasa(1, 1).replace(refinements=[extend.Trust()] * 2)), "Two refinements"),
        (
            lambda: run(nj.linasa(), optimizer=optax.sgd(1), constraint=nj.penalties.L1(1)),
            "penalty",
        ),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call()


def test_imports_run_one_way_through_the_folders():
    order = "_jax _support _sampling _levels sets _curvature _core _refinements _methods".split()
    order += ["_certify", "_run", "_checkpoints", "_solve", "_sweep"]
    root = pathlib.Path(nj.__file__).parent

    def rank(name):
        return order.index(name) if name in order else len(order)

    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nasajax."):
                assert rank(node.module.split(".")[1]) <= rank(own), (path, node.module)
