"""`out=` takes no second copy of a result, and gives what a call without it gives."""

import numpy as np
import pytest

import teletensor as tt
from teletensor._core import outputs
from teletensor._core.tracing.cache import TraceCache
from teletensor_protocol import messages as m
from tests.support.arrays import LAYOUTS, Maker, assert_same, place

SIDE = 64

CALLS = {
    "where": lambda x, mask, **out: tt.where(mask, x, 0.5, **out),
    "cat": lambda x, mask, **out: tt.cat([x[:9], x], **out),
    "stack": lambda x, mask, **out: tt.stack([x, x], 1, **out),
    "sum": lambda x, mask, **out: tt.sum(x, 0, **out),
    "var": lambda x, mask, **out: tt.var(x, 1, **out),
    "norm": lambda x, mask, **out: tt.norm(x, 2, 1, **out),
    "cumsum": lambda x, mask, **out: tt.cumsum(x, 1, **out),
    "matmul": lambda x, mask, **out: tt.matmul(x, x, **out),
    "mv": lambda x, mask, **out: tt.mv(x, x[0], **out),
    "outer": lambda x, mask, **out: tt.outer(x[0], x[1], **out),
    "topk": lambda x, mask, **out: tt.topk(x, 8, **out),
    "sort": lambda x, mask, **out: tt.sort(x, 0, **out),
    "cummax": lambda x, mask, **out: tt.cummax(x, 0, **out),
}
READS = {
    "index_select": lambda x, index, **out: tt.index_select(x, 0, index[0], **out),
    "gather": lambda x, index, **out: tt.gather(x, 1, index, **out),
}


@pytest.fixture(autouse=True)
def room_for_traces(monkeypatch):
    """Other tests may have filled the process's cache, which then turns a first call away."""
    monkeypatch.setattr(outputs, "_cache", TraceCache(outputs._SIGNATURES))


def extra_bytes(devices, call):
    """The most that the workers hold for us during it, beyond what they held before."""

    def usage(device, reset):
        return device._ask(device._link.live_session(), m.OwnMemory(reset), m.OwnUsage)

    before = [usage(device, True).allocated for device in devices]
    call()
    return sum(usage(device, False).peak for device in devices) - sum(before)


def operands():
    x = Maker(np.dtype("f4"))(SIDE, SIDE)
    return tt.tensor(x), tt.tensor(x > 0)


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def as_out(tensors):
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_result_takes_no_memory(cluster, call):
    given = operands()
    wanted = as_list(call(*given))
    for _ in range(2):  # The second finds the trace.
        outs = [tt.zeros_like(each) for each in wanted]
        assert extra_bytes(cluster.devices, lambda o=outs: call(*given, out=as_out(o))) == 0
        for out, each in zip(outs, wanted, strict=True):
            assert_same(out, each.numpy())


def test_among_many_signatures_one_that_returns_takes_no_memory(cluster):
    x, out = tt.ones(outputs._SIGNATURES + 1, SIDE), tt.zeros(SIDE)
    for rows in range(1, len(x)):
        tt.sum(x[:rows], 0, out=out)
    extra = [extra_bytes(cluster.devices, lambda: tt.sum(x, 0, out=out)) for _ in range(2)]
    assert extra == [4 * SIDE, 0]
    assert out.tolist() == [len(x)] * SIDE


@pytest.mark.parametrize("name", ["where", "cat", "sum", "matmul", "topk"])
def test_any_view_serves(cluster, name):
    given = operands()
    wanted = [each.numpy() for each in as_list(CALLS[name](*given))]
    misaligned = [tt.tensor(np.append(x.dtype.type(7), x))[1:].view(x.shape) for x in wanted]
    views = [[place(np.zeros_like(each), layout) for each in wanted] for layout in LAYOUTS[1:]]
    for outs in (*views, [each.zero_() for each in misaligned]):
        returned = as_list(CALLS[name](*given, out=as_out(outs)))
        for out, same, each in zip(outs, returned, wanted, strict=True):
            assert same is out
            assert_same(out, each, ulps=4, scale=100)


@pytest.mark.parametrize("name", ["where", "cumsum", "matmul", "sort"])
def test_an_out_may_be_an_operand(cluster, name):
    x, mask = operands()
    first, *others = as_list(CALLS[name](x, mask))
    CALLS[name](x, mask, out=as_out([x, *others]))
    assert_same(x, first.numpy())


def test_an_out_may_overlap_an_operand(cluster):
    x = tt.arange(12.0)
    tt.cat([x[4:8], x[:4]], out=x[4:])
    tt.cumsum(x[:-1], 0, out=x[1:])
    assert x.tolist() == [0, *np.cumsum([*range(8), 0, 1, 2])]


@pytest.mark.parametrize("call", READS.values(), ids=READS)
def test_a_bad_index_leaves_out_as_it_was(cluster, backend, call):
    (x, _), index, out = operands(), tt.ones(SIDE, SIDE, dtype=tt.int64), tt.zeros(SIDE, SIDE)
    extra = extra_bytes(cluster.devices, lambda: call(x, index, out=out))
    assert backend == "numpy" or extra == 0
    assert_same(out, before := call(x, index).numpy())
    index.zero_()[0, -1] = SIDE
    call(x, index, out=out)
    with pytest.raises(IndexError, match=f"(index_select|gather) failed.*index {SIDE} is out"):
        out.numpy()
    assert_same(out, before)


FAILING = {
    "index": lambda x, index: x[index],
    "index_add": lambda x, index: x.index_add(0, index, x),
    "scatter": lambda x, index: x.scatter(0, index, 2.0),
    "masked_scatter": lambda x, index: x.masked_scatter(index > 0, x[:1]),
    "sparse": lambda x, index: x + tt.sparse_coo_tensor(index[None], x, (3,)),
    "division": lambda x, index: (9 // index).float(),
    "bernoulli": lambda x, index: (x * index).bernoulli(),
}


@pytest.mark.parametrize("call", FAILING.values(), ids=FAILING)
def test_a_compiled_copy_of_a_failed_op_writes_nothing(cluster, call):
    out, given = tt.full((3,), 5.0), (tt.ones(3), tt.tensor([0, 9, 1]))
    tt.compile(lambda out, *given: out.copy_(call(*given)))(out, *given)
    with pytest.raises((IndexError, ValueError), match="failed on"):
        out.numpy()
    assert out.tolist() == [5, 5, 5]


def test_a_spoiled_operand_leaves_out_as_it_was(cluster):
    out = tt.full((2, 2), 5.0)
    bad = tt.ones(2, 2).index_select(0, tt.tensor([0, 9]))
    tt.matmul(bad, bad, out=out)
    with pytest.raises(IndexError, match="index 9"):
        out.numpy()
    assert out.tolist() == [[5, 5], [5, 5]]


def test_an_out_of_another_shape_is_resized_every_time(cluster):
    for _ in range(2):
        out = tt.zeros(1)
        assert tt.cumsum(tt.ones(3), 0, out=out) is out
        assert out.tolist() == [1, 2, 3]


class Scalar:
    """Like a tensor of PyTorch's, it is hashed by identity and may change."""

    ndim, value = 0, 0.0

    def item(self):
        return self.value


def test_a_scalar_that_is_changed_in_place_is_read_again(cluster):
    x, eye, out, alpha = tt.ones(2), tt.eye(2), tt.zeros(2), Scalar()
    for alpha.value in (2.0, 3.0):
        assert tt.addmv(x, eye, x, alpha=alpha, out=out).tolist() == [1 + alpha.value] * 2


def test_a_dtype_is_a_setting_and_not_an_array(cluster):
    x, out = tt.ones(SIDE, SIDE), tt.zeros(SIDE)
    assert extra_bytes(cluster.devices, lambda: tt.sum(x, 0, dtype=tt.float32, out=out)) == 0
    assert out.tolist() == [SIDE] * SIDE


def test_no_operand_is_kept_alive(cluster):
    class Batch(list):
        pass

    device, out = cluster.devices[0], tt.zeros(2 * SIDE)
    before = device.memory().allocated
    tt.cat(Batch([tt.ones(SIDE), tt.ones(SIDE)]), out=out)
    assert device.memory().allocated == before


@pytest.mark.slow
def test_an_op_that_is_refused_its_scratch_leaves_out_as_it_was(workers, backend):
    with workers.start("--memory-limit", "32MiB", "--strict-memory", backend=backend).connect():
        out = tt.full((1 << 21,), 3j)  # Filling takes no scratch.
        tt.fft.fft(tt.ones(len(out)), out=out)
        with pytest.raises(tt.OutOfMemoryError, match=r"^fft failed"):
            out[0].item()
        assert out[0].item() == 3j
