"""A table with replicas, on containers of which one is lost with its volume and replaced."""

import pytest

import teletensor as tt
from tests.compose.stack import docker
from tests.published.model import as_rows, every_copy, rows_of


def test_a_worker_is_lost_and_replaced(stack):
    rows, more = rows_of(range(1000), 0), rows_of([5, 2000], 1)
    lost, kept = stack.workers
    with stack.connect(timeout=2) as cluster:
        table = {key: tt.tensor(x, device=cluster.sharded()) for key, x in rows.items()}
        cluster.publish("items", table, replicas=2)
        cluster.delete("items", [5], key="id")
        table = cluster.get("items")
        expected = as_rows(table)
        docker("rm", "--force", "--volumes", lost.name)
        try:
            found = as_rows(table)
        except tt.WorkerLostError:
            found = as_rows(table)
        assert found == expected
        with pytest.raises(tt.WorkerLostError):
            cluster.upsert("items", more, key="id")

    with pytest.warns(RuntimeWarning, match=lost.host):
        short = stack.connect(timeout=2, min_workers=1)
    with short:
        assert [device.address for device in short.devices] == [kept.address]
        assert short.published()["items"].copies == 1

    stack.up()
    with stack.connect() as cluster:
        cluster.rebalance("items")
        assert every_copy(cluster.get("items")) == [expected] * 2
        cluster.upsert("items", more, key="id")
        assert cluster.published()["items"].copies == 2 and len(cluster.get("items")["id"]) == 1001
        cluster.unpublish("items")
