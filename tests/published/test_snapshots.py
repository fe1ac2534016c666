"""What publishers and holders see, and what it costs."""

import copyreg
import gc

import numpy as np
import pytest

import teletensor as tt
from teletensor._client import transfers
from teletensor._client.session import Storage
from teletensor._published.workers import raise_first
from tests.published.conftest import CLIENT_LIMIT

TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)


def used(cluster):
    return [device.memory().allocated for device in cluster.devices]


def test_a_dict_outlives_its_client_and_is_mapped_in_any_order(connect, addresses):
    first = connect()
    rows = tt.tensor(TABLE, device=first.sharded(sizes=[1, 0, 5]))
    tensors = {
        "rows": rows,
        "backwards": rows[::-1].T,
        "whole": rows.sum(),
        "": tt.tensor(7, dtype=tt.bfloat16, device=first.devices[2]),
        "empty": tt.zeros(0, 3, dtype=tt.bool, device=first.devices[1]),
    }
    expected = {key: x.numpy() for key, x in tensors.items()}
    before = used(first)
    first.publish("table", tensors)
    assert used(first) == before
    first.close()

    respelt = [each.replace("tcp://127.0.0.1", "localhost") for each in addresses[::-1]]
    with tt.connect(*respelt, insecure=True) as second:
        got = second.get("table")
        assert used(second) == before[::-1]
        assert list(got) == list(expected)
        for key, x in got.items():
            np.testing.assert_array_equal(x.numpy(), expected[key], strict=True)
        assert got["rows"].device == got["whole"].device == second.sharded()
        assert [shard.device for shard in got["rows"].shards] == second.devices[::-1]
        assert (got["backwards"].sharded_dim, got["backwards"].stride()) == (1, (1, -4))
        assert got[""].device is second.devices[0]
        mine = tt.tensor(TABLE, device=second.sharded())
        assert (got["rows"] + mine).tolist() == (2 * TABLE).tolist()
        record = second.published()["table"]
        assert record.version == 1
        assert record.shapes == {key: x.shape for key, x in expected.items()}
        assert record.dtypes == {key: x.dtype for key, x in expected.items()}


def test_a_client_needs_just_the_workers_that_have_parts(connect, addresses):
    cluster = connect()
    cluster.publish("wide", tt.tensor(TABLE, device=cluster.sharded()))
    cluster.publish("narrow", tt.tensor(TABLE, device=cluster.devices[1]))
    partial = connect(1, 0)
    assert partial.get("narrow").tolist() == TABLE.tolist()
    assert partial.published()["wide"].shapes == {"wide": (6, 4)}
    with pytest.raises(tt.WorkerLostError, match=f"3 worker.*published on {addresses[2]};"):
        partial.get("wide")


def test_a_lost_worker_hides_only_its_own_parts(fleet):
    _, killed = fleet.start(2)
    with fleet.connect(timeout=0.2) as cluster:
        cluster.publish("narrow", tt.ones(2))
        cluster.publish("wide", tt.ones(2, device=cluster.sharded()))
        killed.kill()
        assert cluster.get("narrow").tolist() == [1, 1]
        with pytest.raises(tt.WorkerLostError, match=killed.address):
            cluster.get("wide")


WRITES = {
    "in place": lambda x: x.add_(1),
    "from itself": lambda x: x.copy_(x[::-1]),
    "out": lambda x: tt.add(x, 1, out=x),
    "setitem": lambda x: x.__setitem__((0, 0), -1),
    "mask": lambda x: x.__setitem__(x > 3, -1),
    "view": lambda x: x.T[1].zero_(),
    "shard": lambda x: x.shards[0].fill_(-1),
    "resize": lambda x: x.resize_(9, 4).fill_(5),
    "write": lambda x: transfers.write([(x.shards[0][0]._data, -TABLE[0] - 1)]),
    "take": lambda x: take(x.shards[0]),
}


def take(x):
    exchange = x.device._exchange
    other = tt.ones_like(x, device=exchange.devices[1])._data
    exchange.fill(x._data, other, exchange.way(other, x.device))


@pytest.mark.parametrize("sharded", [False, True])
def test_writes_change_the_source_alone_and_are_refused_to_holders(connect, sharded):
    cluster = connect(0, 1)
    device = cluster.sharded() if sharded else cluster.devices[0]
    for name, write in WRITES.items():
        source = tt.tensor(TABLE, device=device)
        cluster.publish(name, source)
        held = cluster.get(name)
        write(source)
        assert source.tolist() != TABLE.tolist()
        with pytest.raises(ValueError, match="read-only") as refusal:
            write(held)
            cluster.synchronize()
        assert isinstance(refusal.value, tt.RemoteError)
        assert held.tolist() == cluster.get(name).tolist() == TABLE.tolist()
        assert held.clone().add_(1).tolist() == (TABLE + 1).tolist()


def test_the_worker_refuses_a_master_that_does_not_know_better(connect, monkeypatch):
    cluster = connect(0)
    cluster.publish("table", tt.tensor(TABLE))
    monkeypatch.setattr("teletensor._published.reading.Borrowed", Storage)
    held = cluster.get("table")
    held += 1
    with pytest.raises(tt.RemoteError, match=r"add failed on .* read-only"):
        held.numpy()
    assert held.tolist() == TABLE.tolist()


def test_the_ledger_counts_each_buffer_once(connect):
    owner, holder = connect(0), connect(0)
    x = tt.ones(1000, dtype=tt.uint8, device=owner.devices[0])
    owner.publish("a", {"x": x, "again": x, "view": x[:3]})
    held = holder.get("a")["x"]
    holder.publish("alias", held)
    assert used(owner) == [1000]
    x += 1
    x += 1
    assert used(owner) == [2000]
    owner.publish("a", x, overwrite=True)
    owner.unpublish("alias")
    assert (used(owner), held.sum().item()) == ([2000], 1000)
    del held
    assert used(holder) == [1000]
    owner.unpublish("a")
    x += 1  # Nobody else holds it now.
    assert (used(owner), x[0].item()) == ([1000], 4)
    del x
    assert used(owner) == [0]


def test_a_client_pays_for_its_own_tensors_only(connect):
    cluster, size = connect(0), CLIENT_LIMIT * 2 // 3
    x = tt.ones(size, dtype=tt.uint8)
    cluster.publish("a", x)
    with pytest.raises(tt.OutOfMemoryError, match=f"this client uses {size} "):
        tt.ones(size, dtype=tt.uint8)[0].item()
    assert x.add_(1)[0].item() == 2  # The copy takes the place of what it had.
    held = cluster.get("a")
    del x
    assert tt.ones(CLIENT_LIMIT, dtype=tt.uint8)[0].item() == held[0].item() == 1
    with pytest.raises(tt.OutOfMemoryError, match="this client uses 0 "):
        tt.ones(CLIENT_LIMIT + 1, dtype=tt.uint8)[0].item()


def test_a_copy_that_does_not_fit_refuses_the_write_and_loses_nothing(connect):
    cluster, size = connect(0, 1), 550_000
    x = tt.ones(size, dtype=tt.uint8)
    cluster.publish("a", x)
    for write in (
        lambda: x.add_(1),
        lambda: x.resize_(size + 1),
        lambda: transfers.write([(x[:2]._data, np.zeros(2, np.uint8))]),
        lambda: take(x[:2]),
    ):
        with pytest.raises(tt.OutOfMemoryError, match="writing to a published tensor copies it"):
            write()
            x.numpy()
        assert used(cluster)[0] == size
        assert x.sum().item() == cluster.get("a").sum().item() == size
    cluster.unpublish("a")
    assert x.add_(1).sum().item() == 2 * size


def test_versions_count_up_and_names_are_checked(connect):
    cluster = connect(0)
    x = tt.ones(2)
    for missing in (cluster.get, cluster.unpublish):
        with pytest.raises(KeyError, match=r"nothing is published as 'counted'$"):
            missing("counted")
    for version in (1, 2, 3):
        cluster.publish("counted", x * version, overwrite=True)
        with pytest.raises(ValueError, match="exists; pass overwrite=True"):
            cluster.publish("counted", x)
        assert cluster.published()["counted"].version == cluster.get("counted")[0].item() == version


def test_bad_arguments_publish_nothing(connect):
    foreign = tt.ones(2, device=connect(0).devices[0])
    cluster = connect(0)
    x = tt.ones(2)
    for name, value, error, words in [
        (b"a", x, TypeError, "must be a string"),
        ("", x, ValueError, "1 to 1024 characters"),
        ("a" * 1025, x, ValueError, "1 to 1024 characters"),
        ("\ud800", x, ValueError, "valid Unicode"),
        ("a", TABLE, TypeError, "not ndarray"),
        ("a", {}, ValueError, "empty"),
        ("a", {1: x}, TypeError, "a key must be a string"),
        ("a", {"in": {"x": x}}, TypeError, r"not dict \(under 'in'\)"),
        ("a", x.to_sparse(), TypeError, "sparse"),
        ("a", foreign, ValueError, "another cluster"),
        ("a", {"k" * 600_000: x}, ValueError, "the most for one name"),
    ]:
        with pytest.raises(error, match=words):
            cluster.publish(name, value)
    assert cluster.published() == {}
    cluster.close()
    with pytest.raises(ValueError, match="closed"):
        cluster.published()


def test_a_spoiled_tensor_raises_its_error_and_leaves_the_old_version(connect):
    cluster = connect(0, 1)
    cluster.publish("a", tt.ones(1))
    good = tt.ones(100, device=cluster.devices[1])
    gc.disable()  # The error must not keep the tensors alive.
    try:
        try:
            bad = tt.ones(1).index_select(0, tt.tensor([7]))
            cluster.publish("a", {"good": good, "bad": bad}, overwrite=True)
        except IndexError as error:
            message = str(error)
        del good
        assert used(cluster) == [4, 0]
    finally:
        gc.enable()
    assert message.startswith("index_select failed")
    assert cluster.get("a").tolist() == [1]


def test_names_that_fill_several_pages_are_listed(connect):
    cluster = connect(0)
    x = tt.ones(1)
    names = [f"{number:03}" + "\U0001f600" * 1021 for number in range(70)]
    for name in names:
        cluster.publish(name, x)
    assert list(cluster.published()) == names
    assert used(cluster) == [4]


def test_errors_keep_their_type_once_dask_has_changed_how_they_are_copied(monkeypatch):
    pickling = pytest.importorskip("tblib.pickling_support")
    monkeypatch.setitem(copyreg.dispatch_table, tt.OutOfMemoryError, pickling.pickle_exception)
    with pytest.raises(tt.OutOfMemoryError, match="no room"):
        raise_first([None, tt.OutOfMemoryError("no room")])
