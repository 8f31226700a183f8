"""The loop asks XLA for one kernel. That must change no result, and never fail to compile."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from nasajax._jax import lanes
from tests.common import FIXED, KEY, returns, written_out

STEPS = 256
MATRIX = np.random.default_rng(0).normal(size=(12, 12)) / 4


def everything(x, key):
    """Uses nearly every operation that the kernel admits."""
    e = jax.random.normal(jax.random.fold_in(jax.random.split(key)[0], 1), x.shape)
    y = jnp.concatenate(jnp.split(jnp.pad(x, 1)[::-1][1:-1], 2)) + jnp.stack([e, x]).T.max(1)
    y = (
        jax.nn.sigmoid(y)
        + jax.scipy.special.erf(y)
        + jnp.expm1(jnp.cos(y))
        + jnp.log1p(y**2) ** 1.5
    )
    y = (
        jax.lax.cond(e[0] > 0, jnp.tanh, jnp.sin, e) * jnp.tanh(y) * jax.lax.rsqrt(1 + jnp.abs(y))
        + jnp.floor(e) % 2
    )
    return MATRIX @ y + jax.nn.logsumexp(y) + e[jnp.argmax(e)] + jnp.sign(e) * jnp.ceil(e).min()


LEVELS = {
    "everything": (everything, True),
    "sort": (lambda x, key: jnp.sort(x), False),
    "matrix product": (lambda x, key: (MATRIX @ jnp.outer(x, x)).sum(0), False),
    "long reduction": (lambda x, key: jnp.sin(x[:, None] * jnp.arange(400) / 400).sum(1), False),
    "bfloat16": (lambda x, key: jnp.bfloat16(MATRIX) @ x.astype(jnp.bfloat16), False),
}


on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only CPU loops are fused")


def is_fused(fn, *args):
    return "xla_cpu_small_call" in jax.jit(fn).lower(*args).as_text()


def profiled(folder, fn, *args):
    """The result, and the kernels that XLA really launched for it."""
    compiled = jax.jit(lambda *args: fn(*args)).lower(*args).compile()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        result = jax.block_until_ready(compiled(*args))
    (path,) = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    launches = (event for event in events if "hlo_op" in dict(event.stats))
    return result, sum(1 for _ in itertools.islice(launches, 50 * STEPS))


@pytest.mark.slow_but("everything", "sort")
@on_cpu
@pytest.mark.parametrize("name", LEVELS)
def test_only_loops_that_fit_are_fused_and_results_are_unchanged(
    name, monkeypatch, tmp_path, request
):
    fn, fits = LEVELS[name]
    if fits:
        request.getfixturevalue("optimised")
    levels = [nj.level(lambda x, _, key: fn(x, key)), nj.level(lambda x, y, _: jnp.mean(y**2))]

    def run(key):
        found = nj.solve(levels, np.full(12, 0.1), key, STEPS, method=nj.linasa(0.01, 1000))
        return jnp.where(found.skipped, jnp.nan, found.params)

    found, launches = profiled(tmp_path / "on", run, KEY)
    assert np.isfinite(found).all() and is_fused(run, KEY) == fits
    if fits:
        assert launches < 3 * STEPS
        monkeypatch.setenv("NASAJAX_FUSION", "0")
        unfused, _ = profiled(tmp_path / "off", run, KEY)
        assert not is_fused(lambda key: run(key), KEY)
        np.testing.assert_allclose(unfused, found, atol=1e-6)


@pytest.mark.slow_but("solve")
@on_cpu
@pytest.mark.parametrize("form", ["solve", "lanes", "optax"])
def test_the_default_launches_about_one_kernel_a_step_or_less(form, monkeypatch, tmp_path):
    levels, start, simplex = written_out(returns(), 1), jnp.full(5, 0.2), nj.sets.Simplex()

    def solve(key):
        return nj.solve(levels, start, key, STEPS, constraint=simplex).params

    def optax_loop(key):
        tx = nj.as_optax(levels, constraint=simplex)

        def step(carry, _):
            updates, state = tx.update(None, carry[1], carry[0], key=key)
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (start, tx.init(start)), length=STEPS)[0][0]

    def lanes(key):
        return jax.vmap(solve)(jax.random.split(key, 8))

    run = {"solve": solve, "lanes": lanes, "optax": optax_loop}[form]
    assert 0 < profiled(tmp_path, run, KEY)[1] < (40 if form == "optax" else 3) * STEPS
    monkeypatch.setenv("NASAJAX_FUSION", "0")
    assert not is_fused(lambda key: run(key), KEY)


@pytest.mark.slow
@on_cpu
def test_the_choice_is_made_again_under_vmap():
    def runs(assets):
        levels, start = written_out(returns(assets=assets), 1), np.full(assets, 1 / assets)
        options = {"method": FIXED, "constraint": nj.sets.Simplex()}
        return jax.vmap(lambda key: nj.solve(levels, start, key, 300, **options).params)

    keys = jax.random.split(KEY, 412)
    assert is_fused(runs(600), keys[:4]) and not is_fused(runs(600), keys[:9])
    # These go in three groups, the last of them padded.
    assert is_fused(runs(20), keys)
    np.testing.assert_allclose(runs(20)(keys)[::-51], runs(20)(keys[::-51]), atol=1e-4)


def test_a_kernel_whose_arguments_are_constants_compiles():
    # XLA copies constants into a call, and then aborts on the arguments that this leaves unused.
    tx = nj.as_optax(written_out(returns()), FIXED, constraint=nj.sets.Simplex())
    x = jnp.full(5, 0.2)

    def update():
        return tx.update(0 * x, tx.init(x), x, key=KEY)[0]

    np.testing.assert_allclose(jax.jit(update)(), update(), atol=1e-7)


def test_runs_in_lanes_give_what_vmap_gives():
    def fn(x, key, shared):
        total = jax.lax.while_loop(lambda t: t < shared, lambda t: t + jnp.abs(x[0]), 0.0)
        return everything(x, key), total, jnp.einsum("ij,ij->i", *[x.reshape(3, 4)] * 2), shared

    xs, keys = jax.random.normal(KEY, (9, 12)), jax.random.split(KEY, 9)
    ours = jax.jit(lanes.across(fn, (True, True, False), 9))(xs.T, keys, 3.0)
    for a, b in zip(ours, jax.jit(jax.vmap(fn, (0, 0, None), -1))(xs, keys, 3.0), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)
