"""Each shard of a result goes straight into the same shard of `out=`."""

import numpy as np
import pytest

import teletensor as tt
from tests.api.test_out import extra_bytes, room_for_traces  # noqa: F401 (a fixture)
from tests.support.arrays import assert_same

CALLS = {
    "add": lambda x, mask, **out: tt.add(x, 1, **out),
    "where": lambda x, mask, **out: tt.where(mask, x, 0.5, **out),
    "sum": lambda x, mask, **out: tt.sum(x, 1, **out),
    "cumsum": lambda x, mask, **out: tt.cumsum(x, 1, **out),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_result_takes_no_memory(group, call):
    two = group(2)
    x = tt.tensor(np.arange(128.0).reshape(16, 8), device=two.sharded())
    mask = x > 70
    out = tt.zeros_like(wanted := call(x, mask))
    for _ in range(2):
        assert extra_bytes(two.devices, lambda: call(x, mask, out=out)) == 0
        assert_same(out, wanted.numpy())
        out.zero_()


def test_an_out_that_overlaps_across_shards(group):
    x = tt.tensor(np.arange(8.0), device=group(2).sharded())
    tt.cumsum(x, 0, out=x)
    assert x.tolist() == np.cumsum(range(8)).tolist()
