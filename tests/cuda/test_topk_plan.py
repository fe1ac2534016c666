"""The launch plan of topk. Values stay right under many wrong plans, so it is tested itself."""

import itertools
import math

import numpy as np
import pytest

from teletensor_worker.backends.cuda import topk_plan as plans

H100 = plans.Device(multiprocessors=132, max_shared_bytes=227 * 1024)
T4 = plans.Device(multiprocessors=40, max_shared_bytes=64 * 1024)


def plan_of(x, k, dim):
    return plans.plan_topk(x.shape, x.strides, x.itemsize, True, k, dim, H100)


def plan_contiguous(shape, k, dim=1, itemsize=4, aligned=True, device=H100):
    strides = tuple(itemsize * math.prod(shape[d + 1 :]) for d in range(len(shape)))
    return plans.plan_topk(shape, strides, itemsize, aligned, k, dim, device)


def offsets(layout):
    """Where each element of each slice is, as the kernels work it out."""
    starts = [
        sum(i * stride for i, (_, stride) in zip(reversed(place), layout.dims, strict=True))
        for place in itertools.product(*(range(size) for size, _ in reversed(layout.dims)))
    ]
    return np.add.outer(starts, np.arange(layout.length) * layout.step)


def levels(selection):
    while selection:
        yield selection
        selection = selection.pruning and selection.pruning.chunks


def method(selection):
    if selection is None:
        return None
    if isinstance(selection, plans.Batches):
        return "copied"
    return "pruned" if selection.pruning else "grid" if selection.parts.number > 1 else "block"


def test_slices_are_counted_after_merging():
    plan = plan_of(np.empty((5, 3, 4)), k=2, dim=0)
    assert plan.slices == 12
    assert plan.source == plans.Layout(length=5, step=12, dims=((12, 1),))


def test_dim_itself_is_never_merged():
    plan = plan_of(np.empty((5, 3, 4)), k=2, dim=1)
    assert plan.source == plans.Layout(length=3, step=4, dims=((4, 1), (5, 12)))
    assert plan.target == plans.Layout(length=2, step=4, dims=((4, 1), (5, 8)))


def test_operands_are_merged_separately():
    sliced = plan_of(np.empty((5, 3, 4))[:, :, :3], k=2, dim=0)
    assert (sliced.source.dims, sliced.target.dims) == (((3, 1), (3, 4)), ((9, 1),))
    transposed = plan_of(np.empty((5, 3, 4)).swapaxes(1, 2), k=2, dim=0)
    assert (transposed.source.dims, transposed.target.dims) == (((12, 1),), ((4, 3), (3, 1)))


VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, ::2, ..., :3],
    "reversed": lambda x: x[::-1, ..., ::-1],
    "expanded": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(5, 3, 4), (3, 4, 1, 5), (2, 3, 4, 5)])
def test_each_slice_is_visited_once_and_meets_its_result(shape, view):
    x = VIEWS[view](np.arange(math.prod(shape)).reshape(shape))  # Each element is its own offset.
    for dim, length in enumerate(x.shape):
        plan = plan_of(x, length, dim)
        assert plan.slices == plan.target.slices == x.size // length
        source, target = offsets(plan.source), offsets(plan.target)
        assert sorted(target.ravel()) == list(range(x.size))
        np.testing.assert_array_equal(x.ravel()[target], x.flat[0] + source)


@pytest.mark.parametrize(
    ("shape", "k", "dim", "selection", "sort"),
    [
        ((2**20, 128), 8, 1, None, plans.Tournament),
        ((9, 512), 32, 1, None, plans.Tournament),
        ((9, 513), 32, 1, None, plans.Shortlist),
        ((132, 128_256), 128, 1, None, plans.Shortlist),
        ((132, 128_256), 129, 1, "pruned", plans.Counting),
        ((133, 513), 32, 1, "block", plans.Counting),
        ((9, 512), 256, 1, "block", plans.Counting),
        ((9, 512), 257, 1, "block", plans.TileSort),
        ((2**20, 48), 48, 1, None, plans.Counting),
        ((2**20, 513), 49, 1, "block", plans.Tournament),
        ((4096, 256), 64, 1, None, plans.Tournament),
        ((9, 512), 512, 1, None, plans.TileSort),
        ((16384, 8192), 10, 0, "pruned", plans.Counting),
        ((64, 2**21), 2048, 1, "pruned", plans.TileSort),
        ((1, 2**15), 8192, 1, "block", plans.TileSort),
        ((1, 2**15 + 1), 8192, 1, "grid", plans.TileSort),
        ((1000, 2**20), 2 * 8192, 1, "pruned", plans.TileSort),
        ((1000, 2**20), 2 * 8192 + 1, 1, "pruned", plans.GridSort),
        ((1000, 2**20), 2**17, 1, "block", plans.GridSort),
        ((2**20, 1000), 2**17, 0, "copied", plans.GridSort),
        ((2**26, 2), 2**25, 0, "grid", plans.GridSort),
        ((1, 2**22), 2**22, 1, None, plans.GridSort),
    ],
)
def test_methods(shape, k, dim, selection, sort):
    plan = plan_contiguous(shape, k, dim)
    assert (method(plan.selection), type(plan.sort)) == (selection, sort)


def test_indices_widen_with_the_slice_not_with_the_tensor():
    assert plan_contiguous((2**10, 2**31), k=1).index_bytes == 4
    assert plan_contiguous((1, 2**31 + 1), k=1).index_bytes == 8


@pytest.mark.parametrize("device", [H100, T4])
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_plans_cover_their_input_within_the_limits(device, itemsize):
    lengths = [513, 1024, 4099, 2**15 + 1, 1_000_003, 2**28, 2**33 + 1]
    for length, slices, dim in itertools.product(lengths, [1, 7, 300, 2**16], [0, 1]):
        for k in {1, 128, 129, length // 100, length // 32, length // 2, length}:
            shape = (slices, length) if dim else (length, slices)
            plan = plan_contiguous(shape, k, dim, itemsize, False, device)
            batches, scratch = [plan.selection] if plan.selection else [], 0
            if isinstance(plan.selection, plans.Batches):
                batches = plan.selection.selections
                scratch = plan.selection.pitch * max(each.source.slices for each in batches)
            selects = k < length and not isinstance(plan.sort, plans.Shortlist)
            assert sum(each.source.slices for each in batches) == (slices if selects else 0)
            for selection in itertools.chain(*map(levels, batches)):
                assert selection.threads <= plans.MAX_THREADS
                assert selection.positions >= k
                number, part_length = selection.parts
                assert (number - 1) * part_length < selection.positions <= number * part_length
                assert part_length <= 2**31
                if selection.pruning:
                    chunks = selection.pruning.chunks.source.length
                    assert k < chunks
                    assert chunks << selection.pruning.chunk_shift >= selection.source.length
                    scratch += slices * chunks
            assert scratch <= slices * length // 4 + plans.COPY_SPARE_BYTES // itemsize
            if not isinstance(plan.sort, plans.Tournament | plans.Counting):
                assert plan.sort.shared_bytes + 4096 <= device.max_shared_bytes
            if isinstance(plan.sort, plans.Shortlist):
                pruning, most = plan.sort.pruning, length
                if pruning:
                    most = max(pruning.chunks.source.length, k << pruning.chunk_shift)
                assert most <= plan.sort.threads * plans.SHORTLIST_ITEMS
                assert 2 * k <= plan.sort.threads >> plan.sort.team_shift <= plans.SHORTLIST_GROUPS
                assert plan.sort.team_shift <= 5
            if isinstance(plan.sort, plans.TileSort):
                tile = plan.sort.threads * plans.SORT_ITEMS
                assert (plan.sort.tiles - 1) * tile < k <= plan.sort.tiles * tile
