"""Times every method, set, sampler and problem, through each interface, beside plain JAX.

Each case runs small and large. A warm step is timed by the difference of two lengths of run.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from optax import projections

import nasajax as nj
from experiments import datasets, networks, plain
from experiments.bench import make_levels
from experiments.common import RESULTS, market, seconds, show

KEY, RUNS = jax.random.key(0), 16 if jax.default_backend() == "cpu" else 4096
SIMPLEX, P = nj.sets.Simplex(), nj.problems


class Case(NamedTuple):
    levels: list
    start: Any
    peer: Any  # (key, steps) -> params.
    method: Any = None
    constraint: Any = None
    optimizer: Any = None


def proximal(levels, start, constraint=None, project=None, name="linasa", peer_levels=None):
    like = "storm" if name == "nested_spider" else name  # Which does less work in a step.
    project = project or (lambda x: x)
    peer = functools.partial(
        plain.nested, peer_levels or levels, start, method=like, project=project
    )
    return Case(levels, start, peer, getattr(nj, name)(0.01, 3.0), constraint)


def portfolio(levels, size, **options):
    return proximal(
        levels, jnp.full(size, 1 / size), SIMPLEX, projections.projection_simplex, **options
    )


def methods(size):
    levels = make_levels(100 * market(8000, size))
    for name in ("linasa", "nasa", "plug_in", "tscgd", "scsc", "storm", "nested_spider"):
        yield name, portfolio(levels, size, name=name)


def bowl(sampler):
    return [nj.level(lambda x, _, e: x - 1 + e, sampler), nj.level(lambda x, y, _: jnp.sum(y * y))]


def sets(size):
    side, S, groups = int(size**0.5), nj.sets, np.arange(size) % 4
    half = functools.partial(projections.projection_halfspace, a=jnp.ones(size), b=1.0)
    # Where Optax has no projection, the peer's loop calls ours, or takes one Frank-Wolfe step.
    for region, project in [
        (S.Box(0, 0.5), lambda x: x.clip(0, 0.5)),
        (SIMPLEX, projections.projection_simplex),
        (S.L1Ball(1), projections.projection_l1_ball),
        (S.L2Ball(1), projections.projection_l2_ball),
        (S.HalfSpace(1, 1), half),
        *((one, one.project) for one in (S.Budget(0, 0.2), S.KSparse(3), S.GroupL1Ball(1, groups))),
        *((one, one.project) for one in (S.NuclearBall(2), S.Spectraplex(2))),
        *((one, lambda x, one=one: one.lmo(-x)) for one in (S.LpBall(3, 1), S.Birkhoff())),
        (nj.penalties.L1(1), lambda x: x - x.clip(-0.3, 0.3)),
    ]:
        shape = (side, side) if hasattr(region, "square") else (size,)
        noise = nj.minibatch(np.random.default_rng(0).normal(size=(1000, *shape)), 1)
        levels = [nj.level(lambda x, _, e: x - 1 + e[0], noise), bowl(None)[1]]
        yield type(region).__name__, proximal(levels, jnp.zeros(shape), region, project)


def samplers(size):
    def normal(key):
        return jax.random.normal(key, (size,))

    def walk(state, x, key):
        return (state / 2 + normal(key),) * 2

    table, start = np.float32(np.random.default_rng(0).normal(size=(8000, size))), jnp.zeros(size)
    stored, streamed = (
        [nj.level(lambda x, _, e: x - 1 + e.mean(0), make(table, 8)), bowl(None)[1]]
        for make in (nj.minibatch, nj.stream)
    )
    yield "minibatch", proximal(stored, start)
    yield "stream", proximal(streamed, start, peer_levels=stored)
    yield "simulator", proximal(bowl(normal), start)
    yield "key", proximal([nj.level(lambda x, _, key: x + normal(key)), bowl(None)[1]], start)
    yield "markov", proximal(bowl(nj.markov(walk, start)), start)


def problems(size):
    table, score = 100 * market(8000, size), networks.score
    yield "mean_deviation", portfolio(P.mean_deviation(table, 1.0), size)
    yield "mean_variance", portfolio(P.mean_variance(table, 1.0), size)
    yield "sine_chain", proximal(P.sine_chain(8, size), jnp.zeros(size))

    def loss(params, rows):
        return (score(params, rows) - rows[:, 0]) ** 2

    def encode(params, rows):
        return networks.forward(params[:1], rows), networks.forward(params[:1], rows[:, ::-1])

    (X, y), net = networks.imbalanced(4000, size), networks.initial([size, 32, 1])
    graph, tasks = datasets.citations(None), X.reshape(200, 20, size)
    layers = [lambda p, h: networks.forward(p[:1], h), lambda p, h: score(p[1:], jax.nn.relu(h))]
    nodes = graph["train"]
    for name, levels in {
        "mean_cvar": P.mean_cvar(table, 1.0),
        "average_precision": P.average_precision(score, X, y),
        "partial_auc": P.partial_auc(score, X, y),
        "ndcg": P.ndcg(score, X, 1 * (X[:, 0] > 0), np.arange(4000) // 20),
        "entropic_risk": P.entropic_risk(loss, X, 1.0),
        "group_robust": P.group_robust(loss, X, np.arange(4000) % 8, 1.0),
        "contrastive": P.contrastive(encode, X),
        "maml": P.maml(loss, tasks[:, :10], tasks[:, 10:], 0.01, 2),
        "graph_network": P.graph_network(
            layers, optax.l2_loss, X[:2000], graph["edges"], nodes, X[nodes, 0]
        ),
    }.items():
        start = jax.device_put((np.full(size, 1 / size), np.zeros(())) if "cvar" in name else net)
        peer = functools.partial(plain.plug_in_adam, levels, start)
        yield name, Case(levels, start, peer, optimizer=optax.adam(1e-3))


def interfaces(case):
    """Yields each one's name, its runs, and ours and the peer as functions of the steps."""
    options = {name: getattr(case, name) for name in ("method", "constraint", "optimizer")}

    def run(key, steps):
        return nj.solve(case.levels, case.start, key, steps, progress=False, **options).params

    tx = nj.as_optax(case.levels, case.method, constraint=case.constraint)
    tx = optax.chain(nj.estimate_gradient(case.levels), case.optimizer) if case.optimizer else tx

    @jax.jit
    def own_loop(key, steps):
        def step(_, carry):
            updates, state = tx.update(None, carry[1], carry[0], key=key)
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, steps, step, (case.start, tx.init(case.start)))[0]

    one, many = functools.partial(jax.jit(case.peer), KEY), jax.jit(jax.vmap(case.peer, (0, None)))
    yield "solve", 1, functools.partial(run, KEY), one
    yield "Optax", 1, functools.partial(own_loop, KEY), one
    yield (
        "sweep",
        RUNS,
        lambda steps: nj.sweep(functools.partial(run, steps=steps), KEY, RUNS),
        functools.partial(many, jax.random.split(KEY, RUNS)),
    )


@functools.cache
def measure(run):
    """Seconds that a first call adds, and for a warm step."""

    def time(steps):
        return seconds(functools.partial(run, steps))

    # Multiples of 100 have histories of one length, and so share a program. Slow cases stop early.
    first, base, steps = time(100), min(time(100), time(100)), 100
    if base > 0.5:
        return first - base, base / 100
    while (extra := time(100 + steps) - base) < 0.04:
        steps *= 4
    return first - base, min(extra, time(100 + steps) - base) / steps


def main():
    groups = {group.__name__: group for group in (methods, sets, samplers, problems)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"{', '.join(groups)}, or the names of cases")
    only, rows = set(parser.parse_args().only), []
    for (title, group), size in ((pair, size) for pair in groups.items() for size in (16, 144)):
        for name, case in group(size):
            for interface, runs, ours, peer in (
                interfaces(case) if not only or only & {title, name} else ()
            ):
                (first, step), (peer_first, peer_step) = measure(ours), measure(peer)
                rows.append(
                    (
                        title,
                        name,
                        size,
                        interface,
                        first,
                        peer_first,
                        1e9 * step / runs,
                        peer_step / step,
                    )
                )
                print(
                    "{:10}{:18}{:4} {:6}{:5.1f} s first ({:.1f}){:11,.0f} ns{:6.1f}×".format(
                        *rows[-1]
                    ),
                    flush=True,
                )
            measure.cache_clear()
    columns = ["group", "case", "size", "interface", "first s", "peer's", "ns/step", "× peer"]
    table = pd.DataFrame(rows, columns=columns)
    RESULTS.mkdir(exist_ok=True)
    table.to_csv(RESULTS / "surface.csv", index=False)
    summary = table.groupby(["group", "interface"])["× peer"].agg(["min", "median", "max"])
    show("Times as fast as plain JAX", summary)
    show("The worst rows", table.nsmallest(10, "× peer"), index=False)


if __name__ == "__main__":
    main()
