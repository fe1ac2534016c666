"""Bulk data to and from a worker that we started."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor_protocol import board
from teletensor_protocol import messages as m

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

DATA = np.arange(5_000_001, dtype=np.int64)  # More than a window.


def mapped():
    """The bytes of shared memory that this process has touched."""
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(each.rss for each in maps if "memfd:teletensor" in each.path)


def test_it_has_no_name_and_goes_with_the_cluster(backend):
    before = mapped()
    with tt.local(1, backend=backend) as cluster:
        assert mapped() == before
        x = tt.tensor(DATA)
        assert np.array_equal(x.numpy(), DATA)
        assert before < mapped() <= before + (64 << 20) + board.BYTES
        assert min(cluster.stats()[1:]) >= DATA.nbytes
    assert mapped() == before


def test_the_socket_serves_while_all_of_it_is_taken(device):
    memory = device._link.channel.session.shared
    taken = list(iter(lambda: memory.lease(1), None))
    assert taken
    assert np.array_equal(tt.tensor(DATA).numpy(), DATA)


def test_a_file_loads_through_slots_that_lie_together_or_else_the_socket(device, tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    memory = device._link.channel.session.shared
    taken = list(iter(lambda: memory.lease(1), None))
    for slot in taken:
        slot.data[0] = 7
    del slot
    for kept in (slice(None), slice(None, None, 2), slice(1, 2)):
        taken = taken[kept]
        assert np.array_equal(tt.load(tmp_path / "a.npy", device=device).numpy(), DATA)
        assert all(slot.data[0] == 7 for slot in taken)


def test_threads_do_not_see_each_others_chunks(device):
    def echo(number):
        data = DATA[:1_500_000] + number
        return all(np.array_equal(tt.tensor(data).numpy(), data) for _ in range(3))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(echo, range(4)))


@pytest.mark.parametrize("request_type", [m.SharedRead, m.SharedWrite])
@pytest.mark.parametrize("offset", [-4, (64 << 20) - 3, 2**63])
def test_a_chunk_outside_it_is_refused(device, request_type, offset):
    x = tt.ones(1)._data
    with pytest.raises(tt.ProtocolError, match="does not lie in shared memory"):
        device._ask(x.storage.session, request_type(x.storage.id, x.layout, offset), m.Done)
