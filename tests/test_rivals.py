"""The rival methods against their rules, written out in NumPy and fed the same samples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback

import nasajax as nj
from experiments import compare
from nasajax._levels import expectation
from nasajax._levels.binding import bind
from tests.common import KEY, START, bowl, noise
from tests.test_transcription import LOWER, UPPER, WARM_UP, X0, Problem

pytestmark = pytest.mark.usefixtures("x64")
TAU, BETA, STEPS, DEPTH = 0.1, 1.5, 30, 3
PERIOD, RESTART, RADIUS, RATE = 7, 5, 0.03, 0.02
PROBLEM, NOISE = Problem(DEPTH), 0.3 * np.random.default_rng(0).normal(size=(50, 3))


@pytest.fixture(scope="module")
def samples():
    """Each step's two draws, and the two batches of a restart, by level."""

    def step(number):
        chain = bind(PROBLEM.on_table(NOISE), X0)
        drawn, spare = chain.draw(KEY, number, 2)
        key = jax.random.wrap_key_data(jnp.stack([spare, (number - WARM_UP).astype(jnp.uint32)]))
        batches = [
            [expectation._draw(link, expectation.stream(key, 2 * i + j), 0, 256) for j in (0, 1)]
            for i, link in enumerate(chain)
        ]
        return jnp.array(drawn)[..., 0], jnp.array(batches)[:, :, :RESTART, 0]

    with jax.enable_x64(True):
        rows = jax.jit(jax.vmap(step))(jnp.arange(WARM_UP + STEPS, dtype=jnp.int32))
    return list(zip(*(NOISE[index] for index in rows), strict=True))


def g(i, x, y, e):
    return PROBLEM.value(i, x, y, e, np)


def jacobians(i, x, y, e):
    jx, jy = PROBLEM.jacobians(i, x, y, e, np)
    return np.stack([jx, 0 * jx if jy is None else jy])


def product(factors):
    gradient, row = factors[-1]
    for jx, jy in reversed(factors[:-1]):
        gradient, row = gradient + row @ jx, row @ jy
    return gradient


def gradient(x, w, draw):
    return product(
        [jacobians(i, x, y, e) for i, y, e in zip(range(DEPTH), [None, *w[:-1]], draw, strict=True)]
    )


def frank_wolfe(x, target, calls):
    for _ in range(calls):
        edge = np.where(x < target, UPPER, LOWER) - x
        x = x + np.clip((target - x) @ edge / (edge @ edge or 1), 0, 1) * edge
    return x


def transcribed(name, step, samples):
    x, z, w, held = X0, 0.0, [0.0] * DEPTH, [0.0] * DEPTH
    mean = square = 0.0
    for j, ((first, second), restarts) in enumerate(samples):
        k = j - WARM_UP
        b, moved = (2 / (j + 2), x) if k < 0 else (TAU, np.clip(x - TAU / BETA * z, LOWER, UPPER))
        if name == "storm" and k >= 0:
            moved = x + TAU * (np.clip(x - z / BETA, LOWER, UPPER) - x)
        if step == "icg" and k >= 0:
            moved = x + TAU * (frank_wolfe(x, x - z / BETA, int(np.ceil((k + 1) ** 0.5))) - x)
        if step == "adam" and k >= 0:
            mean, square = 0.9 * mean + 0.1 * z, 0.999 * square + 0.001 * z**2
            size = np.sqrt(square / (1 - 0.999 ** (k + 1))) + 1e-8
            moved = np.clip(x - RATE * mean / (1 - 0.9 ** (k + 1)) / size, LOWER, UPPER)
        if name == "nested_spider":
            moved = x + (moved - x) * RADIUS / max(np.linalg.norm(moved - x), RADIUS)

        new = []
        for i in range(DEPTH):
            y, later = (None, None) if i == 0 else (w[i - 1], new[i - 1])
            if name == "nested_spider" and max(k, 0) % PERIOD == 0:
                new.append(np.mean([g(i, moved, later, e) for e in restarts[i][0]], 0))
                held[i] = np.mean([jacobians(i, moved, later, e) for e in restarts[i][1]], 0)
            elif name == "nested_spider":
                new.append(w[i] + g(i, moved, later, first[i]) - g(i, x, y, first[i]))
                held[i] = (
                    held[i] + jacobians(i, moved, later, second[i]) - jacobians(i, x, y, second[i])
                )
            elif j == 0:
                new.append(g(i, moved, later, first[i]))
            elif name == "tscgd":
                rate = b ** ((DEPTH - 1 - i + 3) / (DEPTH + 3))
                beyond = x + (moved - x) / rate, None if i == 0 else y + (later - y) / rate
                new.append((1 - rate) * w[i] + rate * g(i, *beyond, first[i]))
            else:
                now, before = g(i, moved, later, first[i]), g(i, x, y, first[i])
                new.append((1 - b) * w[i] + now - (1 - b) * before)

        if name == "nested_spider":
            sampled = product(held)
        elif j == 0:  # With no estimates yet, each level is taken at the sample below.
            inner = [g(0, x, None, second[0])]
            sampled = gradient(x, [*inner, g(1, x, inner[0], second[1]), None], second)
        else:
            sampled = gradient(moved, new, second)
        if name == "storm" and j:
            z = (1 - b) * z + sampled - (1 - b) * gradient(x, w, second)
        else:
            z = (1 - b) * z + b * sampled if k < 0 else sampled
        x, w = moved, new
    return x, *w[:-1], z


@pytest.mark.parametrize(
    ("name", "step"),
    [(name, "own") for name in ("tscgd", "scsc", "storm", "nested_spider")]
    + [("scsc", "adam"), ("storm", "icg")],
)
def test_each_follows_its_rule(name, step, samples):
    spider, box = name == "nested_spider", nj.sets.Box(LOWER, UPPER)
    options = {"period": PERIOD, "restart": RESTART, "radius": RADIUS} if spider else {}
    found = nj.solve(
        PROBLEM.on_table(NOISE),
        X0,
        KEY,
        STEPS,
        method=getattr(nj, name)(TAU, None if step == "adam" else BETA, **options),
        constraint=nj.icg(box, tol=0) if step == "icg" else box,
        optimizer=optax.adam(RATE) if step == "adam" else None,
        output="last",
    )
    ours = found.params, *found.state.iterate.estimate.values, found.gradient
    for a, b in zip(ours, transcribed(name, step, samples), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)
    assert np.abs(found.params - X0).max() > 0.01 and found.params.dtype == np.float64
    restarts = spider * RESTART * (WARM_UP + 5)
    assert found.samples == 2 * DEPTH * (WARM_UP + STEPS + restarts)


@pytest.mark.slow
def test_intervals_cover_where_z_is_no_average():
    levels = [nj.level(lambda x, _, e: jnp.sum((x - e) ** 2), noise)]

    def run(key):
        return nj.solve(levels, START + 1, key, 3000, method=nj.scsc(), confidence=0.9).interval

    lower, upper = nj.sweep(run, KEY, 64)
    assert 0.82 < np.mean((lower < 0) & (upper > 0)) < 0.99
    with pytest.raises(ValueError, match="nested_spider lack"):
        nj.solve(levels, np.zeros((100, 3)), KEY, 1, method=nj.nested_spider(), confidence=0.9)


@pytest.mark.slow_but("storm")
@pytest.mark.parametrize("name", ["scsc", "storm", "nested_spider"])
def test_wild_samples_throw_no_run_off(name, optimised):
    with jax.enable_x64(False):
        problem = compare.entropic_risk()
        options = {"method": getattr(nj, name)(), "record": "answer", "at": [300, 500, 6000]}

        def run(key):
            return nj.solve(problem.levels, problem.start, key, 6000, **options).history["answer"]

        worst = compare.errors(problem, nj.sweep(run, jax.random.key(2), 32)).max(0)
    assert worst.max() < 10 * problem.error(problem.start) and worst[-1] < 0.5


def counter(x, _, key):
    return x + io_callback(lambda: np.float32(0), jax.ShapeDtypeStruct((), np.float32))


@pytest.mark.parametrize(
    ("inner", "method", "message"),
    [
        (
            nj.level(lambda x, _, s: x + s, nj.markov(lambda s, *_: (s, s), 0.0)),
            nj.tscgd(),
            "Markov",
        ),
        (nj.level(counter), nj.scsc(), "at two points"),
        (
            nj.level(lambda x, _, k: x + jax.random.normal(k, (2**26, 1))),
            nj.nested_spider(),
            "dense",
        ),
    ],
)
def test_a_level_that_cannot_serve_is_named(inner, method, message):
    with pytest.raises(ValueError, match=message):
        nj.solve([inner, bowl()[1]], START, KEY, 1, method=method)


def test_one_given_sample_and_items_cannot_serve_a_second_draw():
    tx = nj.estimate_gradient(bowl(), method=nj.storm())
    with pytest.raises(ValueError, match=r"storm needs a second.*levels\[0\].*samples="):
        tx.update(None, tx.init(START), START, samples=[START, None])
    with pytest.raises(ValueError, match="per-item"):
        nj.solve(
            nj.problems.contrastive(lambda x, r: (r, r), np.eye(3)), START, KEY, 1, method=nj.scsc()
        )
