"""Sparse COO tensors. Their arithmetic is also checked, in every dtype, with the op table."""

import copy

import numpy as np
import pytest
import scipy.sparse

import teletensor as tt
from tests.support.arrays import assert_same

DENSE = np.float32([[0, 0, 1], [5, 0, 0]])


def matrix():
    return tt.sparse_coo_tensor([[1, 0, 1], [0, 2, 0]], [2.0, 1, 3], (2, 3))


def hybrid():
    return tt.sparse_coo_tensor([[2, 0]], [[1, 2], [3, 4]], (3, 2))


def assert_sparse(x, dense):
    assert x.is_sparse
    assert_same(x.to_dense(), dense, ulps=2)


def test_what_it_knows_without_waiting(cluster):
    before = cluster.stats().round_trips
    x, y = matrix(), hybrid()
    assert (x.shape, x.dtype, x.nnz, x.sparse_dim(), x.dense_dim()) == ((2, 3), tt.float32, 3, 2, 0)
    assert (y.shape, y.dtype, y.nnz, y.sparse_dim(), y.dense_dim()) == ((3, 2), tt.int64, 2, 1, 1)
    assert (x.is_coalesced(), x.nbytes) == (False, 3 * (8 + 8 + 4))
    assert repr(x).startswith("Tensor(shape=(2, 3), sparse_dim=2, nnz=3, dtype=float32, device=")
    dense = (-x * 2).T.clone().double() @ tt.ones(2) + x.to_dense()
    assert (dense.is_sparse, dense.sparse_dim(), dense.dense_dim()) == (False, 0, 2)
    assert dense.to_dense() is dense
    assert cluster.stats().round_trips == before


def test_duplicates_are_kept_until_coalesced(cluster):
    x = matrix()
    merged = x.coalesce()
    assert (x.indices().tolist(), x.values().tolist()) == ([[1, 0, 1], [0, 2, 0]], [2, 1, 3])
    assert (merged.indices().tolist(), merged.values().tolist()) == ([[0, 1], [2, 0]], [1, 5])
    assert merged.is_coalesced() and merged.coalesce() is merged


def test_parts_are_copied_in_and_only_values_are_writable(cluster):
    indices, values = tt.tensor([[0]], tt.uint8), tt.ones(1)
    x = tt.sparse_coo_tensor(indices, values, (2,))
    others = [x.clone(), x * 1, x.T, copy.deepcopy(x), tt.tensor(x)]
    for part in (indices, values, x.indices()):
        part += 1
    x.values().mul_(7)
    assert x.indices().dtype == tt.int64
    assert x.to_dense().tolist() == [7, 0]
    assert all(other.is_sparse and other.to_dense().tolist() == [1, 0] for other in others)


def test_the_size_may_be_left_out(cluster):
    for indices in ([[4, 1]], tt.tensor([[4, 1]])):
        assert tt.sparse_coo_tensor(indices, tt.ones(2, 3)).shape == (5, 3)
    assert tt.sparse_coo_tensor([[], []], []).shape == (0, 0)


@pytest.mark.parametrize("bad", [-1, 3, 2**62])
def test_an_index_out_of_range_is_refused(cluster, bad):
    with pytest.raises(IndexError, match=f"^sparse_coo_tensor: index {bad} .* dim 1, of size 3"):
        tt.sparse_coo_tensor([[0, 0], [1, bad]], [1, 1], (9, 3))
    x = tt.sparse_coo_tensor(tt.tensor([[0, 0], [1, bad]]), [1, 1], (9, 3))
    for part in (x.to_dense(), x.values(), x @ tt.ones(3).long()):
        with pytest.raises(IndexError, match=f"index {bad} ") as caught:
            part.numpy()
        assert isinstance(caught.value, tt.RemoteError)


@pytest.mark.parametrize(
    ("error", "indices", "values", "size"),
    [
        (TypeError, [[0.0]], [1], (2,)),
        (TypeError, [[True]], [1], (2,)),
        (ValueError, [0], [1], (2,)),
        (ValueError, [[0]], 1, (2,)),
        (ValueError, [[0]], [1, 2], (2,)),
        (ValueError, [[0]], [1], (2, 2)),
        (ValueError, [[0], [0]], [1], (2,)),
        (ValueError, [[0]], [[1, 2]], (2, 3)),
        (ValueError, [[]], [], (-1,)),
        (ValueError, [[0], [0]], [1], (2**32, 2**32)),
    ],
)
def test_parts_that_do_not_fit(cluster, error, indices, values, size):
    with pytest.raises(error, match=r"^sparse_coo_tensor: "):
        tt.sparse_coo_tensor(indices, values, size)


def test_rank_0_is_an_ordinary_case(cluster):
    x = tt.sparse_coo_tensor(np.empty((0, 2), np.int64), [1.0, 2], ())
    assert (x.shape, x.sparse_dim(), x.dense_dim(), x.nnz, x.coalesce().nnz) == ((), 0, 0, 2, 1)
    assert x.sparse_resize_((), 0, 0).to_dense().item() == x.norm().item() == 3
    with pytest.raises(ValueError, match="cannot change"):
        x.sparse_resize_((1,), 1, 0)
    assert matrix().sparse_resize_and_clear_((), 0, 0).to_dense().item() == 0


def test_growing_keeps_every_entry_and_new_cells_are_zero(cluster):
    x = tt.sparse_coo_tensor([[1, 0]], np.arange(1, 9).reshape(2, 2, 2), (2, 2, 2)).coalesce()
    wanted = np.pad(x.to_dense().numpy(), [(0, 3), (0, 1), (0, 2)])
    assert x.sparse_resize_((5, 3, 4), 1, 2) is x
    assert (x.nnz, x.is_coalesced()) == (2, True)
    assert_sparse(x, wanted)


@pytest.mark.parametrize(
    "arguments",
    [
        ((2, 2), 1, 1),
        ((3, 1), 1, 1),
        ((9, 1), 1, 1),
        ((3, 2), 2, 0),
        ((3, 2), 0, 2),
        ((3, 2, 1), 1, 2),
        ((3, 1, 2), 2, 1),
        ((), 0, 0),
    ],
)
def test_only_a_tensor_without_entries_may_shrink_or_change_its_counts(cluster, arguments):
    x = hybrid()
    with pytest.raises(ValueError, match=r"^sparse_resize_: .* while there are entries"):
        x.sparse_resize_(*arguments)
    assert x.to_dense().tolist() == [[3, 4], [0, 0], [1, 2]]
    for y in (hybrid().zero_().sparse_resize_(*arguments), x.sparse_resize_and_clear_(*arguments)):
        assert (y.shape, y.sparse_dim(), y.dense_dim(), y.nnz) == (*arguments, 0)
        assert y.indices().shape == (arguments[1], 0)
        assert_sparse(y, np.zeros(arguments[0], np.int64))


@pytest.mark.parametrize(
    "arguments", [((3, 2), 1, 0), ((3,), 2, -1), ((3, -2), 1, 1), ((3,), 0, 0)]
)
def test_the_counts_must_fit_the_size(cluster, arguments):
    for x in (hybrid(), hybrid().zero_()):
        for resize in (x.sparse_resize_, x.sparse_resize_and_clear_):
            with pytest.raises(ValueError, match=r"^sparse_resize_"):
                resize(*arguments)
        assert x.shape == (3, 2)


def test_transposing(cluster):
    array = np.arange(144, dtype=np.float32).reshape(2, 3, 4, 2, 3) % 5
    x = tt.tensor(array).to_sparse(3)
    for dims in [(0, 2), (1, 1), (-1, -2)]:
        assert_sparse(x.transpose(*dims).coalesce(), array.swapaxes(*dims))
    assert_sparse(matrix().t(), DENSE.T)
    assert matrix().coalesce().T.coalesce().indices().tolist() == [[0, 2], [1, 0]]
    with pytest.raises(ValueError, match="sparse dimension"):
        x.transpose(2, 3)


def test_duplicates_add_up_before_anything_that_is_not_linear(cluster):
    halves = tt.sparse_coo_tensor([[0, 0]], [0.5, 0.5], (1,))
    assert_sparse(halves.long(), np.int64([1]))
    assert_sparse(tt.sparse_coo_tensor([[0, 0]], [True, True], (1,)) * 2, np.int64([2]))
    assert_sparse(matrix().sqrt(), np.sqrt(DENSE))
    assert_sparse(matrix().pow(0.5), np.sqrt(DENSE))
    assert_sparse(tt.ones(2, 3).sparse_mask(matrix()), np.sign(DENSE))


def test_norms_and_sums_count_the_zeros(cluster):
    for x in (matrix(), -matrix(), hybrid().float(), matrix().zero_(), tt.ones(2).to_sparse()):
        dense = x.to_dense()
        for p in ("fro", 0, 1, 3, np.inf, -np.inf):
            assert_same(x.norm(p), dense.norm(p).numpy(), ulps=2)
        for name in ("sum", "amin", "amax", "all"):
            assert_same(getattr(x, name)(keepdim=True), getattr(dense, name)(keepdim=True).numpy())


def test_with_dense_operands(cluster):
    x, ones = matrix(), tt.ones(2, 3)
    assert_same(x - ones, DENSE - 1)
    assert_same(ones.sub(x, alpha=2), 1 - 2 * DENSE)
    assert_same(x.add(ones.double(), alpha=3), np.float64(DENSE) + 3)
    assert_sparse(np.float32([[2], [3]]) * x, DENSE * np.float32([[2], [3]]))
    assert_sparse(x / x.sum(), DENSE / 6)
    assert_same(tt.addmm(ones[0, :2], x, ones.T, beta=2, alpha=3), np.float32([[5, 5], [17, 17]]))
    assert_same(x.mv(ones[0]), DENSE.sum(1))
    for attempt in (lambda: x + ones[0], lambda: x * tt.ones(4, 2, 3), lambda: x @ ones):
        with pytest.raises(ValueError, match=r"\(2, 3\)"):
            attempt()


def test_in_place(cluster):
    x, base = matrix(), tt.ones(3, 4)
    same, values = x, x.values()
    x *= 2
    assert values.tolist() == [4, 2, 6]
    x.add_(tt.eye(2, 3).double().to_sparse(), alpha=3).pow_(2).neg_()
    x *= matrix()
    assert x is same
    assert_sparse(x, -4 * DENSE**3)
    base[:, 1:3].T.sub_(matrix())
    assert_same(base[:, 1:3].T, 1 - DENSE)
    with pytest.raises(TypeError, match="cannot be stored in int64"):
        hybrid().add_(hybrid().float())
    with pytest.raises(ValueError, match="sparse_dim"):
        matrix().add_(tt.ones(2, 3).to_sparse(1))


def test_a_failed_operand_leaves_the_target_as_it_was(cluster):
    x, dense = matrix(), tt.ones(2, 3)
    bad = tt.sparse_coo_tensor(tt.tensor([[0], [7]]), [1.0], (2, 3))
    for attempt in (x.add_, x.mul_, lambda bad: dense.add_(bad).numpy()):
        with pytest.raises(IndexError):
            attempt(bad)
    assert_same(dense + x, DENSE + 1)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x.numpy(),
        lambda x: x[0],
        lambda x: x.reshape(6),
        lambda x: x.resize_(6),
        lambda x: x.exp(),
        lambda x: x + 1,
        lambda x: 1 / x,
        lambda x: 2**x,
        lambda x: x == x,
        lambda x: x @ x.T,
        lambda x: x.sum(0),
        lambda x: x.topk(1),
        lambda x: x.fill_(1),
        lambda x: x.add_(tt.ones(2, 3)),
        lambda x: x.neg(out=tt.ones(1)),
        lambda x: tt.cat([x, x]),
        lambda x: tt.ones(2, 3).copy_(x),
        lambda x: tt.ones(2, 3).mul_(x),
        lambda x: tt.linalg.svd(x),
    ],
)
def test_what_it_lacks_suggests_to_dense(cluster, attempt):
    x = matrix()
    with pytest.raises(TypeError, match=r"to_dense\(\)"):
        attempt(x)
    assert_sparse(x, DENSE)


def test_other_refusals(cluster):
    for exponent in (0, -1):
        with pytest.raises(ValueError, match="fill in the zeros"):
            matrix() ** exponent
    with pytest.raises(TypeError, match=r"^indices: .*to_sparse\(\)"):
        tt.ones(2).indices()
    with pytest.raises(ValueError, match="no dense ones"):
        hybrid().to_scipy()


def test_printing(cluster):
    assert str(matrix()).splitlines() == [
        "sparse_coo_tensor(indices=[[1, 0, 1],",
        "                           [0, 2, 0]],",
        "                  values=[2., 1., 3.],",
        "                  size=(2, 3), nnz=3, dtype=float32)",
    ]
    long = tt.ones(10**5).to_sparse()
    before = cluster.stats().bytes_received
    assert "99999" in str(long)
    assert cluster.stats().bytes_received - before < 2000


@pytest.mark.parametrize("kind", ["coo_array", "csr_array", "csc_matrix", "dok_array"])
def test_exchange_with_scipy(cluster, kind):
    x = tt.tensor(getattr(scipy.sparse, kind)(DENSE))
    assert_sparse(x, DENSE)
    for y in (x, matrix(), matrix().bfloat16()):
        assert isinstance(y.to_scipy(), scipy.sparse.coo_array)
        assert_same(y.to_scipy().toarray(), DENSE)


def test_moving_between_workers(cluster, workers):
    x = matrix()
    with workers.start().connect() as other:
        moved = x.to(other.devices[0], tt.float64)
        assert (moved.device, moved.nnz) == (other.devices[0], 3)
        assert_sparse(moved, np.float64(DENSE))
        with pytest.raises(ValueError, match="different devices"):
            x + moved


def test_nothing_depends_on_the_dense_size(cluster):
    n = 2 * 10**9
    x = tt.sparse_coo_tensor([[n - 1, 5, n - 1], [n - 2, 0, n - 2]], [1.0, 4, 2], (n, n))
    y = (x + x.T) * x * tt.full((1, 1), 2.0) + tt.zeros_like(x)
    assert (y.indices().tolist(), y.values().tolist()) == ([[5, n - 1], [0, n - 2]], [32, 18])
    assert x.norm().item() == 5


def test_a_million_squared_with_ten_million_entries_under_a_memory_limit(backend):
    n, nnz = 10**6, 10**7
    rng = np.random.default_rng(0)
    indices, values = rng.integers(n, size=(2, nnz), dtype=np.int32), rng.random(nnz, np.float32)
    vector = rng.random(n, np.float32)
    reference = scipy.sparse.coo_array((np.float64(values), tuple(indices)), shape=(n, n))
    with tt.local(1, backend=backend, memory_limit=256 << 20):
        x = tt.sparse_coo_tensor(indices, values, (n, n))
        assert_same(x @ vector, np.float32(reference @ vector), ulps=2)
        assert_same(vector @ x, np.float32(vector @ reference), ulps=2)
        with pytest.raises(tt.OutOfMemoryError):
            x.to_dense()[0, 0].item()


def test_a_resize_that_finds_no_room_keeps_the_entries():
    x = tt.sparse_coo_tensor([[1]], [[5.0]], (2, 1))
    with pytest.raises(tt.OutOfMemoryError):
        x.sparse_resize_((2, 2**40), 1, 1)
    assert x.to_dense().tolist() == [[0], [5]]
