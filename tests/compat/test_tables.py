"""Tables that change, beside the last release's masters, workers and state folders."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.workers import TOKEN

pytestmark = [pytest.mark.compat, pytest.mark.timeout(600)]

ROWS = 100_000  # Enough for a change to go to the log.

PUBLISH = f"""
import teletensor as tt
with tt.connect() as cluster:
    ids = tt.arange({ROWS})
    cluster.publish("t", {{"id": ids, "x": ids.to(cluster.sharded()) * 2.0}})
"""
GET = """
import teletensor as tt
with tt.connect() as cluster:
    table = cluster.get("t")
    assert (table["x"] == table["id"] * 2).all()
    print(cluster.published()["t"].version, len(table["x"]), table["id"].max().item())
"""
REPLACE = """
import teletensor as tt
with tt.connect() as cluster:
    cluster.publish("t", tt.ones(1), overwrite=True)
"""


def connect(started):
    return tt.connect(*(worker.address for worker in started), token=TOKEN)


def test_a_folder_of_the_release_changes_format_only_when_it_must(old, new, workers, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]

    def restart(version, running):
        for worker in running:
            worker.kill()
        return [version.start_worker(workers, "--state-dir", each) for each in folders]

    old.run("-c", PUBLISH, workers=(started := restart(old, [])))
    with connect(started := restart(new, started)) as cluster:
        cluster.publish("plain", cluster.get("t"), if_version=0)
    started = restart(old, started)
    assert old.run("-c", GET, workers=started) == "1 100000 99999\n"

    with connect(started := restart(new, started)) as cluster:
        cluster.upsert("t", {"id": [5, 10**6], "x": [10, 2e6]}, key="id")
    started = restart(new, started)
    assert old.run("-c", GET, workers=started) == "2 100001 1000000\n"
    before = sorted(folders[0].iterdir())
    with pytest.raises(AssertionError, match=r"is in format 2.*upgrade"):
        restart(old, started)
    assert sorted(folders[0].iterdir()) == before


def test_a_master_of_the_release_gets_and_replaces_a_name_with_replicas(old, new, workers):
    started = [new.start_worker(workers) for _ in range(3)]
    with connect(started) as cluster:
        ids = tt.arange(9)
        table = {"id": ids, "x": ids.to(cluster.sharded()) * 2}
        cluster.publish("t", table, replicas=2, metadata={"a": 1})
        cluster.delete("t", [8, 0], key="id")
        assert old.run("-c", GET, workers=started) == "2 7 7\n"
        old.run("-c", REPLACE, workers=started)
        assert cluster.published()["t"] == tt.Published(3, {"t": (1,)}, {"t": tt.float32})


def test_a_worker_of_the_release_refuses_what_it_would_forget(old, new, workers):
    with connect([old.start_worker(workers), new.start_worker(workers)]) as cluster:
        x = tt.arange(4.0, device=cluster.sharded()).view(4, 1)
        cluster.publish("t", x)
        for call in (
            lambda: cluster.append("t", [[1]]),
            lambda: cluster.publish("u", x, replicas=2),
            lambda: cluster.publish("u", x, metadata={"a": 1}),
        ):
            with pytest.raises(tt.ProtocolError, match="upgrade teletensor on that worker"):
                call()
        cluster.publish("t", x, if_version=1)
        found = tt.knn([1.0], cluster.get("t"), 2, ids=np.arange(4) * 10)
        assert (list(cluster.published()), found.indices.tolist()) == (["t"], [30, 20])
