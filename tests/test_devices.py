import os
import pathlib
import pickle
import socket
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from nasajax._sweep import slices
from tests import on_devices
from tests.common import KEY


def launch(folder, devices, *hosts):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "tests.on_devices", folder]
    options = {"env": os.environ | settings, "cwd": pathlib.Path(__file__).parents[1]}
    children = [subprocess.Popen([*command, *host], **options) for host in hosts]
    try:
        assert [child.wait(300) for child in children] == [0] * len(hosts)
    finally:
        for child in children:
            child.kill()
    return [pickle.loads((folder / f"{i}.pickle").read_bytes()) for i in range(len(hosts))]


def test_four_devices_give_one_devices_results_and_keep_the_sharding(tmp_path):
    [(devices, (grid, trained, shards))] = launch(tmp_path, 4, [])
    assert devices == 4 and shards == [(8, 2)] * 4
    chex.assert_trees_all_close(grid, on_devices.uneven_sweep(), atol=1e-5)
    chex.assert_trees_all_close(trained, on_devices.large_run(), atol=1e-4)


def test_two_hosts_share_a_sweep_and_its_checkpoint(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    for devices, grids in launch(tmp_path, 2, [port, "0"], [port, "1"]):
        assert devices == 4
        chex.assert_trees_all_close(*grids, on_devices.uneven_sweep(), atol=1e-5)


def test_a_grid_too_large_for_memory_runs_in_slices_or_is_refused(monkeypatch):
    def run(key):
        return jnp.sort(jax.random.bits(key, (2**15,)))[5]  # 128 KiB on the way.

    whole, widths, lower = nj.sweep(run, KEY, 20), [], slices._slice.lower

    class Spy:
        def lower(*args):
            widths.append(args[-1])
            return lower(*args)

    monkeypatch.setattr(slices, "_slice", Spy)
    monkeypatch.setattr(slices, "device_memory", lambda: 2**21)
    np.testing.assert_array_equal(nj.sweep(run, KEY, 20), whole)
    assert widths[-1] * slices.threads_for(frozenset()) <= 8
    monkeypatch.setattr(slices, "device_memory", lambda: 2**16)
    with pytest.raises(ValueError, match="One run of the sweep needs"):
        nj.sweep(run, KEY, 20)
