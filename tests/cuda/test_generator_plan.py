"""What the generator plans, which needs no GPU."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import TABLE
from tests.cuda.generated_samples import call

LARGE = 1 << 20


def tensor(*shape, dtype=dtypes.float32, offset=0):
    return Layout.contiguous(dtype, shape)._replace(offset=offset)


def source(*args, **attrs):
    (kernel,) = call(*args, **attrs)
    return kernel.text


@pytest.mark.parametrize("dtype", [dtypes.uint8, dtypes.bfloat16, dtypes.float32], ids=str)
def test_aligned_operands_load_16_bytes_at_a_time(dtype):
    x = tensor(LARGE + 1, dtype=dtype)
    assert f"load<{16 // dtype.itemsize}>" in source("add", x, x)


def test_a_misaligned_operand_has_no_vector_load():
    assert "load<4>" not in source("neg", tensor(LARGE, offset=1))


def test_a_transposed_operand_goes_through_shared_memory():
    turned = tensor(1024, 1024)._replace(strides=(1, 1024))
    assert "__shared__" in source("add", turned, tensor(1024, 1024))


@pytest.mark.parametrize(("size", "index"), [(2**30, "i32"), (2**31, "i64")])
def test_indices_are_narrow_where_they_fit(size, index):
    assert f"using Index = {index};" in source("neg", tensor(size))


def test_sizes_and_numbers_are_not_compiled():
    assert len({source("mul", tensor(n, 4096), tensor(4096)) for n in (300, 1001, 77_777)}) == 1
    assert len({source("neg", tensor(n, offset=n)) for n in range(2, 40)}) == 1
    attrs = {"dims": (1,), "keepdim": False, "dtype": dtypes.float32}
    assert len({source("norm", tensor(99, 512), **attrs, p=p) for p in (2.5, 3.0, 7.25)}) == 1


def test_cats_of_parts_of_any_length_share_a_few_kernels():
    lengths = np.random.default_rng(0).integers(2, 1000, (20, 11)).tolist()
    kernels = {kernel for each in lengths for kernel in call("cat", *map(tensor, each), dim=0)}
    assert len(kernels) == 2


@pytest.mark.parametrize(("length", "lanes"), [(3, 1), (7, 2), (16, 2), (33, 8)])
def test_a_lane_takes_several_elements_of_a_short_row(length, lanes):
    text = source("softmax", tensor(LARGE, length), dim=1, dtype=dtypes.float32)
    assert f"merge_lanes<256, {lanes}, 1," in text


@pytest.mark.parametrize("name", ["digamma", "zeta", "igamma", "igammac", "j0", "y1"])
def test_special_functions_of_float32_use_no_doubles(name):
    assert "double" not in source(name, *[tensor(LARGE)] * TABLE[name].rule.arity)
