"""The references build the whole linear map, as a tensor with a 1 wherever a tap meets a cell."""

import functools

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, sample

# The shapes of the input and the weight, and the options of the call.
GEOMETRIES = {
    1: [((2, 4, 9), (6, 2, 3), {"stride": 2, "padding": 3, "groups": 2})],
    2: [
        ((2, 3, 6, 5), (4, 3, 3, 2), {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}),
        ((1, 3, 4, 4), (3, 1, 3, 3), {"padding": 1, "groups": 3}),
        ((0, 2, 3, 3), (2, 2, 1, 1), {}),
    ],
    3: [((1, 2, 4, 3, 5), (2, 2, 2, 1, 3), {"stride": (1, 2, 2), "padding": (1, 0, 1)})],
}


def taps(sizes, kernel, stride=1, padding=0, dilation=1):
    """Indexed by the result's cell, the kernel's and the input's; and the result's sizes."""
    each = (np.broadcast_to(x, len(sizes)) for x in (stride, padding, dilation))
    axes = []
    for size, k, s, p, d in zip(sizes, kernel, *each, strict=True):
        met = np.arange(-p, size + p - d * (k - 1), s)[:, None] + np.arange(k) * d
        axes.append((met[..., None] == np.arange(size)).astype(np.int8))
    return functools.reduce(np.kron, axes), [len(axis) for axis in axes]


def in_groups(x, groups):
    return x.reshape(len(x), groups, x.shape[1] // groups, np.prod(x.shape[2:]))


def filters(weight, groups):
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def convolve(x, weight, bias=None, groups=1, **geometry):
    meets, sizes = taps(x.shape[2:], weight.shape[2:], **geometry)
    operands = in_groups(x, groups), filters(weight, groups), meets.astype(x.dtype)
    y = np.einsum("ngci,gkcr,ori->ngko", *operands).reshape(len(x), len(weight), *sizes)
    return y if bias is None else y + bias.reshape(-1, *[1] * len(sizes))


def of_input(shape, weight, grad, groups=1, **geometry):
    meets, _ = taps(shape[2:], weight.shape[2:], **geometry)
    operands = in_groups(grad, groups), filters(weight, groups), meets.astype(grad.dtype)
    return np.einsum("ngko,gkcr,ori->ngci", *operands).reshape(shape)


def of_weight(x, shape, grad, groups=1, **geometry):
    meets, _ = taps(x.shape[2:], shape[2:], **geometry)
    operands = in_groups(grad, groups), in_groups(x, groups), meets.astype(x.dtype)
    return np.einsum("ngko,ngci,ori->gkcr", *operands).reshape(shape)


def result_shape(x, weight, options):
    return convolve(np.zeros(x), np.zeros(weight), **options).shape


def bad_forward(make):
    yield ValueError, sample(make(1, 2, 4, 4), make(2, 3, 1, 1))
    yield ValueError, sample(make(1, 2, 4, 4), make(2, 2, 5, 1))
    yield ValueError, sample(make(1, 2, 4, 4), make(3, 1, 1, 1), groups=2)
    yield ValueError, sample(make(1, 2, 4, 4), make(2, 2, 1, 1), make(3))
    yield ValueError, sample(make(1, 2, 4, 4), make(2, 2, 1, 1), stride=0)
    yield ValueError, sample(make(1, 2, 4, 4), make(2, 2, 1, 1), stride=2, padding="same")
    yield TypeError, sample(make(1, 2, 4, 4), make(2, 2, 1, 1, dtype="float64"))


def cases(count):
    def forward(make):
        for x, weight, options in GEOMETRIES[count]:
            yield sample(make(*x), make(*weight), make(weight[0]), **options)

    def to_input(make):
        for x, weight, options in GEOMETRIES[count]:
            yield sample(x, make(*weight), make(*result_shape(x, weight, options)), **options)

    def to_weight(make):
        for x, weight, options in GEOMETRIES[count]:
            yield sample(make(*x), weight, make(*result_shape(x, weight, options)), **options)

    def case(name, row, samples, reference, kinds=dtypes.FLOATING, **options):
        return Case(f"nn.{name}", row, kinds, samples, reference, 4, 500, **options)

    kinds = (dtypes.int64, *dtypes.INEXACT)
    bad = {"bad": bad_forward} if count == 2 else {}
    yield case(f"functional.conv{count}d", "convolution", forward, convolve, kinds, **bad)
    yield case(f"grad.conv{count}d_input", "convolution_backward_input", to_input, of_input)
    yield case(f"grad.conv{count}d_weight", "convolution_backward_weight", to_weight, of_weight)


CASES = [case for count in GEOMETRIES for case in cases(count)]
