"""The gather and scatter kernels against NumPy."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.ops import indexing as rows
from teletensor_worker.backends.cuda import indices, scatter
from tests.cuda.support import Placed, run

pytestmark = pytest.mark.gpu
rng = np.random.default_rng(0)

WIDTHS = [dtypes.uint8, dtypes.bfloat16, dtypes.float32, dtypes.complex128]
UFUNCS = {"add": np.add, "multiply": np.multiply, "amin": np.minimum, "amax": np.maximum}


def values(dtype, *shape):
    return np.array(rng.integers(-2, 3, shape)).astype(dtype)


def views(dtype, rows, columns):
    yield values(dtype, rows, columns)
    yield values(dtype, rows, columns + 1)[:, 1:]
    yield values(dtype, columns, rows).T[::-1]


def put(x, key, source, combine):
    x = x.astype("f4") if x.dtype in dtypes.HALF else x.copy()
    source = np.broadcast_to(source, x[key].shape).astype(x.dtype)
    if combine == "replace":
        x[key] = source
    else:
        UFUNCS[combine].at(x, key, source)
    return x


def assert_equal(got, wanted):
    np.testing.assert_array_equal(got.astype(wanted.dtype), wanted.astype(got.dtype))


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_reads(gpu, dtype):
    for x in views(dtype, 50, 48):
        for dim in (0, 1):
            index = rng.integers(0, 48, 77)
            assert_equal(run(gpu, rows.index_select, x, index, dim=dim), x.take(index, dim))
        index = rng.integers(-48, 48, (70, 50)).astype("i4").T
        got = run(gpu, rows.gather, x, index, dim=1, from_end=True)
        assert_equal(got, np.take_along_axis(x, index, 1))


def test_reads_with_several_arrays_and_in_batches(gpu):
    x = values("f4", 3, 9, 8, 12)
    i, j = rng.integers(-9, 9, (5, 1)).astype("i1"), rng.integers(0, 8, 7).astype("u8")
    assert_equal(run(gpu, rows.index, x, i, j, dim=1), x[:, i, j])
    for x in (values("f4", 100, 3), values("f8", 100, 3)):
        index = rng.integers(0, 100, 90_001)
        assert_equal(run(gpu, rows.index_select, x, index, dim=0), x[index])


def test_a_bad_index_is_never_an_address(gpu):
    x, index = values("f4", 5, 4) + 5, np.array([1, 2**40, -(2**62), 5, -1])
    assert_equal(run(gpu, rows.index_select, x, index, dim=0), np.vstack([x[1], np.zeros((4, 4))]))


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@pytest.mark.parametrize("count", [1, 30, 700])
def test_the_last_write_wins(gpu, dtype, count):
    attrs = {"combine": "replace", "in_place": True}
    for x in views(dtype, 50, 48):
        index, source = rng.integers(-50, 50, count), values(dtype, count, 48)
        got = run(gpu, rows.index_put, x, source, index, dim=0, from_end=True, **attrs)
        assert_equal(got, put(x, index, source, "replace"))
    index, source = rng.integers(0, 48, (5, count)), values(dtype, 6, count + 1)
    got = run(gpu, rows.scatter, x, source, index, dim=1, **attrs)
    assert_equal(got, put(x, (np.arange(5)[:, None], index), source[:5, :count], "replace"))


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("combine", ["replace", *UFUNCS])
def test_every_way_to_combine(gpu, dtype, combine):
    if dtype.kind == "c" and combine[:2] == "am":
        return
    attrs = {"dim": 0, "combine": combine, "from_end": False}
    for size, count in [(3000, 1), (3000, 40), (3, 2 if combine == "multiply" else 500)]:
        x, index = values(dtype, size, 8), rng.integers(0, min(size, 20), count)
        for source in (values(dtype, count, 8), True):
            got = run(gpu, rows.index_put, x, source, index, **attrs)
            assert_equal(got, put(x, index, source, combine).astype(dtype))


@pytest.mark.parametrize("size", [2, 1 << 20])
def test_halves_are_summed_in_float32(gpu, size):
    x, index = np.zeros(size, dtypes.bfloat16), np.ones(1024, "i8")
    assert run(gpu, rows.scatter, x, 1.0, index, dim=0, combine="add")[1] == 1024


def test_products_of_halves_are_rounded_once(gpu):
    x, factor = np.ones(2, dtypes.bfloat16), 1 + 2.0**-7
    got = run(gpu, rows.scatter, x, factor, np.ones(300, "i8"), dim=0, combine="multiply")
    assert got.tolist() == [1, dtypes.bfloat16.type(factor**300)]


@pytest.mark.parametrize("dtype", dtypes.COMPLEX, ids=str)
def test_many_complex_factors_meet(gpu, dtype):
    x, index = np.ones(3, dtype), np.arange(2003) % 2
    got = run(gpu, rows.scatter, x, 1j, index, dim=0, combine="multiply")
    assert got.tolist() == [-1, 1j, 1]


@pytest.mark.parametrize("combine", ["replace", "add", "multiply"])
@pytest.mark.parametrize("limit", [7, 100])
def test_writes_in_pieces(gpu, combine, limit):
    x, source = values("f2", 3, 30, 17)[:, ::-1, 1:], values("f2", 3, 5, 9, 16)
    index = rng.integers(0, 30, (5, 9))
    target, plain, array = (Placed(gpu, each) for each in (x, source, index))
    access = indices.by_arrays(target.layout, plain.layout, [array.layout], 1, False)
    write = scatter.prepare_write(gpu, target.layout, access, combine, limit)
    write(target.address, plain.address, b"", [array.address])
    assert_equal(target.get(), put(x, (slice(None), index), source, combine))


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
def test_masked_scatter(gpu, dtype):
    source = values(dtype, 200, 101).T
    for x in views(dtype, 150, 130):
        for mask in (rng.random((150, 131))[:, 1:] < 0.7, rng.random(130) < 0.1):
            wanted, picked = x.copy(), np.broadcast_to(mask, x.shape)
            wanted[picked] = source.flat[: picked.sum()]
            assert_equal(run(gpu, rows.masked_scatter, x, source, mask, in_place=True), wanted)
    assert_equal(run(gpu, rows.masked_scatter, x, source[0, :3], mask, in_place=True), x)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "float64"])
@pytest.mark.parametrize("combine", ["replace", "add"])
def test_writes_that_meet_only_within_lines(gpu, dtype, combine):
    x, source = values(dtype, 40, 21).T[:, ::-1], values(dtype, 21, 301)
    index, attrs = rng.integers(0, 40, (21, 301)), {"combine": combine, "dim": 1, "in_place": True}
    got = run(gpu, rows.scatter, x, source, index, **attrs)
    assert_equal(got, put(x, (np.arange(21)[:, None], index), source, combine))
    got = run(gpu, rows.index_put, x, source, index[0], from_end=False, **attrs)
    assert_equal(got, put(x, (slice(None), index[0]), source, combine))


@pytest.mark.parametrize(("lines", "length"), [(70, 2), (70, 7), (9, 50), (1024, 1100)])
def test_lines_of_every_length_are_summed_by_a_team_that_suits(gpu, lines, length):
    x, source = values("f2", lines, length), values("f2", lines, length)
    index, attrs = rng.integers(0, length, length), {"combine": "add", "dim": 1, "from_end": False}
    got = run(gpu, rows.index_put, x, source, index, **attrs)
    assert_equal(got, put(x, (slice(None), index), source, "add"))


def skewed(size, count):
    """Indices of which two are so common that their lists overflow, and one just does not."""
    index = rng.integers(3, size, count)
    index[: 32 + 33 + 70] = np.repeat([0, 1, 2], [32, 33, 70])
    return rng.permutation(index)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.slow
def test_slices_are_summed_from_lists(gpu, dtype, dim):
    index, attrs = skewed(90, 601), {"combine": "add", "dim": dim, "from_end": True}
    index[::2] -= 90
    key = (*[slice(None)] * dim, index)
    for width in (9, 72, 131):
        shapes = [(width, size) if dim else (size, width) for size in (90, 601)]
        targets, sources = (list(views(dtype, *shape)) for shape in shapes)
        for x, source in [*zip(targets, sources, strict=True), (targets[0], sources[2])]:
            got = run(gpu, rows.index_put, x, source, index, in_place=True, **attrs)
            assert_equal(got, put(x, key, source, "add"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
def test_lists_of_slices_with_several_axes(gpu, dtype):
    x, source = values(dtype, 5, 40, 12), values(dtype, 12, 200, 5).T
    index, attrs = skewed(40, 200).astype("u1"), {"combine": "add", "dim": 1, "from_end": False}
    got = run(gpu, rows.index_put, x, source, index, **attrs)
    assert_equal(got, put(x, (slice(None), index), source, "add"))


def test_a_list_and_its_overflow_are_rounded_once(gpu):
    x, source = np.full((100, 40), 256, dtypes.bfloat16), np.ones((1002, 40), dtypes.bfloat16)
    index, attrs = np.repeat([1, 2], [2, 1000]), {"combine": "add", "dim": 0, "from_end": False}
    got = run(gpu, rows.index_put, x, source, index, **attrs)
    assert (got[:4].T == [256, 258, 1256, 256]).all()


def test_a_bad_index_joins_no_list(gpu):
    x, source = values("f2", 9, 40), values("f2", 6, 40)
    index, attrs = np.array([1, 2**40, -(2**62), 9, -1, 1]), {"dim": 0, "from_end": False}
    got = run(gpu, rows.index_put, x, source, index, combine="add", **attrs)
    assert_equal(got, put(x, index[::5], source[::5], "add"))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("shape", [(611, 1003), (6007, 101), (90_001, 3)])
@pytest.mark.slow
def test_large_reads_share_indices_among_elements(gpu, dtype, shape):
    for x in views(dtype, *shape):
        for dim, size in enumerate(shape):
            index = rng.integers(0, size, size)
            wanted = x.take(index, dim)
            index[1], wanted.swapaxes(0, dim)[1] = size, 0
            assert_equal(run(gpu, rows.index_select, x, index, dim=dim), wanted)


def test_large_reads_with_several_arrays(gpu):
    x = values("f2", 70, 9, 8, 131)
    i, j = rng.integers(-9, 9, (5, 1)).astype("i1"), rng.integers(0, 8, 7).astype("u8")
    for view in (x, np.asfortranarray(x)):
        assert_equal(run(gpu, rows.index, view, i, j, dim=1), x[:, i, j])
