"""Races and deaths, at every point between two of a client's messages."""

import concurrent.futures
import contextlib
import gc
import itertools

import pytest

import teletensor as tt
from teletensor._published.workers import ScopedId
from teletensor_protocol.messages.published import ClaimName
from tests.published.pauses import Killed, before, kill, pausing
from tests.support.workers import eventually

PART_BYTES = 8


def table(cluster, value, workers):
    devices = cluster.devices
    return tt.from_shards(
        [tt.full((1,), value, dtype=tt.int64, device=devices[w]) for w in workers]
    )


def value_of(cluster, name):
    """None if there is no such name."""
    try:
        (value,) = set(cluster.get(name).tolist())
    except KeyError:
        return None
    return value


def held(cluster):
    return sum(device.memory().allocated for device in cluster.devices)


@pytest.mark.parametrize("workers", [(0, 1, 2), (2,), None], ids=["wider", "moved", "unpublished"])
def test_a_client_that_dies_leaves_one_whole_version_and_nothing_else(connect, workers):
    reader, outcomes = connect(), []
    new = workers and 2
    for count in itertools.count():
        reader.publish("a", table(reader, 1, (0, 1)), overwrite=True)
        victim = connect()
        try:
            with pausing(victim, count, lambda victim=victim: kill(victim)):
                if workers:
                    victim.publish("a", table(victim, 2, workers), overwrite=True)
                else:
                    victim.unpublish("a")
            break
        except Killed:
            outcomes.append(value_of(reader, "a"))
        parts = 2 if outcomes[-1] == 1 else len(workers or ())
        eventually(lambda parts=parts: held(reader) == parts * PART_BYTES)
        assert ("a" in reader.published()) == (outcomes[-1] is not None)
    assert [value for value, _ in itertools.groupby(outcomes)] == [1, new]


def test_ctrl_c_gives_back_what_was_staged_at_once(connect):
    def interrupt():
        raise KeyboardInterrupt

    cluster = connect(0, 1)
    for count in itertools.count():
        cluster.publish("a", table(cluster, 1, (0, 1)), overwrite=True)
        with contextlib.suppress(KeyboardInterrupt), pausing(cluster, count, interrupt):
            cluster.publish("a", table(cluster, 2, (0, 1)), overwrite=True)
            break
        assert value_of(cluster, "a") in (1, 2)
        assert held(cluster) == 2 * PART_BYTES
    assert count > 8


@pytest.mark.parametrize("call", ["get", "publish", "append"])
def test_ctrl_c_while_clearing_up_leaks_nothing(connect, call, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    cluster = connect(0, 1)
    cluster.publish("a", table(cluster, 1, (0, 1)))
    arguments = {"get": [], "publish": [table(cluster, 2, (0, 1))], "append": [[3]]}[call]
    with monkeypatch.context() as patch:
        patch.setattr(ScopedId, "__exit__", interrupt)
        with contextlib.suppress(KeyboardInterrupt), before(cluster, ClaimName, interrupt):
            getattr(cluster, call)(
                "a", *arguments, **{"overwrite": True} if call == "publish" else {}
            )
    del arguments
    gc.collect()
    cluster.unpublish("a")
    assert held(cluster) == 0


@pytest.mark.parametrize("theirs", [(0, 1), (2,)], ids=["same workers", "other workers"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_two_publishers(connect, theirs, overwrite):
    first, second = connect(), connect()

    def publish(cluster, value, workers):
        try:
            cluster.publish("a", table(cluster, value, workers), overwrite=overwrite)
        except ValueError:
            return []
        return [value]

    finals = set()
    for count in itertools.count():
        with pausing(first, count, lambda: publish(second, 2, theirs)) as results:
            winners = publish(first, 1, (0, 1))
        if not results:
            break
        winners += results[0]
        final = value_of(second, "a")
        assert len(winners) == 1 + overwrite and final in winners
        assert held(first) == PART_BYTES * (2 if final == 1 else len(theirs))
        finals.add(final)
        second.unpublish("a")
    assert finals == {1, 2}


def test_a_reader_at_each_step_of_a_replacement_neither_mixes_nor_harms_it(connect):
    writer, reader, seen = connect(), connect(2, 1, 0), []
    for count in itertools.count():
        writer.publish("a", table(writer, 1, (0, 1)), overwrite=True)
        version = writer.published()["a"].version
        with pausing(writer, count, lambda: value_of(reader, "a")) as results:
            writer.publish("a", table(writer, 2, (1, 2)), overwrite=True)
        assert (value_of(reader, "a"), reader.published()["a"].version) == (2, version + 1)
        if not results:
            break
        seen += results
    assert [value for value, _ in itertools.groupby(seen)] == [1, 2]


@pytest.mark.parametrize("workers", [(0, 1), (2,)])
def test_a_replacement_at_each_step_of_a_read(connect, workers):
    writer, reader = connect(), connect()

    def replace():
        writer.publish("a", table(writer, 2, workers), overwrite=True)

    for read, allowed in [
        (lambda: value_of(reader, "a"), {1, 2}),
        (lambda: reader.published()["a"].shapes["a"], {(2,), (len(workers),)}),
    ]:
        for count in itertools.count():
            writer.publish("a", table(writer, 1, (0, 1)), overwrite=True)
            with pausing(reader, count, replace) as results:
                assert read() in allowed
            if not results:
                break
        assert count > 3


def test_a_slow_reader_is_not_starved_by_a_fast_publisher(connect):
    writer, reader = connect(0, 1), connect(0, 1)
    values = iter(range(1, 20))

    def replace_and_send(session, request):
        writer.publish("a", table(writer, next(values), (0, 1)), overwrite=True)
        pending = tt.Device._send(reader.devices[0], session, request)
        reader.devices[0]._link.wait(session, pending)
        return pending

    reader.devices[0]._send = replace_and_send
    got, listed = reader.get("a"), reader.published()
    del reader.devices[0]._send
    assert got.tolist() == [1, 1] and list(listed) == ["a"]
    del got
    assert held(reader) == 2 * PART_BYTES


def test_an_old_version_does_not_come_back_from_a_worker_that_was_left_out(connect):
    everyone, second_only = connect(0, 1), connect(1)
    tried = 0
    for count in itertools.count():
        name = f"left out {count}"
        everyone.publish(name, table(everyone, 1, (0,)))
        victim = connect(1, 0)  # So the new holder hears of each step before the old one.
        with contextlib.suppress(Killed), pausing(victim, count, lambda v=victim: kill(v)):
            victim.publish(name, table(victim, 2, (0,)), overwrite=True)
            break
        if value_of(second_only, name) == 2:
            second_only.unpublish(name)
            assert value_of(everyone, name) is None
            assert name not in everyone.published()
            everyone.unpublish(name)  # Nothing else can tell that the old one is rubbish.
            tried += 1
    assert tried


@pytest.mark.parametrize("new", [2, None])
def test_what_a_client_with_fewer_workers_has_replaced_is_freed(connect, new):
    everyone, some = connect(), connect(1)
    everyone.publish("a", table(everyone, 1, (0, 1, 2)))
    if new:
        some.publish("a", table(some, new, (0,)), overwrite=True)
    else:
        some.unpublish("a")
    assert ("a" in everyone.published()) == bool(new)
    assert held(everyone) == PART_BYTES * bool(new)
    assert value_of(everyone, "a") == new


def test_a_worker_that_a_name_has_left_says_where_it_went(connect, addresses):
    cluster = connect(0, 1)
    cluster.publish("a", table(cluster, 1, (0,)))
    cluster.publish("a", table(cluster, 2, (1,)), overwrite=True)
    assert cluster.devices[0].memory().allocated == 0
    with pytest.raises(tt.WorkerLostError, match=f"published on {addresses[1]}"):
        connect(0).get("a")


def test_reading_does_not_destroy_what_was_published_apart(connect):
    clients = [connect(0), connect(1)]
    for value, client in enumerate(clients):
        client.publish("apart", table(client, value, (0,)))
    both = connect(0, 1)
    assert value_of(both, "apart") == 1 and list(both.published()) == ["apart"]
    assert [value_of(client, "apart") for client in clients] == [0, 1]
    both.unpublish("apart")
    assert [value_of(client, "apart") for client in clients] == [None, None]


def test_free_running_publishers_and_readers(connect):
    shared = connect()
    shared.publish("a", table(shared, 0, (0, 1, 2)))

    def work(cluster, number):
        for turn in range(6):
            workers = [(0, 1, 2), (2, 0), (1,)][turn % 3]
            cluster.publish("a", table(cluster, 100 * number + turn, workers), overwrite=True)
            assert value_of(cluster, "a")

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [shared, shared, connect(2, 1, 0)], [1, 2, 3]))
    assert value_of(shared, "a") % 100 == 5
    eventually(lambda: held(shared) == PART_BYTES)
