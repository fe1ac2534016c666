"""Both passes of attention. On a GPU the sizes reach each of its ways of running."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.nn._attention import Attention, dropout_seeds
from teletensor.nn.functional import scaled_dot_product_attention
from teletensor_protocol import dtypes
from tests.nn import attending
from tests.support.arrays import Maker, assert_same, place, wide

ROWS = {"attention", "attention_backward"}

# Batch, heads of queries and of keys, queries, keys, and the widths of keys and of values.
SIZES = [
    (2, 4, 2, 1, 37, 64, 64),
    (1, 2, 2, 3, 1500, 32, 16),
    (2, 3, 1, 70, 65, 5, 7),
    (1, 1, 1, 9, 4, 150, 140),
    (1, 6, 2, 23, 50, 128, 72),
    pytest.param((2, 8, 2, 500, 555, 64, 64), marks=pytest.mark.slow),
]


def operands(sizes, dtype):
    batch, heads, shared, queries, keys, width, value_width = sizes
    shapes = [
        (batch, heads, queries, width),
        (batch, shared, keys, width),
        (batch, shared, keys, value_width),
        (batch, heads, queries, value_width),
    ]
    make = Maker(dtype)
    return [make(*shape, low=-1, high=1) for shape in shapes]


def holey_mask(sizes, dtype):
    """Hides a third of the keys, and all of them from one query."""
    mask = Maker(dtype)(sizes[0], 1, *sizes[3:5], low=-1, high=2)
    mask[mask < 0] = mask[-1, :, -1] = -np.inf
    return mask


def check_passes(passes, grad, wanted):
    out, totals = passes.forward(logsumexp=True)
    results = [out, totals, *passes.backward(grad, out, totals)]
    for result, expected in zip(results, wanted, strict=True):
        dtype = out.dtype  # The logsumexp is wider, but no more exact than the scores.
        assert_same(
            result.to(dtype),
            expected.astype(dtype),
            ulps=8,
            scale=max(abs(expected[expected > -np.inf]).max(), 1),
        )


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("dtype", dtypes.FLOATING, ids=str)
def test_both_passes(sizes, dtype, cluster):
    *arrays, grad = operands(sizes, dtype)
    mask = holey_mask(sizes, dtype)
    for layout, scoring in [
        ("contiguous", {}),
        ("flipped", {"causal": True, "scale": 0.3}),
        ("contiguous", {"mask": mask}),
        ("sliced", {"mask": mask[:1, :, :1], "causal": True}),
    ]:
        options = {k: place(v, layout) if k == "mask" else v for k, v in scoring.items()}
        passes = Attention(*(place(x, layout) for x in arrays), **options)
        check_passes(passes, place(grad, layout), attending.both_passes(*arrays, grad, **scoring))


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16], ids=str)
def test_both_passes_drop_the_same_weights(dtype, cluster):
    query, key, value, grad = operands((2, 2, 1, 96, 64, 16, 64), dtype)
    tt.manual_seed(0)
    passes = Attention(*map(tt.tensor, (query, key, value)), dropout=0.25)
    passes = passes._replace(seeds=dropout_seeds(passes.query))
    identity = tt.eye(64, dtype=dtype).repeat(2, 1, 1, 1)
    kept = wide(passes._replace(value=identity).forward(logsumexp=True)[0].numpy()) != 0
    assert 0.73 < kept.mean() < 0.77
    assert (kept[0] != kept[1]).any()
    wanted = attending.both_passes(query, key, value, grad, kept / 0.75)
    check_passes(passes, tt.tensor(grad), wanted)


def test_dropout_is_new_on_each_call_and_a_seed_repeats_it(cluster):
    x = tt.randn(2, 2, 8, 8)
    results = []
    for _ in range(2):
        tt.manual_seed(1)
        results += [scaled_dot_product_attention(x, x, x, dropout_p=0.5) for _ in range(2)]
    assert tt.equal(results[0], results[2])
    assert not tt.equal(results[0], results[1])
    assert not scaled_dot_product_attention(x, x, x, dropout_p=1).any()


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4), (5, 4), (5, 2)],
        [(2, 3, 4), (5, 4), (1, 5, 2)],
        [(2, 1, 2, 3, 4), (3, 1, 5, 4), (2, 5, 2)],
        [(2, 3, 4), (2, 0, 4), (2, 0, 2)],
        [(0, 2, 3, 4), (0, 2, 5, 4), (0, 2, 5, 2)],
    ],
    ids=str,
)
def test_leading_dimensions_broadcast(shapes, cluster):
    query, key, value = (Maker(dtypes.float64)(*shape, low=-1, high=1) for shape in shapes)
    seen = np.tri(3, key.shape[-2], 1, dtype=bool)
    weights = np.exp(query @ key.mT / 2) * seen
    result = scaled_dot_product_attention(*map(tt.tensor, (query, key, value, seen)))
    assert_same(result, weights / weights.sum(-1, keepdims=True) @ value, ulps=8, scale=1)


def test_heads_are_shared_only_on_request(cluster):
    query, key, value = tt.randn(1, 6, 3, 4), tt.randn(1, 2, 5, 4), tt.randn(1, 3, 5, 4)
    with pytest.raises(ValueError, match="do not broadcast"):
        scaled_dot_product_attention(query, key, value)
    wanted = attending.weights(query.numpy(), key.numpy())[0] @ value.numpy().repeat(2, 1)
    result = scaled_dot_product_attention(query, key, value, enable_gqa=True)
    assert_same(result, wanted.astype(np.float32), ulps=8, scale=1)


@pytest.mark.gpu
def test_growing_lengths_share_plans(cluster):
    """After a layer's first few lengths, cuDNN is given padded copies."""
    for length in range(600, 605):
        *arrays, grad = operands((1, 16, 4, length, length, 64, 64), dtypes.bfloat16)
        passes = Attention(*map(tt.tensor, arrays), causal=True)
        check_passes(passes, tt.tensor(grad), attending.both_passes(*arrays, grad, causal=True))


@pytest.mark.gpu
def test_both_passes_of_cudnn_drop_the_same_weights(cluster):
    """The result is linear in the values, so its gradient must give the same inner product."""
    query, key, value, _ = map(tt.tensor, operands((4, 8, 2, 300, 200, 64, 64), dtypes.float16))
    passes = Attention(query, key, value, dropout=0.5, seeds=dropout_seeds(query))
    out, totals = passes.forward(logsumexp=True)
    to_value = passes.backward(out, out, totals)[2]
    assert (to_value.float() * value).sum().item() == pytest.approx(
        (out.float() * out).sum().item(), 0.01
    )
