"""Writers that queue for one table while a worker is lost."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor._published import turns
from teletensor._published.workers import ScopedId, Workers
from tests.faults.rig import raises_within
from tests.published.fleet import TIMEOUT
from tests.support.workers import eventually

pytestmark = pytest.mark.slow

ROWS = {"id": np.arange(4)}
PATIENCE = 20


@pytest.fixture
def pair(fleet, monkeypatch):
    """A cluster whose first worker keeps the queue, where no turn lapses, and the other worker."""
    monkeypatch.setattr(turns, "_SECONDS", 2.0 * PATIENCE)
    members, devices = fleet.start(2), fleet.connect().devices
    if devices[0]._welcome.incarnation > devices[1]._welcome.incarnation:
        members.reverse()
    yield fleet.connect(*members, timeout=TIMEOUT), members[1]
    members[1].thaw()


@pytest.mark.parametrize("call", ["append", "rebalance", "append without it"])
def test_a_writer_learns_of_a_lost_worker_before_its_turn(pair, call):
    cluster, victim = pair
    place = cluster.devices[0] if call == "append without it" else cluster.sharded()
    cluster.publish("t", {"id": tt.tensor(ROWS["id"], device=place)})
    ahead = Workers("append", cluster.devices)
    with ThreadPoolExecutor() as pool, ScopedId(ahead, "t") as id:
        turns.Turn(ahead, "t", id, 0).wait()
        victim.freeze()
        arguments = (cluster.rebalance, "t") if call == "rebalance" else (cluster.append, "t", ROWS)
        writer = pool.submit(*arguments)
        if call == "append without it":
            assert writer.result(PATIENCE) == 2
        else:
            with pytest.raises(tt.WorkerLostError, match=victim.address):
                writer.result(PATIENCE)


def test_writers_wait_together_for_a_worker_that_was_already_away(pair, monkeypatch):
    cluster, victim = pair
    cluster.publish("t", {"id": tt.tensor(ROWS["id"], device=cluster.sharded())})
    victim.freeze()
    eventually(lambda: not cluster.devices[1]._is_in_reach())
    together, link = threading.Barrier(3, timeout=PATIENCE), cluster.devices[1]._link
    wait = link.live_session

    def wait_together(*started):
        together.wait()
        return wait(*started)

    monkeypatch.setattr(link, "live_session", wait_together)
    with ThreadPoolExecutor(3) as pool:
        for writer in [pool.submit(cluster.append, "t", ROWS) for _ in range(3)]:
            with pytest.raises(tt.WorkerLostError, match=victim.address):
                writer.result()


def test_the_waits_for_several_absent_workers_overlap(fleet):
    members = fleet.start(4)
    cluster = fleet.connect(*members, timeout=TIMEOUT)
    cluster.publish("t", {"id": tt.tensor(ROWS["id"], device=cluster.sharded())})
    for member in members[1:]:
        member.freeze()
    eventually(lambda: not any(device._is_in_reach() for device in cluster.devices[1:]))
    with raises_within(TIMEOUT + 2, tt.WorkerLostError, members[1].address):
        cluster.append("t", ROWS)
    for member in members[1:]:
        member.thaw()
