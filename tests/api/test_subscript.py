"""Reading and assigning with masks and arrays of integers."""

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import LAYOUTS, Maker, assert_same, place

SHAPE = (3, 4, 5, 2)
ALL = slice(None)


def mask(*shape):
    return np.random.default_rng(1).random(shape) < 0.6


# NumPy and PyTorch agree on all of these. None names an element twice.
KEYS = [
    (np.array([2, 0]),),
    (np.array([[2], [-3]], np.int8), np.array([3, 0, 1], np.uint16)),
    (ALL, np.array([-1, 0]), np.array([1, 4])),
    (np.array([0, 2]), ALL, np.array([[1], [4]])),
    (ALL, np.array([3, 1]), ALL, np.array([1, 0])),
    (ALL, np.array([3, 1]), None, np.array([1, 0])),
    (None, slice(1, None), ..., np.array([1])),
    (1, np.array([3, 0]), slice(1, 4, 2), None),
    (ALL, np.array(2), np.array([4, 0])),
    (..., np.array(-1)),
    (np.array([], np.int64),),
    (slice(0, 0), np.array([1])),
    (mask(*SHAPE),),
    (mask(3),),
    (np.zeros(3, bool),),
    (ALL, mask(4, 5)),
    (..., mask(2), None),
    (2, mask(4, 5, 2)),
    (np.array([True, False, True]), ALL, np.array([4, 1])),
    (np.array([[0], [2]]), mask(4, 5)),
    (np.array(True),),
    (np.array(False),),
    (ALL, np.array(True), np.array([3, 0])),
    (np.array(True), ALL, np.array([3, 0])),
]
FORMS = {"tensor": tt.tensor, "array": np.asarray, "list": np.ndarray.tolist}


def spelt(key, form):
    return tuple(form(item) if isinstance(item, np.ndarray) else item for item in key)


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_keys_read_and_assign_as_in_numpy(form, layout, cluster):
    array = numbered(*SHAPE)
    for key in KEYS:
        x, ours = place(array, layout), spelt(key, FORMS[form])
        assert_same(x[ours], array[key])
        wanted = array.copy()
        for value in (-1, -array[key], np.int8([7])):
            wanted[key] = value
            x[ours] = tt.tensor(value) if form == "tensor" and np.ndim(value) else value
            assert_same(x, wanted)
        wanted[key] += 1
        x[ours] += 1
        assert_same(x, wanted)


def test_random_keys_agree_with_pytorch(cluster):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    items = [0, -1, ALL, slice(1, 3), None, ..., True, np.array(1), np.array(True), mask(3, 3)]
    items += [np.array([2, 0]), np.array([[1], [-1]]), np.array([True, False, True])]
    array, compared = numbered(3, 3, 3, 3), 0
    for _ in range(400):
        key = [items[at] for at in rng.integers(len(items), size=rng.integers(1, 5))]
        if sum(item is ... for item in key) > 1:
            continue
        theirs, their_key = torch.tensor(array), spelt(key, torch.tensor)
        x, our_key = tt.tensor(array), spelt(key, tt.tensor)
        try:
            wanted = theirs[their_key].clone()
        except IndexError:
            with pytest.raises(IndexError):
                x[our_key]
            continue
        assert_same(x[our_key], wanted.numpy())
        theirs[their_key], x[our_key] = -wanted, -wanted.numpy()
        assert_same(x, theirs.numpy())
        compared += 1
    assert compared > 200


def test_an_integer_does_not_part_two_arrays_or_move_one(cluster):
    array = numbered(*SHAPE)
    for one in (1, np.int64(1), tt.tensor(1)):
        assert_same(tt.tensor(array)[one, :, [4, 0]], array[1][:, [4, 0]])
        assert_same(tt.tensor(array)[:, [3, 0], one, [1, 0]], array[:, :, 1][:, [3, 0], [1, 0]])


def test_rank_0_takes_a_mask_of_rank_0(cluster):
    x = tt.tensor(5)
    assert (x[x > 0].tolist(), x[False].tolist()) == ([5], [])
    x[x > 0] = 7
    assert x.item() == 7


def test_a_read_is_a_copy(cluster):
    x = tt.arange(3)
    x[[0, 1]].zero_()
    x[x > 0].zero_()
    assert x.tolist() == [0, 1, 2]


def test_only_a_size_that_depends_on_the_data_waits(cluster):
    x, index, rows = tt.zeros(3, 4), tt.tensor([2, 0]), tt.tensor([True, False, True])
    before = cluster.stats().round_trips
    x[x == 0] = 1
    x[rows] = tt.tensor(2)
    x[..., [True, False, False, True]] *= 2
    x[index, index] += x[index[0], 1]
    assert cluster.stats().round_trips == before
    assert x[x > 3].shape == (5,)
    assert cluster.stats().round_trips == before + 1
    assert x.tolist() == [[6, 2, 2, 4], [2, 1, 1, 2], [4, 2, 4, 4]]


def test_a_source_or_an_index_may_overlap_the_target(cluster):
    x = tt.arange(1000)
    x[np.arange(999, -1, -1)] = x
    assert x.tolist() == list(range(999, -1, -1))
    x[x] = tt.arange(1000) * 2
    assert x.tolist() == list(range(1998, -1, -2))
    with pytest.raises(ValueError, match="overlap"):
        tt.zeros(1).expand(3)[[0]] = 1


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_the_last_of_many_writes_wins_and_every_one_is_summed(dtype, cluster):
    make = Maker(dtype)
    index, values = make(5000, low=0, high=6, dtype=np.int64), make(5000, 2, dtype=np.int8)
    source = values.astype(dtype)
    x = tt.zeros(8, 2, dtype=dtype)
    x[place(index, "flipped")] = place(source, "transposed")
    wanted = np.zeros((8, 2), dtype)
    for row in range(7):
        wanted[row] = source[np.flatnonzero(index == row)[-1]]
    assert_same(x, wanted)

    # Running totals in half precision would round, and narrow integers wrap round.
    terms = np.abs(values)
    totals = np.stack([terms[index == row].sum(0) for row in range(8)])
    for rows in (8, 9000):  # Fewer than the writes, and more.
        x = tt.zeros(rows, 2, dtype=dtype).index_add_(0, index, terms.astype(dtype))
        assert_same(x[:8], totals.astype(dtype))


@pytest.mark.parametrize(
    ("error", "key"),
    [
        (IndexError, [3]),
        (IndexError, (ALL, np.array([0, -5]))),
        (IndexError, np.array([2**63], np.uint64)),
        (IndexError, ([0, 1], [0, 1, 2])),
        (IndexError, [True, False]),
        (IndexError, (..., ...)),
        (IndexError, (np.ones((3, 4), bool), 0)),
        (TypeError, [0.0]),
        (TypeError, 1.0),
        (TypeError, "row"),
    ],
)
def test_a_bad_key_raises_at_the_call(error, key, cluster):
    x = tt.zeros(3, 4)
    with pytest.raises(error, match=r"^getitem: .*\(3, 4\)"):
        x[key]
    with pytest.raises(error, match=r"^setitem: "):
        x[key] = 1
    assert not x.any()


def test_a_value_must_fit_its_place(cluster):
    x = tt.zeros(3, 4)
    x[[0, 1]] = tt.ones(1, 1, 2, 4)
    assert x.sum(1).tolist() == [4, 4, 0]
    for key in ([0, 1], x == 0):
        with pytest.raises(ValueError, match="broadcast"):
            x[key] = tt.ones(3)


READS = [
    lambda x, index: x[index],
    lambda x, index: x.gather(0, index),
    lambda x, index: x.index_select(0, index),
    lambda x, index: x.take(index),
    lambda x, index: x.take_along_dim(index, 0),
    lambda x, index: x.scatter(0, index, 1),
]
WRITES = [
    lambda x, index: x.__setitem__(index, 1),
    lambda x, index: x.index_add_(0, index, tt.ones(2)),
    lambda x, index: x.index_copy_(0, index, tt.ones(2)),
    lambda x, index: x.index_fill_(0, index, 1),
    lambda x, index: x.scatter_(0, index, 1),
    lambda x, index: x.scatter_add_(0, index, tt.ones(2)),
]


@pytest.mark.parametrize("bad", [np.int64(3), np.int64(-4), np.uint64(2**64 - 1)], ids=str)
def test_an_index_that_only_the_worker_sees_raises_at_the_next_read(bad, cluster):
    x, index = tt.zeros(3), tt.tensor(np.array([0, bad], bad.dtype))
    for op in READS + WRITES:
        result = op(x, index)
        with pytest.raises(IndexError, match=f"index {bad} is out of range") as caught:
            (result if op in READS else x).numpy()
        assert isinstance(caught.value, tt.RemoteError)
        assert x.tolist() == [0, 0, 0]


def test_masked_scatter_writes_nothing_from_too_short_a_source(cluster):
    x = tt.zeros(3).masked_scatter_([True, False, True], tt.ones(1))
    with pytest.raises(ValueError, match="picks 2 elements") as caught:
        x.numpy()
    assert isinstance(caught.value, tt.RemoteError)
    assert x.tolist() == [0, 0, 0]
