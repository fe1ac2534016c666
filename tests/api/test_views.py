import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import teletensor as tt
from tests.support.arrays import assert_same
from tests.support.properties import seeded

pytestmark = pytest.mark.usefixtures("cluster")


def draw_shape_of(draw, count):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, count + 1) if count % n == 0])))
        count //= shape[-1]
    return (*shape, count)


def draw_view(draw, x, array):
    kind = draw(st.sampled_from(["index", "permute", "view"]))
    if kind == "permute":
        dims = draw(st.permutations(range(array.ndim)))
        return x.permute(dims), array.transpose(dims)
    if kind == "index" or array.size == 0:
        key = draw(npst.basic_indices(array.shape, allow_newaxis=True))
        picked = array[key]
        if not isinstance(picked, np.ndarray):
            picked = array[(*np.index_exp[key], ...)]
        return x[key], picked
    shape = draw_shape_of(draw, array.size)
    assert_same(x.reshape(shape), array.reshape(shape))
    if np.shares_memory(array, array.reshape(shape)):
        return x.view(shape), array.reshape(shape)
    with pytest.raises(ValueError, match="use reshape"):
        x.view(shape)
    return x, array


@seeded
@given(shape=npst.array_shapes(min_dims=0, max_dims=4, max_side=4), data=st.data())
def test_any_chain_of_views_reads_and_writes_what_numpy_would(shape, data):
    base_array = np.arange(math.prod(shape)).reshape(shape)
    base = tt.tensor(base_array)
    x, array = base, base_array
    for _ in range(data.draw(st.integers(1, 4))):
        x, array = draw_view(data.draw, x, array)
        assert_same(x, array)
        assert x.is_contiguous() == array.flags.c_contiguous
    x += 1000
    array += 1000
    assert_same(base, base_array)


def test_named_views_alias_and_send_nothing(cluster):
    array = np.arange(24).reshape(2, 1, 3, 4)
    x = tt.tensor(array)
    before = cluster.stats().round_trips
    pairs = [
        (x.narrow(-1, -3, 2), array[..., 1:3]),
        (x.select(2, -1), array[:, :, -1]),
        (x.transpose(0, -1), array.swapaxes(0, -1)),
        (x.mT, array.mT),
        (x.squeeze(), array.squeeze()),
        (x.squeeze((0, 1)), array[:, 0]),
        (x.unsqueeze(-1), array[..., None]),
        (x.flatten(1), array.reshape(2, -1)),
        (x[0, 0].t(), array[0, 0].T),
        (x.movedim(0, -1), np.moveaxis(array, 0, -1)),
        (x.diagonal(1, 2, 3), array.diagonal(1, 2, 3)),
        (x.unfold(3, 2, 2), array.reshape(2, 1, 3, 2, 2)),
        (x.split(3, -1)[1], array[..., 3:]),
        (x.chunk(2, 2)[1], array[:, :, 2:]),
        (x.unbind()[1], array[1]),
        (x[1].as_strided((2, 2), (1, 4)), array[1, 0, :2, :2].T),
        (x[1].as_strided((3,), (-1,), 2), array[0, 0, 0, 2::-1]),
        (x.view(-1, 4), array.reshape(-1, 4)),
        (x.expand(5, -1, 6, 3, 4), np.broadcast_to(array, (5, 2, 6, 3, 4))),
    ]
    assert cluster.stats().round_trips == before
    x *= 2
    array *= 2
    for view, expected in pairs:
        assert_same(view, expected)


@pytest.mark.parametrize(
    ("error", "attempt"),
    [
        (IndexError, lambda x: x[2]),
        (IndexError, lambda x: x[0, 0, 0]),
        (IndexError, lambda x: x[..., ...]),
        (ValueError, lambda x: x[::0]),
        (IndexError, lambda x: x.select(1, 3)),
        (ValueError, lambda x: x.narrow(1, 2, 2)),
        (IndexError, lambda x: x.transpose(0, 2)),
        (ValueError, lambda x: x.permute(0, 0)),
        (ValueError, lambda x: x.view(4, -1)),
        (ValueError, lambda x: x.reshape(-1, -1)),
        (ValueError, lambda x: x.reshape(-2, -3)),
        (ValueError, lambda x: x.expand(4, 3)),
        (ValueError, lambda x: x.expand(-1, 2, 3)),
        (IndexError, lambda x: x.unsqueeze(3)),
        (ValueError, lambda x: x.as_strided((7,), (1,))),
        (ValueError, lambda x: x.as_strided((2,), (-1,))),
        (ValueError, lambda x: x.as_strided((2,), (1, 1))),
        (ValueError, lambda x: x.as_strided((0,), (1,), -1)),
        (TypeError, lambda x: x.set_(x.long())),
        (TypeError, lambda x: x.set_(x, 1)),
        (ValueError, lambda x: x.set_(x, -1, (2,))),
    ],
)
def test_bad_views_name_the_shape(error, attempt):
    with pytest.raises(error, match=r"\(2, 3\)"):
        attempt(tt.zeros(2, 3))


def test_assignment_takes_numbers_lists_arrays_and_tensors():
    x = tt.zeros(4, 3, dtype=tt.int32)
    x[0] = 1.9
    x[1] = [1, 2, 3]
    x[2, ::-1] = np.array([[4.0, 5.0, 6.0]])
    x[3, 1:] = tt.tensor(7)
    x[3] += 1
    assert x.tolist() == [[1, 1, 1], [1, 2, 3], [6, 5, 4], [1, 8, 8]]
    with pytest.raises(ValueError, match="does not fit int32"):
        x[0] = 2**31
    with pytest.raises(ValueError, match="broadcast"):
        x[0] = [1, 2]


@pytest.mark.parametrize("size", [2, 100, 700])
def test_an_input_that_overlaps_its_output_is_as_if_copied_first(size):
    array = np.arange(1, size * size + 1).reshape(size, size)
    x = tt.tensor(array)
    x += x.T
    assert_same(x, array + array.T)
    flat = tt.arange(size * size)
    flat[1:] = flat[:-1]
    assert_same(flat, np.r_[0, np.arange(size * size - 1)])


def test_writing_through_overlapping_elements_is_refused():
    for x in (tt.zeros(3).expand(2, 3), tt.zeros(9).resize_(3, 3, strides=(1, 1))):
        for write in (lambda x: x.add_(1), lambda x: x.fill_(1), lambda x: x.copy_(np.ones(3))):
            with pytest.raises(ValueError, match="overlap"):
                write(x)
    interleaved = tt.zeros(8).resize_(2, 3, strides=(3, 2))
    assert interleaved.add_(1).tolist() == [[1, 1, 1], [1, 1, 1]]


def test_clone_copies_and_contiguous_only_when_it_must():
    x = tt.arange(6).view(2, 3)
    copy, packed = x.clone(), x.T.contiguous()
    assert x.contiguous() is x
    x.fill_(0)
    assert (copy.sum().item(), packed.stride(), packed[2].tolist()) == (15, (2, 1), [2, 5])


def test_rearranging_copies_even_when_nothing_moves():
    x = tt.ones(1, 1)
    copies = [x.flip(0), x.roll(0), x.repeat(1, 1), x.tril(), x.diag(), x[0].diag(), tt.stack([x])]
    x.zero_()
    assert [each.item() for each in copies] == [1] * len(copies)


def test_flip_takes_its_dims_in_any_of_three_ways():
    x = tt.arange(4).view(2, 2)
    for flipped in (x.flip(0, 1), x.flip([0, 1]), tt.flip(x, dims=(0, 1))):
        assert flipped.tolist() == [[3, 2], [1, 0]]


def test_the_parts_of_a_complex_tensor_are_writable_views():
    z = tt.zeros(2, 3, dtype=tt.complex64)
    z.T[1:].real += 1
    z[1].imag = [1, 2, 3]
    assert z.tolist() == [[0, 1, 1], [1j, 1 + 2j, 1 + 3j]]
    assert_same(z.mH, z.numpy().conj().T)


def test_views_in_place_change_only_that_tensor():
    base = tt.arange(6).view(2, 3)
    x = base[:]
    assert x.t_().unsqueeze_(0).transpose_(0, 2).squeeze_() is x
    assert (x.shape, x.as_strided_((2,), (5,)).tolist(), base.shape) == ((2, 3), [0, 5], (2, 3))


def test_set_shares_a_storage_and_grows_it():
    source, x = tt.arange(6.0), tt.empty(0)
    assert x.set_(source[::2]) is x
    assert x.add_(10).stride() == (2,)
    assert x.set_(source[1:], 1, (2, 2), (1, 2)).tolist() == [[12, 14], [3, 5]]
    assert x.set_(source, 4, (2, 2)).tolist() == [[14, 5], [0, 0]]
    x.fill_(-1)
    assert x.set_().resize_(2).fill_(9).tolist() == [9, 9]
    assert source.tolist() == [10, 1, 12, 3, -1, -1]


def test_new_tensors_follow_their_model():
    x = tt.ones(2, dtype=tt.int16)
    made = [
        x.new_empty(3),
        x.new_zeros(3),
        x.new_ones(3),
        x.new_full((3,), 2),
        x.new_tensor([3] * 3),
    ]
    assert_same(tt.stack(made), np.int16([[0], [0], [1], [2], [3]]).repeat(3, 1))
    assert tt.empty_strided((2, 3), (1, 4)).stride() == (1, 4)
