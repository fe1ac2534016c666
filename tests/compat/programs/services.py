"""Uses transfers, files, publishing and failures, on two workers that share a --data-dir."""

import numpy as np
import pytest

import teletensor as tt

array = np.random.default_rng(0).standard_normal((3000, 500), np.float32)

with tt.connect() as cluster:
    first, second = cluster.devices
    x = tt.tensor(array, device=cluster.sharded())

    sent = cluster.stats().bytes_sent
    assert np.array_equal(x.to(first).to(second).to(first).numpy(), array)
    assert cluster.stats().bytes_sent - sent < array.nbytes / 10, "it went through the master"

    for path in ("x.npy", "x.npz", "x.safetensors"):
        tt.save(x, path, remote=True)
        loaded = tt.load(path, device=cluster.sharded(1), remote=True)
        (loaded,) = loaded.values() if isinstance(loaded, dict) else [loaded]
        assert np.array_equal(loaded.numpy(), array)

    for rows in (10, 3000):
        cluster.publish("table", {"x": x[:rows], "n": tt.tensor(rows)}, overwrite=True)
    table = cluster.get("table")
    assert (table["n"].item(), cluster.published()["table"].version) == (3000, 2)
    assert tt.knn(x[5:7], table["x"], 1).indices.tolist() == [[5], [6]]
    cluster.unpublish("table")

    tt.manual_seed(1)
    drawn = tt.randn(5).tolist()
    tt.manual_seed(1)
    assert tt.randn(5).tolist() == drawn

    with pytest.raises(IndexError):
        tt.arange(3).index_select(0, tt.tensor([3])).tolist()
    cluster.synchronize()
print("done")
