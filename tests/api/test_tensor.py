"""Getting data in and out."""

import copy
import pickle

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import LAYOUTS, assert_same, place

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_bit_survives_the_trip(dtype):
    top = 2 if dtype == dtypes.bool_ else 256
    array = np.random.default_rng(0).integers(0, top, 4096, np.uint8).view(dtype)
    x = tt.tensor(array)
    assert x.dtype == dtype == getattr(tt, dtype.name)
    assert x.numpy().tobytes() == array.tobytes()
    assert type(x[1].scalar()) is dtype.type


@pytest.mark.parametrize("shape", [(700_001,), (3, 500, 301), (2, 2, 300_000)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_of_many_chunks(shape, layout):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert_same(place(array, layout), array)


def test_arrays_of_any_layout_and_byte_order():
    array = np.arange(24.0).reshape(4, 6)
    for odd in (np.asfortranarray(array), array[::-1, ::2], array.astype(">f8"), array[:0]):
        assert_same(tt.tensor(odd), odd.astype(np.float64))
    assert_same(tt.tensor(np.broadcast_to(array, (2, 4, 6))), np.stack([array, array]))


def test_the_callers_buffer_is_free_once_the_upload_returns():
    array = np.ones(1 << 20)
    x = tt.tensor(array)
    array[:] = 2
    result = x.numpy()
    result += 5
    assert x.sum().item() == 1 << 20


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (True, tt.bool),
        (3, tt.int64),
        (2**63, tt.uint64),
        (0.5, tt.float32),
        (1j, tt.complex64),
        ([[1, 2.5]], tt.float32),
        ([], tt.float32),
        (range(3), tt.int64),
        (np.float64(0.1), tt.float64),
        ([np.ones(2), np.ones(2)], tt.float64),
    ],
)
def test_the_dtype_of_python_data(data, dtype):
    assert_same(tt.tensor(data), np.array(data, dtype))


def test_python_integers_never_pass_through_a_float():
    assert tt.tensor([1, 2**64 - 1], dtype=tt.uint64).tolist() == [1, 2**64 - 1]
    assert tt.arange(2**62, 2**62 + 2).tolist() == [2**62, 2**62 + 1]
    assert (tt.tensor([2**53]) + 1).item() == 2**53 + 1


def test_dlpack_objects():
    class Foreign:
        __dlpack__ = np.arange(3).__dlpack__
        __dlpack_device__ = np.arange(3).__dlpack_device__

    assert tt.tensor(Foreign()).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("data", "dtype", "error"),
    [
        ("text", None, TypeError),
        (None, None, TypeError),
        ([1, None], None, TypeError),
        (np.array(["a"]), None, TypeError),
        (np.ma.array([1], mask=[True]), None, TypeError),
        ([[1], [2, 3]], None, ValueError),
        ([2**64], None, ValueError),
        ([300], tt.uint8, ValueError),
    ],
)
def test_bad_data(data, dtype, error):
    with pytest.raises(error, match=r"^tensor: "):
        tt.tensor(data, dtype)


def test_ways_to_read():
    x = tt.tensor([[2.5]])
    assert (x.item(), float(x), int(x), bool(x), complex(x)) == (2.5, 2.5, 2, True, 2.5)
    assert (np.asarray(x).tolist(), f"{x:.2f}", "abc"[tt.tensor(1)]) == ([[2.5]], "2.50", "b")
    assert [row.tolist() for row in tt.arange(4).view(2, 2)] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match=r"bool: only a tensor of one element.*\(2,\)"):
        bool(tt.ones(2))


def test_metadata_never_waits(cluster):
    x = tt.zeros(3, 4, dtype=tt.int16)[1:].T
    before = cluster.stats().round_trips
    assert (x.shape, x.ndim, x.size, x.numel(), len(x), x.nbytes) == ((4, 2), 2, 8, 8, 4, 16)
    assert (x.stride(), x.storage_offset(), x.is_contiguous()) == ((1, 4), 4, False)
    assert repr(x) == f"Tensor(shape=(4, 2), dtype=int16, device={cluster.devices[0]!r})"
    assert cluster.stats().round_trips == before


def test_printing_fetches_only_the_edges(cluster):
    x = tt.arange(10**6).view(1000, 1000)
    before = cluster.stats().bytes_received
    body = np.array2string(np.arange(10**6).reshape(1000, 1000), separator=", ", prefix="tensor(")
    assert str(x) == f"tensor({body}, shape=(1000, 1000), dtype=int64)"
    assert cluster.stats().bytes_received - before < 2000
    assert str(tt.ones(2, dtype=tt.bfloat16)) == "tensor([1., 1.], dtype=bfloat16)"


def test_copying_and_pickling():
    x = tt.zeros(2)
    shallow, deep = copy.copy(x), copy.deepcopy(x)
    x += 1
    assert (shallow.tolist(), deep.tolist()) == ([1, 1], [0, 0])
    assert pickle.loads(pickle.dumps(x)).tolist() == [1, 1]
    with pytest.raises(TypeError, match="connection"):
        pickle.dumps(x.device)


def test_conversions():
    x = tt.tensor([1.5])
    assert x.to(tt.float32) is x.to(x.device) is x.float() is x
    converted = [x.double(), x.half(), x.bfloat16(), x.long(), x.to("int8")]
    assert [y.dtype.name for y in converted] == ["float64", "float16", "bfloat16", "int64", "int8"]
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        x.to("cpu")


def test_an_array_is_no_tensor():
    with pytest.raises(TypeError, match="topk: expected a Tensor, not ndarray"):
        tt.topk(np.ones(3), 1)


def test_cat_takes_any_number_of_tensors_of_any_dtypes():
    assert tt.cat(list(tt.arange(2500).view(-1, 1))).tolist() == list(range(2500))
    assert_same(tt.cat([tt.tensor([]), tt.tensor([[1, 2]])]), np.float32([[1, 2]]))
