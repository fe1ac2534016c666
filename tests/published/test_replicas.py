"""Copies on several workers, and what goes on when one is lost."""

import functools
import itertools
import json
import time

import numpy as np
import pytest

import teletensor as tt
from teletensor import _cli
from teletensor_protocol.messages import published as p
from tests.ops import harness
from tests.ops.cases import CASES
from tests.published import chaos
from tests.published.fleet import TIMEOUT
from tests.published.model import as_rows, every_copy, rows_of
from tests.published.pauses import before
from tests.sharded.test_table import ONE_STORAGE
from tests.support.arrays import Maker
from tests.support.workers import eventually

ROWS = rows_of(range(30), 0)


def publish(cluster, rows=ROWS, replicas=2):
    places = {"id": cluster.devices[0], "x": cluster.sharded(), "flag": cluster.sharded()}
    tensors = {key: tt.tensor(rows[key], device=places[key]) for key in rows}
    cluster.publish("t", tensors, replicas=replicas)


def nearest(table, key):
    """It uploads queries, and uses every column."""
    queries, mask = np.float32([[0, key, 0, 0]]), table["flag"] | (table["id"] >= 0)
    found = tt.knn(queries, table["x"], 1, metric="l2", mask=mask, ids=table["id"])
    each = tt.knn(queries, table["x"], 1, metric="l2", mask=[[True] * 30], ids=np.arange(30))
    assert each.indices.item() == found.indices.item()
    return found.indices.item()


def noticed(cluster, number):
    eventually(lambda: not cluster.devices[number]._link.channel.welcomed)


def test_each_part_is_copied_from_worker_to_worker(connect):
    cluster = connect()
    x, whole = tt.ones(300_000, dtype=tt.uint8, device=cluster.sharded()), tt.arange(6).view(2, 3).T
    for replicas in (0, 4):
        with pytest.raises(ValueError, match="replicas must be from 1 to this cluster's 3"):
            cluster.publish("a", x, replicas=replicas)
    start = cluster.stats()
    cluster.publish("a", {"x": x, "whole": whole}, replicas=2)
    moved = np.subtract(cluster.stats(), start)[1:].sum()
    assert [d.memory().allocated for d in cluster.devices] == [200_048, 200_048, 200_000]
    assert moved < 20_000
    got, record = cluster.get("a"), cluster.published()["a"]
    assert (record.replicas, record.copies) == (2, 2)
    assert (got["whole"].device, got["x"].device) == (cluster.devices[0], cluster.sharded())
    for device in cluster.devices[:2]:  # An op uses the copy that is where its other operand is.
        assert (got["whole"] + tt.ones((), device=device)).device is device
    with pytest.raises(ValueError, match="read-only"):
        got["x"].add_(1)
    double = tt.compile(lambda a: a * 2)
    assert [double(got["whole"]).tolist() for _ in range(2)] == [(whole * 2).tolist()] * 2
    cluster.publish("b", got)
    assert cluster.get("b")["whole"].tolist() == whole.tolist()


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_table_that_is_held_outlives_a_worker(fleet, fault):
    victim, *_ = fleet.start(3)
    cluster = fleet.connect(timeout=TIMEOUT)
    publish(cluster)
    table = cluster.get("t")
    views = [table["x"].T[1, ::-1], table["id"].view(5, 6).diagonal()]
    assert nearest(table, 3) == 3
    getattr(victim, fault)()
    if fault == "freeze":
        with pytest.raises(tt.WorkerLostError, match=victim.address):
            nearest(table, 4)
    noticed(cluster, 0)
    sent = cluster.devices[0]._link.channel.session.cost_in_flight
    assert [nearest(each, 4) for each in (table, cluster.get("t"))] == [4, 4]
    assert as_rows(table) == as_rows(ROWS)
    assert [view.tolist() for view in views] == [[*range(29, -1, -1)], [0, 7, 14, 21, 28]]
    assert cluster.published()["t"].copies == 1
    assert cluster.devices[0]._link.channel.session.cost_in_flight <= sent + 1000


def test_a_rebalance_waits_only_once_for_the_worker_that_keeps_the_writers_queue(fleet):
    members = fleet.start(2)
    cluster = fleet.connect(timeout=TIMEOUT)
    publish(cluster)
    victim = members[np.argmin([device._welcome.incarnation.hex() for device in cluster.devices])]
    victim.freeze()
    start = cluster.stats().round_trips
    with pytest.raises(tt.WorkerLostError, match=victim.address):
        cluster.rebalance("t")
    assert cluster.stats().round_trips == start + 1
    victim.thaw()


def test_a_worker_is_lost_replaced_and_comes_back_with_old_data(fleet, capsys):
    first, second, third, spare = fleet.start(4)
    old = fleet.connect(first, second, third, timeout=TIMEOUT)
    publish(old)
    old.publish("single", tt.ones(2, device=old.sharded()))
    first.kill()
    addresses = [each.address for each in (first, second, third)]
    with pytest.raises(tt.ConnectError, match=r"2 worker\(s\) answered, and min_workers is 3"):
        fleet.connect(first, second, third, timeout=TIMEOUT, min_workers=3)
    with pytest.warns(RuntimeWarning, match=f"without {first.address}"):
        short = fleet.connect(first, second, third, timeout=TIMEOUT, min_workers=2)
    assert {name: each.copies for name, each in short.published().items()} == {"single": 0, "t": 1}
    assert _cli.run(["status", "--json", "--insecure", "--timeout", "0.4", *addresses]) == 1
    shortages = json.loads(capsys.readouterr().out)["short_of_copies"]
    assert shortages == [{"name": "t", "copies": 1, "replicas": 2}]
    assert _cli.run(["status", "--insecure", *addresses[1:]]) == 0
    assert capsys.readouterr().out.split()[-6:] == ["SHORT", "COPIES", "REPLICAS", "t", "1", "2"]
    for write in (
        lambda: old.delete("t", [1], key="id"),
        lambda: short.delete("t", [1], key="id"),
        lambda: short.publish("t", tt.ones(1), overwrite=True),
        lambda: short.unpublish("t"),
        lambda: short.rebalance("single"),
    ):
        with pytest.raises(tt.WorkerLostError) as failure:
            write()
        assert "unknown" not in str(failure.value)
    assert as_rows(short.get("t")) == as_rows(ROWS)

    new = fleet.connect(spare, third, second)
    assert new.rebalance("t") == 2
    assert [len(shard) for shard in new.get("t")["id"].shards] == [10, 10, 10]
    assert every_copy(new.get("t")) == [as_rows(ROWS)] * 2
    new.delete("t", [1], key="id")
    first.start()
    assert 1 not in fleet.connect(first, second, third).get("t")["id"].tolist()
    assert list(fleet.connect(first).published()) == ["single"]


@pytest.mark.parametrize("moment", [p.ClaimName, p.CommitVersion, p.SettleVersion])
def test_a_worker_that_is_lost_in_mid_write(fleet, moment):
    _, victim = fleet.start(2)
    cluster = fleet.connect(timeout=TIMEOUT)
    publish(cluster)
    with pytest.raises(tt.WorkerLostError) as failure, before(cluster, moment, victim.kill):
        cluster.append("t", rows_of([77], 1), if_version=1)
    assert ("outcome is unknown" in str(failure.value)) == (moment is not p.ClaimName)
    assert len(cluster.get("t")["id"]) == 30 + (moment is p.SettleVersion)
    victim.start()
    if moment is p.SettleVersion:
        with pytest.raises(tt.VersionConflict):
            cluster.append("t", rows_of([77], 1), if_version=1)
    else:
        cluster.append("t", rows_of([77], 1), if_version=1)
    assert every_copy(cluster.get("t")) == [as_rows(ROWS) + as_rows(rows_of([77], 1))] * 2


def test_a_rebalance_keeps_a_write_that_it_cannot_rule_out(fleet):
    first, second = fleet.start(2)
    writer, apart = fleet.connect(), fleet.connect(first)
    publish(writer)

    def meanwhile():
        assert len(apart.get("t")["id"]) == 30  # It is not settled yet.
        apart.rebalance("t", replicas=1)

    with before(writer, p.SettleVersion, meanwhile):
        writer.append("t", rows_of([77], 1))
    assert writer.get("t")["id"].tolist() == [*range(30), 77]
    assert not any(name.endswith(".data") for name in second.files())


def test_a_damaged_copy_is_passed_over_and_restored(fleet):
    first, _ = fleet.start(2)
    publish(fleet.connect())
    first.kill()
    (data,) = first.folder.glob("*.data")
    data.write_bytes(bytes(data.stat().st_size))
    first.start()
    cluster = fleet.connect()
    assert as_rows(cluster.get("t")) == as_rows(ROWS) and cluster.published()["t"].copies == 1
    with pytest.raises(OSError, match="checksum"):
        cluster.delete("t", [1], key="id")
    cluster.rebalance("t")
    assert every_copy(cluster.get("t")) == [as_rows(ROWS)] * 2


def test_rebalancing_what_is_no_table(connect):
    small, cluster = connect(0), connect()
    place = small.devices[0]
    weights = {str(n): tt.full((n,), n, dtype=tt.uint8, device=place) for n in (3, 9, 5, 4)}
    small.publish("w", weights | {"cut": tt.ones(2, 7, device=small.sharded(1))})
    small.close()
    cluster.rebalance("w")
    got = cluster.get("w")
    assert [cluster.devices.index(got[key].device) for key in weights] == [2, 0, 1, 2]
    assert [shard.shape for shard in got["cut"].shards] == [(2, 3), (2, 2), (2, 2)]
    assert [got[key].tolist() for key in weights] == [[n] * n for n in (3, 9, 5, 4)]
    with pytest.raises(ValueError, match="replicas"):
        cluster.rebalance("w", replicas=4)


def test_a_writer_that_has_vanished_holds_up_the_others_only_for_its_turn(connect, monkeypatch):
    monkeypatch.setattr("teletensor._published.turns._SECONDS", 0.2)
    first, second = connect(0), connect(0)
    second.publish("a", tt.zeros(1))
    started = time.monotonic()
    with before(first, p.HoldName, lambda: second.append("a", [1])):
        first.append("a", [2])
    assert second.get("a").tolist() == [0, 1, 2] and time.monotonic() - started > 0.2


@pytest.mark.slow
def test_every_op_avoids_a_lost_worker(fleet):
    victim, *_ = fleet.start(3)
    cluster, tensors, trials = fleet.connect(timeout=TIMEOUT), {}, []

    def place(array, device):
        tensors[key := str(len(tensors))] = tt.tensor(array, device=device)
        return np.array(key)

    for case in CASES:
        dtype = tt.float32 if tt.float32 in case.dtypes else case.dtypes[-1]
        for one in itertools.islice(case.samples(Maker(dtype)), 1):
            for device in (cluster.devices[0], cluster.sharded()):
                count = len(tensors)
                keys = harness.map_arrays(functools.partial(place, device=device), one.args)
                if len(tensors) > count and case.name not in ONE_STORAGE:
                    trials.append((case, one, keys, harness.expected(case, dtype, one)))
    cluster.publish("all", tensors, replicas=2)
    got = cluster.get("all")
    victim.kill()
    noticed(cluster, 0)
    failures = []
    for case, one, keys, wanted in trials:
        args = harness.map_arrays(lambda key: got[key.item()], keys)
        try:
            harness.check(case, harness.as_tuple(case.function()(*args, **one.kwargs)), wanted)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.150}")
    assert len(trials) > 400 and not failures, "\n".join(failures)


@pytest.mark.slow
def test_random_changes_through_random_faults(fleet):
    counts = chaos.run(fleet, seed=0, faults=20)
    assert counts["acknowledged"] >= 20 and counts["read"]
