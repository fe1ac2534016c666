"""The kernel that joins a table of parts, against NumPy."""

import numpy as np
import pytest

from teletensor_protocol import limits
from teletensor_protocol.ops.indexing import cat
from tests.cuda.support import run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)
DTYPES = ["bool", "int8", "float16", "float32", "int64", "complex64", "complex128"]


def numbers(shape, dtype="float32"):
    return rng.integers(0, 2 if dtype == "bool" else 100, shape).astype(dtype)


def check(gpu, parts, dim):
    np.testing.assert_array_equal(run(gpu, cat, *parts, dim=dim), np.concatenate(parts, dim))


@pytest.mark.parametrize("count", [3, 62, 63, 64, 92, 93, 200, limits.MAX_OPERANDS])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_parts_of_one_shape(gpu, count, dim):
    check(gpu, [numbers((3, 2, 8)) for _ in range(count)], dim)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 5])
def test_parts_of_any_length_and_alignment(gpu, dtype, rows):
    lengths = [*rng.integers(0, 40, 100), 0, 2047, 2048, 2049, 70_001, 1]
    parts = [numbers((rows, n + at % 17), dtype)[:, at % 17 :] for at, n in enumerate(lengths)]
    check(gpu, parts, 1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_aligned_parts_of_several_tiles(gpu, dtype):
    check(gpu, np.split(numbers((37, 5 * 1024), dtype), 5, 1), 1)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_views_of_every_kind(gpu, dim):
    views = [
        numbers((4, 6, 8)),
        numbers((4, 6, 8))[::-1],
        numbers((4, 6, 8))[..., ::-1],
        numbers((8, 6, 4)).T,
        numbers((4, 6, 16))[..., ::2],
        numbers((5, 7, 12))[1:, 1:, 4:],
        np.broadcast_to(numbers(8), (4, 6, 8)),
        np.broadcast_to(numbers((4, 6, 1)), (4, 6, 8)),
    ]
    check(gpu, views * 9, dim)


@pytest.mark.parametrize("widest", ["float16", "float32", "float64", "complex64", "complex128"])
def test_parts_are_converted_to_their_common_dtype(gpu, widest):
    check(gpu, [numbers((3, 900), dtype) for dtype in ["bool", "int8", "float16", widest] * 2], 1)


def test_many_dimensions_that_do_not_merge(gpu):
    check(gpu, [numbers((3,) * 9)[(slice(2),) * 9] for _ in range(40)], 4)


def test_only_empty_parts(gpu):
    check(gpu, [numbers((0, 3))] * 5, 1)


def test_a_tiny_grid(gpu):
    check(type(gpu)(max_blocks=3), [numbers(n) for n in (9000, 4, 20_000, 8)], 0)
