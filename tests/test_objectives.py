"""Each objective against its definition, written out over all the data."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.scipy.special import logsumexp
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score

import nasajax as nj
from experiments import datasets, networks
from tests.common import KEY

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 3)).astype(np.float32)
Y = np.arange(24) % 3 == 0
GRADES, QUERIES = RNG.integers(0, 3, 24), np.arange(24) % 4
GROUPS = np.minimum(np.arange(24) // 3, 5)
W = jnp.asarray(RNG.normal(size=(3, 3)) / 2, jnp.float32)
EDGES = RNG.integers(0, 7, (10, 2))  # With repeats and loops. Node 7 has no neighbour.
TASKS = X.reshape(4, 6, 3)
LAYERS = [lambda w, h: h @ w, lambda w, h: jnp.tanh(3 * h) @ w.T]


def score(w, rows):
    return jnp.tanh(rows @ w) @ w[0]


def loss(w, rows):
    return (score(w, rows) - rows[:, 0]) ** 2


def encode(w, rows):
    return rows @ w, jnp.tanh(rows) @ w.T


def leads(w):
    s = jnp.arcsinh(score(w, X)) / 0.2
    return s - s[:, None]


def ramp(lead):
    return jnp.log2(1 + jnp.exp(lead))


def risk(values, temperature, axis=None):
    return temperature * logsumexp(values / temperature, axis, b=1 / np.size(values, axis))


def average_precision(w):
    hits, misses = (2 / (1 + jnp.exp(-leads(w))))[Y][:, Y].sum(1), ramp(leads(w))[Y][:, ~Y].sum(1)
    return -jnp.log(hits / (hits + misses)).mean()


def ndcg(w):
    total = 0
    for query in range(4):
        own = query == QUERIES
        gains = 2.0 ** GRADES[own] - 1
        errors = (ramp(leads(w))[own][:, own] * (gains < gains[:, None])).sum(1)
        ideal = np.sort(gains)[::-1] @ (1 / np.log2(np.arange(6) + 2))
        total += gains @ jnp.log(1 + errors / rankdata(-gains)) / ideal
    return total / 4


def group_robust(w):
    return risk(jnp.array([loss(w, X[g == GROUPS]).mean() for g in range(6)]), 0.5)


def contrastive(w):
    a, b = (v / jnp.linalg.norm(v, axis=1, keepdims=True) for v in encode(w, X))
    return sum(risk(s - jnp.diag(s)[:, None], 0.3, 1).mean() for s in (a @ b.T, b @ a.T)) / 2


def maml(w):
    def task(rows):
        x = w
        for _ in range(2):
            x = x - 0.2 * jax.grad(lambda x: loss(x, rows[:4]).mean())(x)
        return loss(x, rows[4:]).mean()

    return jax.vmap(task)(TASKS).mean()


def graph_outputs(w):
    adjacent = np.eye(8)
    adjacent[*EDGES.T] = adjacent[*EDGES.T[::-1]] = 1
    mean = adjacent / adjacent.sum(1, keepdims=True)
    return mean @ LAYERS[1](w, mean @ LAYERS[0](w, X[:8]))


def squared(outputs, labels):
    return ((outputs - labels) ** 2).sum(1)


P, NODES = nj.problems, np.array([0, 2, 5, 7])
CASES = {
    "average_precision": (lambda: P.average_precision(score, X, Y, 5), average_precision),
    "partial_auc": (
        lambda: P.partial_auc(score, X, Y, 4, margin=0.2, temperature=3.0),
        lambda w: risk(ramp(leads(w))[Y][:, ~Y], 3.0, 1).mean(),
    ),
    "ndcg": (lambda: P.ndcg(score, X, GRADES, QUERIES, 8, rivals=1), ndcg),
    "entropic_risk": (lambda: P.entropic_risk(loss, X, 1.0, 2), lambda w: risk(loss(w, X), 1.0)),
    "few_groups": (lambda: P.group_robust(loss, X, GROUPS, 0.5, 6), group_robust),
    "many_groups": (lambda: P.group_robust(loss, X, GROUPS, 0.5, 4), group_robust),
    "contrastive": (lambda: P.contrastive(encode, X, 0.3, 3), contrastive),
    "maml": (lambda: P.maml(loss, TASKS[:, :4], TASKS[:, 4:], 0.2, 2, 1, tasks=3), maml),
    "graph_network": (
        lambda: P.graph_network(LAYERS, squared, X[:8], EDGES, NODES, X[8:12], 3, neighbours=1),
        lambda w: squared(graph_outputs(w)[NODES], X[8:12]).mean(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_estimates_converge_to_the_exact_objective_and_gradient(name):
    make, exact = CASES[name]
    value, gradient = jax.jit(jax.value_and_grad(exact))(W)
    method = nj.linasa(lambda k: 2 / (k + 20))
    found = nj.solve(make(), W, KEY, 40_000, method=method, optimizer=optax.set_to_zero())
    # The plug-in gradient is off by 6% on average precision, and 15% or more on the rest.
    assert jnp.linalg.norm(found.gradient - gradient) < 0.04 * jnp.linalg.norm(gradient)
    assert found.objective == pytest.approx(float(value), rel=0.01, abs=0.005)


def test_exact_metrics_match_the_definitions():
    ours = jax.jit(
        lambda w: (
            nj.metrics.contrastive(*encode(w, X), 0.3),
            nj.metrics.adapted_loss(loss, w, TASKS[:, :4], TASKS[:, 4:], 0.2, 2),
            P.propagate(LAYERS, w, X[:8], EDGES.T),
        )
    )
    theirs = jax.jit(lambda w: (contrastive(w), maml(w), graph_outputs(w)))
    chex.assert_trees_all_close(ours(W), theirs(W), atol=1e-5)


def train(levels):
    return nj.solve(levels, np.zeros(3), KEY, 300, optimizer=optax.adam(0.3))


def test_label_codes_and_tables_give_one_result_on_separated_data(compilations):
    def fit(features, y):
        return train(P.average_precision(lambda w, rows: rows @ w, features, y, 8))

    y = X[:, 0] > 0.5
    first = fit(X, y)
    assert nj.metrics.average_precision(X @ first.params, y) == 1 and first.skipped == 0
    forms = [
        (X.tolist(), (2 * y - 1).tolist()),
        (pd.DataFrame(X.astype(float), index=np.arange(24)[::-1]), pd.Series(y * 1.0)),
        (jnp.asarray(X), pd.DataFrame({"y": y}, dtype="Int64")),
    ]
    with compilations() as seen:
        for features, labels in forms:
            np.testing.assert_array_equal(fit(features, labels).params, first.params)
    assert set(seen) <= {"jit(gather)", "jit(broadcast_in_dim)"}  # Picking rows of a JAX array.


def test_one_positive_is_enough_for_every_batch_to_have_both_classes():
    y = X[:, 0] == X[:, 0].max()
    found = train(P.partial_auc(lambda w, rows: rows @ w, X, y, 8))
    assert found.skipped == 0 and (X @ found.params).argmax() == y.argmax()


@pytest.mark.slow
def test_average_precision_matches_tuned_libauc_on_mammography(data):
    found = []
    for (train_x, y), _, (test_x, test_y), params in datasets.mammography(data):
        levels = P.average_precision(networks.score, train_x, y)
        params = nj.solve(levels, params, KEY, 1500, optimizer=optax.adam(0.01)).params
        found.append(average_precision_score(test_y, networks.score(params, test_x)))
    assert np.mean(found) > 0.745


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: P.average_precision(score, X, 0 * Y), "needs both classes"),
        (lambda: P.average_precision(score, X, Y + 1), r"holds \[1, 2\]"),
        (lambda: P.average_precision(score, X, np.where(Y, "yes", "no")), "holds text"),
        (lambda: P.average_precision(score, X, Y[1:]), "each of the 24 rows"),
        (lambda: P.average_precision(score, X, Y, 8, positives=8), "leave room"),
        (lambda: P.ndcg(score, X, -GRADES, QUERIES), "relevance must"),
        (lambda: P.group_robust(loss, X, [None, *GROUPS[1:]], 1.0), "missing at row 0"),
        (lambda: P.entropic_risk(loss, X, 0.0), "temperature must be positive"),
        (lambda: P.entropic_risk(lambda w, r: loss(w, r).mean(), X, 1.0), "do not average"),
        (lambda: P.contrastive(score, X), r"must give \(a, b\)"),
        (lambda: P.maml(loss, X[:, 0], X[:, 0], 0.1), r"axes \(task, row\)"),
        (lambda: P.graph_network(LAYERS, squared, X[:5], EDGES, [0], X[:1]), "nodes are 0 to 4"),
        (lambda: P.graph_network(LAYERS, squared, X, EDGES, NODES, X), "4 training nodes"),
        (lambda: P.graph_network(LAYERS * 9, squared, X, EDGES, NODES, X[:4]), "at most"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        nj.solve(make(), W, KEY, 1)
