"""Changes on disk: the log, its folding, and the step to format 2."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor_worker.services.published.extents import STEP_BYTES
from tests.published.model import Model, as_rows, rows_of
from tests.published.photographs import files_of, moments

HERE = Path(__file__).parent
WIDTH = 256


def publish(cluster, name, count, **options):
    rows = rows_of(range(count), 0, WIDTH)
    cluster.publish(name, {key: tt.tensor(x) for key, x in rows.items()}, **options)
    return Model.of(rows)


def suffixes(member):
    return sorted(name.split(".")[-1] for name in member.files())


def test_small_changes_are_logged_folded_and_read_back(fleet):
    (member,), rng = fleet.start(1), np.random.default_rng(0)
    cluster = fleet.connect()
    model = publish(cluster, "t", 2000)
    assert suffixes(member) == ["data", "format-1", "lock", "settled"]
    bases = set()
    for step in range(1, 23):
        keys = rng.permutation(2400)[:9]
        rows = rows_of(keys, step, WIDTH)
        if step % 3:
            cluster.upsert("t", rows, key="id")
            model = model.upsert(rows)
        else:
            cluster.delete("t", keys, key="id")
            model = model.delete(keys)
        bases |= {*member.folder.glob("*.data")}
        assert sum(member.files().values()) < 1.17 * len(model.rows) * (4 * WIDTH + 5)
    assert 2 <= len(bases) <= 5
    assert suffixes(member) == ["data", "format-1", "format-2", "lock", "log", "settled"]
    in_order = as_rows(cluster.get("t"))
    member.restart()
    cluster = fleet.connect()
    assert as_rows(cluster.get("t")) == in_order and sorted(in_order) == model.rows
    cluster.unpublish("t")
    assert suffixes(member) == ["format-1", "format-2", "lock"]


@pytest.mark.slow
def test_a_long_entry_and_parts_that_were_stored_as_views(workers, backend, tmp_path):
    arguments, count = ("--state-dir", tmp_path / "state"), STEP_BYTES // 8 + 5
    worker = workers.start(*arguments, backend=backend)
    with worker.connect() as cluster:
        x = tt.arange(200_000)
        cluster.publish("t", {"id": x[::-1], "again": x, "wide": x[:1].expand(len(x), 0)})
        more = tt.arange(count) - count
        cluster.append("t", {"id": more, "again": more, "wide": tt.zeros(count, 0)})
        cluster.upsert("t", {"id": [-1], "again": [7], "wide": [[]]}, key="id")
        expected = {key: x.numpy() for key, x in cluster.get("t").items()}
        worker.kill()
    assert len(list((tmp_path / "state").glob("*.log"))) == 1 and expected["again"][-1] == 7
    with workers.start(*arguments, backend=backend).connect() as cluster:
        for key, x in cluster.get("t").items():
            np.testing.assert_array_equal(x.numpy(), expected[key], strict=True)


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_change_leaves_the_old_version_or_the_new(fleet):
    def change(cluster, name):
        cluster.upsert(name, rows_of([1, 999], 1, WIDTH), key="id")

    (names,), merged = moments(fleet, lambda cluster, name: publish(cluster, name, 300), change)
    cluster = fleet.connect(merged)
    assert [n for n, _ in itertools.groupby(len(cluster.get(each)["x"]) for each in names)] == [
        300,
        301,
    ]
    kept = [len(files_of(merged.folder, each)) for each in names]
    assert [count for count, _ in itertools.groupby(kept)] == [2, 3]


def test_the_folder_is_marked_before_any_record_needs_it(fleet):
    album = fleet.album
    (member,) = fleet.start(1, photographed=True)
    cluster = fleet.connect()
    publish(cluster, "t", 300, if_version=0)
    cluster.rebalance("t")
    assert "format-2" not in member.files()
    album.mkdir()
    cluster.delete("t", [1], key="id")
    seen = [
        ((photo / "format-2").exists(), any(photo.glob("*.3.*")))
        for photo in sorted(album.iterdir())
    ]
    assert [each for each, _ in itertools.groupby(seen)] == [(0, 0), (1, 0), (1, 1)]


def test_a_change_that_the_disk_refuses_leaves_no_trace(fleet):
    (member,) = fleet.start(1)
    cluster = fleet.connect()
    model = publish(cluster, "t", 1000)
    cluster.delete("t", [5], key="id")
    files, memory = member.files(), cluster.devices[0].memory()
    member.limit_files(5000)
    with pytest.raises(OSError, match=r"append failed on .*cannot write"):
        cluster.append("t", rows_of(range(10), 1, WIDTH))
    assert cluster.devices[0].memory().allocated < 1.1 * memory.allocated
    assert member.files() == files and Model.of(cluster.get("t")) == model.delete([5])


@pytest.mark.parametrize("place", [2, 12, -1], ids=["prefix", "header", "rows"])
def test_a_damaged_log_is_reported_and_never_half_read(fleet, place):
    (member,) = fleet.start(1)
    publish(cluster := fleet.connect(), "t", 1000)
    cluster.append("t", rows_of([1], 1, WIDTH))
    member.kill()
    (log,) = member.folder.glob("*.log")
    data = bytearray(log.read_bytes())
    data[place] ^= 1
    log.write_bytes(data)
    member.start()
    cluster = fleet.connect()
    with pytest.raises(OSError, match=r"\.log is damaged"):
        cluster.get("t")
    assert cluster.devices[0].memory().allocated == 0 and log.exists()


def test_the_sample_of_format_2_still_opens(fleet):
    """Never write the sample again: it stands for what users have on their disks."""
    shutil.copytree(HERE / "format-2", fleet.folder, dirs_exist_ok=True)
    fleet.start(2)
    cluster = fleet.connect()
    record, table = cluster.published()["t"], cluster.get("t")
    assert (record.version, record.metadata, record.copies) == (4, {"model": "é"}, 2)
    assert table["id"].tolist() == [0, 5, 2, 3, 4, 6, 7, 8]
    assert table["x"][:, 0].tolist() == [0, 5, -2, 3, 4, 6, 7, 8]
