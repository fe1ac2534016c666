import asyncio

import numpy as np
import pytest

import teletensor as tt

SIZES = [0, 1, 5000, 20_000, 700_000]  # One of each way to be read.


def fetch_in_a_loop(*tensors):
    return asyncio.run(tt.fetch_async(*tensors))


@pytest.fixture(params=[tt.fetch, fetch_in_a_loop])
def fetch(request):
    return request.param


def test_any_number_of_tensors_take_one_round_trip(cluster, fetch):
    arrays = [np.arange(size, dtype=np.float32) for size in SIZES]
    tensors = [*map(tt.tensor, arrays), tt.tensor(arrays[-1], device=cluster.sharded())[::-3]]
    tensors += [tt.tensor(arrays[-1]).view(700, -1).T, tt.tensor(7, dtype=tt.bfloat16)]
    arrays += [arrays[-1][::-3], arrays[-1].reshape(700, -1).T, np.array(7, tt.bfloat16)]
    before = cluster.stats().round_trips
    fetched = fetch(*tensors)
    assert cluster.stats().round_trips == before + 1
    assert type(fetched) is list
    for got, expected in zip(fetched, arrays, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.flags.writeable and got.flags.owndata
    assert fetch() == []


def test_a_failure_is_raised_once_and_spares_the_rest(cluster, fetch):
    good = tt.ones(3)
    with pytest.raises(IndexError, match="index_select failed"):
        fetch(good, good.index_select(0, tt.tensor([7])), good)
    assert fetch(good)[0].tolist() == [1, 1, 1]


def test_bad_arguments(cluster, fetch):
    with pytest.raises(TypeError, match=r"expected a Tensor, not list; write fetch.*\(\*tensors\)"):
        fetch([tt.ones(1)])
    with pytest.raises(TypeError, match="to_dense"):
        fetch(tt.ones(2).to_sparse())


def test_hundreds_of_tasks_at_once(cluster):
    async def serve():
        return await asyncio.gather(*[tt.fetch_async(x + n) for n in range(300)])

    x = tt.zeros(2)
    assert [y.tolist() for (y,) in asyncio.run(serve())] == [[n, n] for n in range(300)]
