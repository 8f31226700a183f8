"""Jobs for test_devices.py, which runs them in processes that have several devices or hosts."""

import pickle
import sys

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import nasajax as nj

X = np.float32(np.random.default_rng(0).normal(size=(64, 8)))
PARAMS = {"w": np.full((8, 4), 0.1, np.float32), "b": np.zeros(4, np.float32)}


def loss(params, rows):
    return ((rows @ params["w"] + params["b"] - rows[:, :4]) ** 2).sum(1)


def uneven_sweep(checkpoint=None):
    def run(key, beta):
        levels = [
            nj.level(lambda x, _, r: r[0] - x, nj.minibatch(X, 1)),
            nj.level(lambda x, y, _: y @ y),
        ]
        method = nj.linasa(0.1, beta)
        return nj.solve(levels, np.zeros(8), key, 20, method=method, record=None).params

    return nj.sweep(run, jax.random.key(0), 211, beta=[1, 2, 3], checkpoint=checkpoint)


def large_run(params=PARAMS, rows=X):
    """The parameters and z, from `solve` and from a jitted Optax loop."""
    key, levels = jax.random.key(0), nj.problems.entropic_risk(loss, rows, 5.0, 8)
    found = nj.solve(levels, params, key, 20, optimizer=optax.adam(0.01))
    levels = nj.problems.entropic_risk(loss, X, 5.0, len(X))
    tx = optax.chain(nj.estimate_gradient(levels), optax.sgd(0.01))

    @jax.jit
    def step(params, state, rows):
        updates, state = tx.update(None, state, params, samples=[rows, None])
        return optax.apply_updates(params, updates), state

    params, state = step(params, tx.init(params), rows)
    return found.params, found.state.iterate.estimate.gradient, params, state[0].estimate.gradient


def sharded_run():
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    layout = {"w": NamedSharding(mesh, P(None, "model")), "b": NamedSharding(mesh, P("model"))}
    found = large_run(
        jax.device_put(PARAMS, layout), jax.device_put(X, NamedSharding(mesh, P("data")))
    )
    return found, [part["w"].addressable_shards[0].data.shape for part in found]


if __name__ == "__main__":
    folder, *host = sys.argv[1:]
    if host:
        address, number = f"127.0.0.1:{host[0]}", int(host[1])
        jax.distributed.initialize(
            address,
            2,
            number,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        result = [uneven_sweep(f"{folder}/saves") for _ in range(2)]
    else:
        number, result = 0, (uneven_sweep(), *sharded_run())
    with open(f"{folder}/{number}.pickle", "wb") as file:
        pickle.dump((jax.device_count(), jax.device_get(result)), file)
