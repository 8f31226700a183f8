"""The proof that a level sums over its rows, against a numerical test of the same thing.

Most cases are written for either NumPy or JAX, as `m`, so that testing them compiles nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import nasajax as nj
from nasajax._levels.binding import bind
from nasajax._levels.rowwise import rowwise

X = np.array([0.5, -1.2, 0.8], "float32")
TABLE = np.random.default_rng(0).normal(size=(8, 6, 3)).astype("float32")
# Two batches, then the same rows dealt afresh. They are square, so no shape gives an axis away.
BATCHES = TABLE[:, [[0, 1, 2], [3, 4, 5], [5, 0, 3], [2, 4, 1]]].reshape(-1, 3, 3)


def bound(fn, size=3, make=nj.level, **options):
    inner = make(lambda x, _, r: fn(x, r), nj.minibatch(TABLE[0], size), **options)
    return bind([inner, nj.level(lambda x, y, _: x[0])], X)[0]


def additive(values):
    """Whether dealing the rows afresh leaves the total of the two batches as it was."""
    totals = np.asarray(values, float).reshape(len(TABLE), 2, 2, -1).sum(2)
    return np.allclose(totals[:, 0], totals[:, 1], 0, 1e-5 * np.abs(values).max())


def verdicts(fn, log=False):
    values = np.array([fn(np, X.astype(float), r.astype(float)) for r in BATCHES])
    level = bound(lambda x, r: fn(jnp, x, r), log=log)
    return rowwise(level), additive(np.exp(values) if log else values)


def ids(r):
    return (r[:, 0] > 0) + (r[:, 1] > 0).astype(int)


def shifted(m, v, out, back):
    return back + m.log(m.mean(m.exp(v - out), 0))


PROVED, UNPROVED, FALSE = (True, True), (False, True), (False, False)
CASES = {
    PROVED: {
        "no rows": lambda m, x, r: x**2,
        "where": lambda m, x, r: m.mean(m.where(r @ x > 0, m.tanh(r[:, 0]), 0)) + x @ x,
        "normal equations": lambda m, x, r: r.T @ (r @ x - r[:, 0]) / len(r),
        "einsum": lambda m, x, r: m.einsum("ij,ik,ij->kj", r, r * x, r),
        "ravel": lambda m, x, r: m.mean(r.T.ravel() ** 2) + m.mean(r.ravel(order="F") ** 3),
        "reshape back": lambda m, x, r: m.sin(r.ravel()).reshape(3, 3).max(1).sum(),
        "intercept": lambda m, x, r: m.mean(m.hstack([m.ones((3, 1)), r[:, 1:]]) @ x),
        "two views": lambda m, x, r: m.mean(m.vstack([r, r**2]) @ x),
        "equal weights": lambda m, x, r: m.full(3, x[0]) @ r,
        "along columns": lambda m, x, r: m.sort(m.cumsum(r[:, ::-1], 1), 1).mean(0),
        "pad, split": lambda m, x, r: m.split(m.pad(r, ((0, 0), (1, 0))), 2, 1)[0].prod(1).sum(),
        "affine": lambda m, x, r: m.outer(x, x) @ m.where(x > 0, -r.sum(0) / x, x)[::-1] - 1,
        "stacked sums": lambda m, x, r: m.stack([r.mean(), x[0], (r**2).sum()])[1:],
        "count": lambda m, x, r: m.sum(r.argmax(1) == ids(r)) / 3,
        "embedding": lambda m, x, r: m.mean(x[ids(r)] * r[:, 2]),
        "label's column": lambda m, x, r: m.take_along_axis(r, ids(r)[:, None], 1).mean(),
        "one hot": lambda m, x, r: (ids(r)[:, None] == m.arange(3)).T @ r,
    },
    UNPROVED: {
        "centred": lambda m, x, r: m.mean(2 * r - r.mean(0)),
        "reversed": lambda m, x, r: r[::-1].sum(),
        "rows by number": lambda m, x, r: r[m.arange(3), ids(r)].mean(),
    },
    FALSE: {
        "no sum": lambda m, x, r: r @ x,
        "max": lambda m, x, r: x**2 + m.max(r),
        "first row": lambda m, x, r: r[0] @ x,
        "some rows": lambda m, x, r: r[1:].sum(),
        "weights": lambda m, x, r: x @ r,
        "iota": lambda m, x, r: m.mean(m.arange(3) * r[:, 0]),
        "reshaped weights": lambda m, x, r: m.mean(m.repeat(x, 3) * r.ravel()),
        "weights in where": lambda m, x, r: m.where(x[:, None] > 0, r, 0).sum(),
        "cumsum": lambda m, x, r: m.cumsum(r, 0).sum(),
        "median": lambda m, x, r: m.sort(r, 0)[1],
        "variance": lambda m, x, r: m.var(r @ x),
        "product of sums": lambda m, x, r: r.sum(0) @ r.sum(0),
        "ratio": lambda m, x, r: x / (r**2).sum(),
        "pairs": lambda m, x, r: m.mean(r @ r.T),
        "transposed": lambda m, x, r: m.mean(r * r.T),
        "misaligned": lambda m, x, r: m.mean(r.ravel() * r.T.ravel()),
        "reshaped across": lambda m, x, r: r[:, :2].reshape(2, 3).max(0).sum(),
        "rounded": lambda m, x, r: r.sum().astype(int),
        "integer division": lambda m, x, r: ids(r).sum() // 2,
        "any": lambda m, x, r: (r[:, 0] > 0) @ (r[:, 1] > 0),
        "count as index": lambda m, x, r: x[m.sum(r[:, 0] > 0) % 3],
        "rows by id": lambda m, x, r: r[ids(r)].sum(),
        "branch on a sum": lambda m, x, r: m.where(r.sum() > 0, x, 0),
        "logarithm": lambda m, x, r: m.log(m.mean(m.exp(r))),
    },
}
LOGARITHMS = {
    PROVED: {
        "plain": lambda m, x, r: x[0] + m.log(m.mean(m.exp(r @ x))) - 1,
        "shifted": lambda m, x, r: shifted(m, r, *[r.max(0)] * 2)[:2],
    },
    FALSE: {
        "mean": lambda m, x, r: m.mean(r @ x),
        "scaled": lambda m, x, r: 2 * m.log(m.mean(m.exp(r))),
        "negated": lambda m, x, r: x[0] - m.log(m.mean(m.exp(r))),
        "two": lambda m, x, r: m.log(m.mean(m.exp(r))) + m.log(m.mean(r**2)),
        "other shift": lambda m, x, r: shifted(m, r, r.max(), r.min()),
        "crossed shift": lambda m, x, r: shifted(m, r, (peak := r.max(0))[:, None], peak),
    },
}


def table(cases):
    rows = [pytest.param(f, key, id=name) for key in cases for name, f in cases[key].items()]
    return pytest.mark.parametrize(("fn", "expected"), rows)


@table(CASES)
def test_sums(fn, expected):
    assert verdicts(fn) == expected


@table(LOGARITHMS)
def test_logarithms(fn, expected):
    assert verdicts(fn, log=True) == expected


def with_slope(slope):
    fn = jax.custom_vjp(lambda v: v)
    fn.defvjp(lambda v: (v, v), lambda v, g: (g * slope(v),))
    return fn


def pooled(x, r):
    image = lax.conv(r[:, None], x[None, None, :2], (1,), "SAME")
    return lax.reduce_window(image, -jnp.inf, lax.max, (1, 1, 2), (1, 1, 1), "VALID").sum()


def recurrent(x, columns):
    return lax.scan(lambda h, v: (lax.sin(h * x[0] + v), h), jnp.zeros(3), columns)[1].sum()


def halved(v, stop):
    return lax.while_loop(lambda v: stop(v) > 0.1, lambda v: v / 2, v)


JAX_ONLY = {
    PROVED: {
        "convolution": pooled,
        "segments": lambda x, r: jax.ops.segment_sum(r @ x, ids(r), 3),
        "grad": jax.grad(lambda x, r: jax.checkpoint(jax.nn.relu)(r @ x).sum()),
        "custom slope": lambda x, r: with_slope(lax.cos)(r @ x).sum(),
        "scan over columns": lambda x, r: recurrent(x, r.T),
        "map": lambda x, r: lax.map(lambda row: row @ x, r).sum(),
        "cond": lambda x, r: lax.cond(x[0] > 0, r.sum, x.sum),
        "while": lambda x, r: jax.vmap(lambda v: halved(v, abs))(r[:, 0]).sum(),
    },
    FALSE: {
        "pooled slope": lambda x, r: with_slope(jnp.max)(r @ x).sum(),
        "scan over rows": lambda x, r: recurrent(x, r),
        "cond on rows": lambda x, r: lax.cond(r.sum() > 0, r.sum, x.sum),
        "while on rows": lambda x, r: halved(r[:, 0], jnp.max).sum(),
        "callback": lambda x, r: jax.pure_callback(np.cumsum, X, r[:, 0]).sum(),
    },
}


@table(JAX_ONLY)
def test_values_and_slopes(fn, expected):
    level = bound(fn)

    def both(r):
        value, pull = jax.vjp(lambda x: level(x, None, r), X)
        return jnp.append(value, *pull(jnp.ones_like(value)))

    assert (rowwise(level), additive(list(map(jax.jit(both), BATCHES)))) == expected


def test_an_oracle_needs_both_its_value_and_its_jacobian():
    assert rowwise(bound(lambda x, r: (jnp.mean(r @ x), r.mean(0)), make=nj.oracle))
    assert not rowwise(bound(lambda x, r: (jnp.mean(r @ x), r.max(0)), make=nj.oracle))
    assert not rowwise(bound(lambda x, r: (jnp.max(r @ x), r.mean(0)), make=nj.oracle))


def test_linear_solves_take_rows_as_their_right_sides_only():
    assert rowwise(bound(lambda x, r: jnp.sum(jnp.linalg.solve(jnp.diag(x), r.T) ** 2)))
    assert not rowwise(bound(lambda x, r: jnp.sum(jnp.linalg.solve(jnp.diag(x), r) ** 2)))


def test_rows_cannot_hide_in_a_mutable_array():
    def hidden(x, r):
        cell = jax.new_ref(x)
        cell[...] = r[0]
        return cell[...]

    assert not rowwise(bound(hidden))


def test_one_row_is_always_a_sum():
    assert rowwise(bound(lambda x, r: jnp.max(r @ x), size=1))


def test_constants_may_be_traced():
    seen = []
    level = bound(lambda x, r: jnp.mean(r @ (x * X)))
    jax.eval_shape(lambda level: seen.append(rowwise(level)), level)
    assert seen == [True]


def test_the_built_in_problems_are_proved():
    returns, problems = TABLE[0] / 100, nj.problems
    for levels, x in [
        (problems.mean_deviation(returns, 1.0, semi=True), X),
        (problems.mean_cvar(returns, 1.0), (X, 0.0)),
        (problems.entropic_risk(lambda x, r: r @ x, returns, 1.0), X),
    ]:
        assert all(rowwise(level) for level in bind(levels, x) if level.sampler.size)


# Each maps the last two values to a new one, and all are 3 by 3, so any order of them is valid.
STEPS = [
    lambda m, a, b: a * b,
    lambda m, a, b: a - b,
    lambda m, a, b: a @ b,
    lambda m, a, b: a.T,
    lambda m, a, b: m.sin(a),
    lambda m, a, b: m.where(b > 0, a, 1.0),
    lambda m, a, b: (a.ravel() * b.T.ravel()).reshape(3, 3),
    *(
        step
        for k in (0, 1)
        for step in (
            lambda m, a, b, k=k: m.cumsum(a, k),
            lambda m, a, b, k=k: m.broadcast_to(a.sum(k), (3, 3)),
            lambda m, a, b, k=k: m.broadcast_to(a.max(k, keepdims=True), (3, 3)),
            lambda m, a, b, k=k: m.concatenate([m.split(a, [2], k)[0], m.split(b, [2], k)[1]], k),
            lambda m, a, b, k=k: m.take_along_axis(a, (b > 0.01).astype(int), k),
        )
    ),
]


def test_what_is_proved_of_random_programs_is_true():
    rng, seen = np.random.default_rng(0), []
    for _ in range(150):
        program = rng.integers([len(STEPS), 2, 3], size=(rng.integers(1, 5), 3))

        def fn(m, x, r, program=program):
            values = [r, m.broadcast_to(x, (3, 3)), r]
            for step, a, b in program:
                values.append(STEPS[step](m, values[-1 - a], values[-1 - b]))
            return values[-1].sum()

        seen.append(verdicts(fn))
        assert seen[-1] != (True, False), program
    assert min(seen.count(PROVED), seen.count(FALSE)) > 15
