"""`on_dask` against real Dask clusters on this machine."""

import os
import pickle

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.workers import eventually

distributed = pytest.importorskip("distributed")

pytestmark = pytest.mark.slow

# Dask's defaults look up a route to a public address, and serve HTTP on every interface.
ON_LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **ON_LOOPBACK) as launcher,
        distributed.Client(launcher, set_as_default=False) as client,
    ):
        yield client


def beside(client):
    """The child processes of each Dask worker."""
    return [psutil.Process(pid).children() for _, pid in sorted(client.run(os.getpid).items())]


def hide_gpus_from_the_first(client):
    first = min(client.run(os.getpid))
    client.run(lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""), workers=[first])


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_start_beside_dasks_are_closed_to_others_and_stop(client):
    with tt.on_dask(client, backend="numpy", memory_limit="64MiB") as cluster:
        x = tt.tensor(np.arange(10.0), device=cluster.sharded())
        assert x.topk(7).indices.tolist() == [9, 8, 7, 6, 5, 4, 3]
        for device, (process,) in zip(cluster.devices, beside(client), strict=True):
            assert (device.backend, device.memory().limit) == ("numpy", 64 << 20)
            listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
            assert [f"tcp://{ip}:{port}" for ip, port in listening] == [device.address]
            assert device.address.startswith("tcp://127.0.0.1:")
            token = process.environ()["TELETENSOR_TOKEN"]
            assert token not in " ".join(process.cmdline())
        assert not any(
            client.run(lambda: "teletensor_worker" in __import__("sys").modules).values()
        )

        with tt.on_dask(client, backend="numpy") as second, pytest.raises(tt.AuthenticationError):
            tt.connect(second.devices[0].address, token=token)
        assert x.sum().item() == 45
    assert beside(client) == [[], []]
    assert client.submit(abs, -1).result() == 1


@pytest.mark.gpu
def test_each_takes_the_gpu_that_its_dask_worker_sees(client):
    hide_gpus_from_the_first(client)
    with tt.on_dask(client) as cluster:
        assert [device.backend for device in cluster.devices] == ["numpy", "cupy"]


def test_a_failed_start_leaves_nothing_and_logs_no_token(client):
    hide_gpus_from_the_first(client)
    with pytest.raises(tt.ConnectError, match=r"beside tcp://127.0.0.1:\d+.*cannot use GPU"):
        tt.on_dask(client, backend="cupy")
    assert beside(client) == [[], []]
    logs = str(client.get_worker_logs())
    assert "Run Failed" in logs
    assert "<token>" in logs


def test_workers_end_with_dasks(client):
    """The last to use `client`, since it closes the cluster."""
    with tt.on_dask(client, backend="numpy"):
        processes = [process for (process,) in beside(client)]
        client.cluster.close()
        eventually(lambda: all(map(has_ended, processes)))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        tt.on_dask("tcp://127.0.0.1:8786")
    with (
        distributed.LocalCluster(n_workers=0, **ON_LOOPBACK) as launcher,
        distributed.Client(launcher, set_as_default=False) as client,
    ):
        with pytest.raises(ValueError, match="on_dask: backend"):
            tt.on_dask(client, backend="torch")
        with pytest.raises(tt.ConnectError, match="no workers"):
            tt.on_dask(client)


def test_running_out_of_memory_in_a_task_reaches_the_user_as_such():
    from tblib import pickling_support

    error = tt.OutOfMemoryError("no room")
    pickling_support.install(error)  # As Dask does.
    error = pickle.loads(pickle.dumps(error))
    assert (type(error), str(error)) == (tt.OutOfMemoryError, "no room")
