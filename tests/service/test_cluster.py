import os

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.machine import has_gpu
from tests.support.workers import TOKEN, eventually, run_program


def test_10000_ops_and_one_read_cost_one_round_trip(cluster):
    before = cluster.stats().round_trips
    x = tt.zeros(4)
    for _ in range(5000):
        x += 1
        x = x + 1
    assert x.tolist() == [10_000] * 4
    assert cluster.stats().round_trips == before + 1


def test_a_storage_is_freed_with_its_last_view(device):
    before = device.memory().allocated
    view = tt.zeros(1000)[:10]
    assert device.memory().allocated == before + 4000
    del view
    assert device.memory().allocated == before


@pytest.mark.slow
def test_more_storages_than_one_message_can_free(device):
    before = device.memory().allocated
    tensors = [tt.zeros(1) for _ in range(70_000)]
    assert device.memory().allocated == before + 4 * len(tensors)
    tensors.clear()
    assert device.memory().allocated == before


def test_empty_never_shows_old_data(cluster):
    for _ in range(3):
        tt.full((5000,), 7.0)
        assert not tt.empty(5000).numpy().any()


def test_two_workers(backend):
    with tt.local(2, backend=backend) as cluster:
        first, second = cluster.devices
        assert first.backend == second.backend == backend
        array = np.arange(12.0).reshape(3, 4)
        x, y = tt.tensor(array), tt.tensor(array, device=second)
        assert (x.device, y.device) == (first, second)
        with pytest.raises(ValueError, match=r"add: .*different devices.*\.to\("):
            x + y
        moved = x.T.to(second, tt.int32)
        assert (moved.device, moved.dtype) == (second, tt.int32)
        np.testing.assert_array_equal(y @ moved, array @ array.T)
        assert (y + array).device == second


def test_the_newest_open_cluster_is_the_default_and_closing_ends_its_workers(device):
    before = set(psutil.Process().children())
    with tt.local(backend="numpy") as inner:
        x = tt.ones(1)
        assert [x.device] == inner.devices
        folder = os.path.dirname(x.device.address.removeprefix("ipc://"))
        assert os.stat(folder).st_mode & 0o777 == 0o700
    inner.close()
    assert tt.ones(1).device == device
    assert set(psutil.Process().children()) == before
    assert not os.path.exists(folder)
    for use in (x.numpy, x.sum, inner.synchronize, lambda: tt.ones(1, device=x.device)):
        with pytest.raises(ValueError, match="the cluster is closed"):
            use()


def test_first_use_starts_a_worker_and_the_master_imports_neither_it_nor_cupy():
    printed = run_program("""
        import sys, teletensor as tt
        x = tt.arange(5.0)
        print(x.device.backend, x.var().item(), x.topk(1).indices.item(), x.nonzero().shape)
        print([name for name in sys.modules if name.startswith(("cupy", "teletensor_worker"))])
    """)
    assert printed == f"{'cupy' if has_gpu() else 'numpy'} 2.5 4 (4, 1)\n[]\n"


def test_first_use_attaches_to_the_workers_in_the_environment(workers):
    addresses = [workers.start().address for _ in range(2)]
    env = os.environ | {"TELETENSOR_WORKERS": ", ".join(addresses), "TELETENSOR_TOKEN": TOKEN}
    printed = run_program("import teletensor as tt; print(tt.ones(1).device.address)", env=env)
    assert printed.strip() == addresses[0]


def test_cupy_never_falls_back(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(tt.ConnectError, match="cannot use GPU 0 through CuPy"):
        tt.local(backend="cupy")


@pytest.mark.parametrize("options", [{"workers": 0}, {"backend": "tpu"}, {"memory_limit": "lots"}])
def test_bad_options_for_local(options):
    with pytest.raises(ValueError, match=str(*options.values())):
        tt.local(**options)


def test_the_memory_limit(backend):
    with tt.local(1, backend=backend, memory_limit="1MiB") as cluster:
        x = tt.ones(600_000, dtype=tt.uint8)
        with pytest.raises(tt.OutOfMemoryError, match=r"wanted 600000 .* 600000 of the 1048576"):
            x.clone().numpy()
        with pytest.raises(tt.OutOfMemoryError, match="nonzero"):
            x.nonzero()
        assert cluster.devices[0].memory() == (600_000, 2**20)
        x.resize_(2**20 - 8)  # There is no room to double, but there is for this.
        assert x.numpy().sum() == 600_000


def test_clients_are_apart_and_an_idle_one_still_frees_what_it_drops(workers):
    worker = workers.start()
    with worker.connect() as first, worker.connect() as second:
        x = tt.full((100,), 1.0, device=first.devices[0])
        y = tt.full((100,), 2.0, device=second.devices[0])
        assert (x.sum().item(), y.sum().item()) == (100, 200)
        del y
        eventually(lambda: first.devices[0].memory().allocated == 400)
        first.close()
        assert second.devices[0].memory().allocated == 0
