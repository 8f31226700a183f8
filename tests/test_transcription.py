"""The methods against their update rules, written out in NumPy and fed the same samples."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nasajax as nj
from tests.common import KEY

pytestmark = pytest.mark.usefixtures("x64")
DIM, STEPS, WARM_UP = 3, 40, 16
X0 = np.array([0.4, -0.3, 0.2])
LOWER, UPPER = -0.35, 0.5


class Problem:
    """Level i is G = tanh(A y + B x) + e y, with e noise. The last is summed to a scalar."""

    def __init__(self, depth):
        rng = np.random.default_rng(depth)
        self.depth = depth
        self.a, self.b = rng.normal(size=(2, depth, DIM, DIM)) / 2
        self.seen = [[] for _ in range(depth)]

    def value(self, i, x, y, e, xp):
        y = x if y is None else y
        g = xp.tanh(self.a[i] @ y + self.b[i] @ x) + e * y
        return g.sum() if i == self.depth - 1 else g

    def jacobians(self, i, x, y, e, xp):
        slope = 1 - xp.tanh(self.a[i] @ (x if y is None else y) + self.b[i] @ x)[:, None] ** 2
        jx, jy = slope * self.b[i], slope * self.a[i] + xp.diag(e)
        if i == self.depth - 1:
            jx, jy = jx.sum(0), jy.sum(0)
        return (jx + jy, None) if y is None else (jx, jy)

    def on_table(self, noise):
        rows = nj.minibatch(noise, 1)
        return [
            nj.level(lambda x, y, e, i=i: self.value(i, x, y, e[0], jnp), rows)
            for i in range(self.depth)
        ]

    def levels(self, kind):
        def make(i):
            def sample(key):
                # Whole numbers, since a callback's thread would round floats to 32 bits.
                n = jax.random.randint(key, (DIM,), -500, 500, jnp.int32)
                jax.debug.callback(
                    lambda n: self.seen[i].append(np.array(n) / 1e3), n, ordered=True
                )
                return n.astype(float) / 1e3

            def explicit(x, y, key):
                e = sample(key)
                jx, jy = self.jacobians(i, x, y, e, jnp)
                if kind == "matrix-free":
                    parts = [None if j is None else (lambda v, j=j: j @ v) for j in (jx, jy)]
                    return self.value(i, x, y, e, jnp), nj.Jacobian(*parts)
                return self.value(i, x, y, e, jnp), jx if y is None else nj.Jacobian(jx, jy)

            if kind == "autodiff":
                return nj.level(lambda x, y, key: self.value(i, x, y, sample(key), jnp))
            return explicit

        return [make(i) for i in range(self.depth)]

    def run(self, samples, tau, beta, name, batch, warm_up):
        x, z, w = X0, 0.0, [0.0] * self.depth
        for j in range(warm_up + STEPS):
            k = j - warm_up
            t = 2 / (j + 2) if k < 0 else tau(k)
            dx = 0 * x if k < 0 else t * (np.clip(x - z / beta, LOWER, UPPER) - x)
            g, jx, jy = [], [], []
            for i in range(self.depth):
                y = None if i == 0 else (g if j == 0 or name == "plug_in" else w)[i - 1]
                es = samples[i][j * batch : (j + 1) * batch]
                g.append(np.mean([self.value(i, x, y, e, np) for e in es], 0))
                pairs = [self.jacobians(i, x, y, e, np) for e in es]
                jx.append(np.mean([p[0] for p in pairs], 0))
                jy.append(None if i == 0 else np.mean([p[1] for p in pairs], 0))
            gradient, row = jx[-1], jy[-1]
            for i in reversed(range(self.depth - 1)):
                gradient, row = gradient + row @ jx[i], None if i == 0 else row @ jy[i]
            z = (1 - t) * z + t * gradient
            new = []
            for i in range(self.depth):
                new.append((1 - t) * w[i] + t * g[i])
                if name == "linasa" and j > 0:
                    new[i] = new[i] + jx[i] @ dx + (jy[i] @ (new[i - 1] - w[i - 1]) if i else 0)
            x, w = x + dx, new
        return x, w, z


def check(problem, kind, method, tau, name, batch):
    box = nj.sets.Box(LOWER, UPPER)
    options = {"output": "last", "record": "values"}
    found = nj.solve(problem.levels(kind), X0, KEY, STEPS, method=method, constraint=box, **options)
    jax.effects_barrier()
    # The warm-up ends a block of steps whose first part is masked off.
    masked = (len(problem.seen[0]) // batch // 2 - WARM_UP) * batch
    samples = [seen[masked:] for seen in problem.seen]
    x, w, z = problem.run(samples, tau, 1.5, name, batch, WARM_UP)
    assert np.abs(x - X0).max() > 0.01
    ours = (found.params, [v[-1] for v in found.history["values"]], found.objective, found.gradient)
    for a, b in zip(jax.tree.leaves(ours), [x, *w, z], strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)


@pytest.mark.parametrize("depth", [1, 2, 3, 6])
def test_linasa(depth):
    check(Problem(depth), "autodiff", nj.linasa(0.1, 1.5), lambda k: 0.1, "linasa", 1)


@pytest.mark.slow_but("2-3")
@pytest.mark.parametrize(("depth", "batch"), [(1, 1), (2, 3), (3, 1), (6, 2)])
def test_nasa_with_a_schedule(depth, batch):
    def tau(k):
        return 0.5 / (k + 1.0) ** 0.5

    check(Problem(depth), "autodiff", nj.nasa(tau, 1.5, batch), tau, "nasa", batch)


def test_plug_in():
    check(Problem(3), "autodiff", nj.plug_in(0.1, 1.5), lambda k: 0.1, "plug_in", 1)


@pytest.mark.parametrize("kind", ["dense", "matrix-free"])
def test_hand_written_jacobians(kind):
    check(Problem(3), kind, nj.linasa(0.1, 1.5), lambda k: 0.1, "linasa", 1)


@pytest.mark.parametrize("depth", [1, 2, 3, 6])
@pytest.mark.parametrize("name", ["linasa", "nasa"])
def test_the_optax_form(depth, name):
    problem = Problem(depth)
    samples = 0.3 * np.random.default_rng(0).normal(size=(depth, STEPS + 1, DIM))
    levels = [nj.level(lambda *a, i=i: problem.value(i, *a, jnp)) for i in range(depth)]
    method = getattr(nj, name)(0.1, 1.5)
    tx = nj.as_optax(
        levels, method, constraint=nj.sets.Box(LOWER, UPPER), example=list(samples[:, 0])
    )

    def step(carry, batch):
        updates, state = tx.update(jnp.zeros(DIM), carry[1], carry[0], samples=list(batch))
        return (optax.apply_updates(carry[0], updates), state), carry[0]

    (_, state), path = jax.lax.scan(step, (X0, tx.init(X0)), samples.swapaxes(0, 1))
    x, w, z = problem.run(samples, lambda k: 0.1, 1.5, name, 1, warm_up=1)
    for a, b in zip(jax.tree.leaves((path[-1], state.estimate)), [x, *w, z], strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)
