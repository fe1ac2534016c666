"""append, upsert and delete, as writers and readers see them."""

import concurrent.futures
import gc

import numpy as np
import pytest

import teletensor as tt
from tests.published.model import Model, as_rows, every_copy, rows_of
from tests.published.pauses import pausing

PLACEMENTS = {
    "plain": lambda c: dict.fromkeys(["id", "x", "flag"], c.devices[1]),
    "sharded": lambda c: dict.fromkeys(["id", "x", "flag"], c.sharded()),
    "mixed": lambda c: {"id": c.devices[2], "x": c.sharded(0, [9, 0, 31]), "flag": c.sharded()},
    "by columns": lambda c: {"id": c.sharded(), "x": c.sharded(1), "flag": c.devices[0]},
}


def publish(cluster, name, rows, placement="sharded", **options):
    places = PLACEMENTS[placement](cluster)
    cluster.publish(name, {k: tt.tensor(v, device=places[k]) for k, v in rows.items()}, **options)


def used(cluster):
    return sum(device.memory().allocated for device in cluster.devices)


@pytest.mark.parametrize(
    ("placement", "replicas"),
    [
        ("sharded", 1),
        ("mixed", 2),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [("plain", 1), ("plain", 2), ("sharded", 2), ("by columns", 2)]
        ),
    ],
)
def test_random_changes_match_a_model_and_old_versions_stay(connect, placement, replicas):
    cluster, rng = connect(), np.random.default_rng(replicas)
    first = rows_of(np.arange(40) % 37, 0)  # Three keys come twice.
    publish(cluster, "t", first, placement, replicas=replicas)
    model, held = Model.of(first), []
    for step in range(1, 10):
        keys = rng.permutation(60)[: rng.integers(0, 45)]
        rows = rows_of(keys, step)
        given = {k: tt.tensor(v) for k, v in rows.items()} if step % 2 else rows
        held.append((cluster.get("t"), model))
        if step % 3 == 0:
            before = as_rows(held[-1][0])
            version, model = cluster.append("t", given), model.append(rows)
            assert as_rows(cluster.get("t")) == before + as_rows(rows)
        elif step % 3 == 1:
            version, model = cluster.upsert("t", given, key="id"), model.upsert(rows)
        else:
            version, model = cluster.delete("t", given["id"], key="id"), model.delete(keys)
        record = cluster.published()["t"]
        assert (record.version, record.shapes["x"]) == (version, (len(model.rows), 4))
        copies = every_copy(cluster.get("t"))
        assert copies == [copies[0]] * replicas and sorted(copies[0]) == model.rows
        del held[rng.integers(len(held))]
        held.append((cluster.get("t"), model))
        held.append((cluster.get("t"), model))
    for table, then in held:
        assert sorted(as_rows(table)) == then.rows


def test_a_change_costs_its_own_size_while_the_old_version_is_in_use(connect):
    reader, writer = connect(0), connect(0)
    writer.publish("t", {"id": tt.arange(2000), "x": tt.zeros(2000, 25)})
    size = used(writer)
    old = reader.get("t")
    for step in range(1, 4):
        writer.upsert("t", {"id": [step], "x": np.full((1, 25), step)}, key="id")
        new = reader.get("t")
        assert [table["x"][:5, 0].tolist() for table in (old, new, old)] == [
            [0] * 5,
            [each * (each <= step) for each in range(5)],
            [0] * 5,
        ]
        assert used(reader) < 1.02 * size
    assert (new["x"] - old["x"])[:5, 0].tolist() == [0, 1, 2, 3, 0]  # Both in one command.
    reader.publish("then", old)
    writer.delete("t", range(1000), key="id")
    assert reader.get("then")["x"].sum().item() == 0 and new["x"].sum().item() == 150
    reader.unpublish("then")
    del old, new
    assert used(reader) <= used(writer) <= 1.1 * size / 2


def test_a_reader_far_behind_gets_a_copy_and_patches_do_not_pile_up(connect):
    cluster = connect(0)
    cluster.publish("t", tt.zeros(100_000, dtype=tt.int16))
    size, old = used(cluster), cluster.get("t")
    for step in range(34):
        cluster.append("t", [step])
    new = cluster.get("t")
    assert new[-1].item() == 33 and used(cluster) < 1.1 * size
    assert old.any().item() is False and used(cluster) > 2 * size
    for _ in range(20):
        cluster.append("t", np.ones(2000))
    assert new[-1].item() == 33 and used(cluster) < 3.6 * size


def test_the_publisher_s_tensors_and_views_of_any_layout_are_left_alone(connect):
    cluster = connect(0)
    x = tt.arange(12).view(3, 4)
    cluster.publish(
        "t", {"id": x[:, 0], "same": x, "again": x, "back": x[::-1], "wide": x[0].expand(3, 4)}
    )
    row = {"id": [4], **dict.fromkeys(["same", "again", "back", "wide"], x[:1] - 1)}
    cluster.upsert("t", row, key="id")
    table = cluster.get("t")
    assert x.tolist() == np.arange(12).reshape(3, 4).tolist()
    assert [x.reshape(3, -1)[:, 0].tolist() for x in table.values()] == [
        [0, 4, 8],
        [0, -1, 8],
        [0, -1, 8],
        [8, -1, 0],
        [0, -1, 0],
    ]
    cluster.append("t", table)
    assert cluster.get("t")["back"].tolist() == table["back"].tolist() * 2


def test_a_table_may_start_empty_and_be_emptied(connect):
    cluster = connect()
    publish(cluster, "t", rows_of([], 0), replicas=2)
    cluster.append("t", rows_of(range(7), 1))
    assert [len(shard) for shard in cluster.get("t")["x"].shards] == [3, 2, 2]
    cluster.upsert("t", rows_of(range(5, 12), 2), key="id")
    assert [len(shard) for shard in cluster.get("t")["x"].shards] == [4, 4, 4]
    cluster.delete("t", set(range(20)), key="id")
    assert cluster.get("t")["x"].shape == (0, 4)
    version = cluster.append("t", {"id": [], "x": [], "flag": []})
    assert cluster.delete("t", 3, key="id") == version + 1


@pytest.mark.parametrize("dtype", [tt.int8, tt.uint64], ids=str)
def test_keys_at_the_ends_of_their_dtype(connect, dtype):
    cluster, (low, high) = connect(0), (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    cluster.publish("keys", tt.tensor(np.array([high, low, high - 1], dtype)))
    cluster.delete("keys", [high, low + 1], key="keys")
    assert sorted(cluster.get("keys").tolist()) == [low, high - 1]


def test_bad_rows_and_keys_change_nothing(connect):
    cluster, good = connect(), rows_of([1, 2], 1)
    foreign = tt.ones(2, 4, device=connect(0).devices[0])
    publish(cluster, "t", rows_of(range(40), 0))
    own, before = cluster.devices[0], cluster.published()["t"]
    for change, error, words in [
        ({"flag": None}, ValueError, r"missing the columns \['flag'\]"),
        ({"y": [1, 2]}, ValueError, r"no columns \['y'\]"),
        ({"flag": [True]}, ValueError, "unequal lengths"),
        ({"x": np.ones((2, 5))}, ValueError, r"shape \(rows, 4\), not \(2, 5\)"),
        ({"x": np.ones(4)}, ValueError, "shape"),
        ({"x": np.ones((2, 4)) * 1j}, TypeError, "complex"),
        ({"x": foreign}, ValueError, "another cluster"),
        ({"x": tt.ones(2, 4, device=own).to_sparse()}, TypeError, "sparse"),
        ({"id": [1, 2.5]}, ValueError, "cannot hold 2.5 exactly"),
        ({"id": [1, "2"]}, ValueError, "cannot hold '2' exactly"),
        ({"id": np.array([1, np.nan])}, ValueError, "cannot hold nan"),
        ({"id": np.array([1, 2.0**31])}, ValueError, "cannot hold 2147483648"),
        ({"id": tt.tensor([1, 2**32 + 2], device=own)}, ValueError, "cannot hold 4294967298"),
        ({"id": [1, 2**70]}, ValueError, "cannot hold"),
        ({"flag": [0, 2]}, ValueError, "cannot hold 2"),
        ({"id": [7, 7]}, ValueError, "key 7 is repeated"),
    ]:
        rows = {key: value for key, value in (good | change).items() if value is not None}
        with pytest.raises(error, match=words):
            cluster.upsert("t", rows, key="id")
    cluster.publish("ragged", {"a": tt.ones(2, device=own), "b": tt.ones(3, device=own)})
    for call, error, words in [
        (lambda: cluster.append("t", good["x"]), TypeError, "must be a dict"),
        (lambda: cluster.append("none", good), KeyError, "nothing is published"),
        (lambda: cluster.append("ragged", {"a": [1], "b": [1]}), ValueError, "no table"),
        (lambda: cluster.append("t", good, if_version="1"), TypeError, "if_version"),
        (lambda: cluster.delete("t", [1], key="x"), TypeError, "not integers"),
        (lambda: cluster.delete("t", [1], key="y"), ValueError, "no column 'y'"),
        (lambda: cluster.delete("t", [1, 1], key="id"), ValueError, "repeated"),
        (lambda: cluster.delete("t", [2**32 + 1], key="id"), ValueError, "cannot hold"),
        (lambda: cluster.delete("t", [[1]], key="id"), ValueError, "a vector"),
        (lambda: cluster.delete("t", good["flag"], key="id"), TypeError, "not a mask"),
    ]:
        with pytest.raises(error, match=words):
            call()
    spoiled = tt.ones(1, 4, device=own).index_select(0, tt.tensor([0, 7], device=own))
    with pytest.raises(IndexError, match="index_select failed"):
        cluster.append("t", good | {"x": spoiled})
    assert cluster.published()["t"] == before
    assert as_rows(cluster.get("t")) == as_rows(rows_of(range(40), 0))


def test_a_change_that_does_not_fit_changes_nothing(connect):
    cluster = connect(0)
    cluster.publish("t", tt.ones(500_000, dtype=tt.uint8))
    with pytest.raises(tt.OutOfMemoryError):
        cluster.append("t", np.zeros(300_000, np.uint8))
    gc.collect()
    assert used(cluster) == 500_000
    cluster.append("t", np.zeros(100_000, np.uint8))
    assert cluster.get("t").sum().item() == 500_000


def test_if_version_and_metadata(connect):
    cluster, metadata = (
        connect(0, 1),
        {"model": "é", "sizes": (1, np.int64(2)), "more": {"a": None}},
    )
    with pytest.raises(tt.VersionConflict, match="not published"):
        cluster.publish("v", tt.ones(1), if_version=1)
    cluster.publish("v", value=tt.ones(1), if_version=0, metadata=metadata)
    first = cluster.published()["v"].version
    assert cluster.append("v", [2], if_version=first) == first + 1
    for stale in (
        lambda: cluster.append("v", [3], if_version=first),
        lambda: cluster.publish("v", tt.ones(1), if_version=first, overwrite=True),
    ):
        with pytest.raises(tt.VersionConflict, match=f"at version {first + 1}, and if_version"):
            stale()
    last = cluster.rebalance("v")
    assert cluster.published()["v"].metadata == metadata | {"sizes": [1, 2]}
    cluster.publish("v", tt.zeros(1), if_version=last)
    assert (cluster.published()["v"].metadata, cluster.get("v").item()) == ({}, 0)
    endless = []
    endless.append(endless)
    for bad, error in [
        ([], TypeError),
        ({1: 2}, TypeError),
        ({"a": b""}, TypeError),
        ({"a": "\ud800"}, ValueError),
        ({"a": endless}, ValueError),
        ({"a": "b" * 70_000}, ValueError),
    ]:
        with pytest.raises(error, match="metadata"):
            cluster.publish("w", tt.ones(1), metadata=bad)


def test_writers_that_race_all_succeed_in_turn(connect):
    shared = connect()
    publish(shared, "t", rows_of([], 0), replicas=2)

    def work(cluster, number):
        return [cluster.append("t", rows_of([10 * number + each], 1)) for each in range(4)]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        versions = list(pool.map(work, [shared, shared, connect(2, 1, 0)], range(3)))
    assert len(np.unique(versions)) == 12
    assert sorted(shared.get("t")["id"].tolist()) == [
        10 * a + b for a in range(3) for b in range(4)
    ]


@pytest.mark.slow
def test_a_writer_whose_turn_has_lapsed_at_any_step_loses_nothing(connect, monkeypatch):
    monkeypatch.setattr("teletensor._published.turns._SECONDS", 0.0)
    first, second = connect(0, 1), connect(1, 0)
    publish(first, "t", rows_of([], 0), replicas=2)
    for count in range(100):
        with pausing(first, count, lambda c=count: second.append("t", rows_of([-c], 1))) as ran:
            first.upsert("t", rows_of([count + 1], 1), key="id")
        if not ran:
            break
    assert sorted(first.get("t")["id"].tolist()) == list(range(1 - count, count + 2))
