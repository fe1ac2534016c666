"""The references visit one result at a time."""

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, sample

SHAPES = [((2, 2, 5), (8,)), ((1, 2, 7, 4), (3, 9)), ((1, 1, 2, 3, 4), (4, 2, 5))]


def along_each(resize_line, x, sizes):
    for dim, count in enumerate(sizes, x.ndim - len(sizes)):
        x = np.apply_along_axis(resize_line, dim, x, count)
    return x


def linear(x, size, mode, align_corners):
    def resize_line(line, count):
        centres = (np.arange(count) + 0.5) * len(line) / count - 0.5
        places = np.linspace(0, len(line) - 1, count) if align_corners else centres
        return np.interp(places, np.arange(len(line)), line)

    return along_each(resize_line, x, size)


def linear_samples(make):
    for (shape, size), mode in zip(SHAPES, ["linear", "bilinear", "trilinear"], strict=True):
        for aligned in (False, True):
            yield sample(make(*shape), size=size, mode=mode, align_corners=aligned)


def adaptive(reduce):
    def resize_line(line, count):
        size = len(line)
        return [reduce(line[i * size // count : -(-(i + 1) * size // count)]) for i in range(count)]

    return lambda x, sizes: along_each(resize_line, x, sizes)


def adaptive_case(kind, reduce, shape, sizes):
    def samples(make):
        halves = tuple(size // 2 for size in shape[2:])
        return [sample(make(*shape), each) for each in (sizes, halves, (1,) * len(sizes))]

    name = f"nn.functional.adaptive_{kind}_pool{len(sizes)}d"
    return Case(name, None, dtypes.FLOATING, samples, adaptive(reduce), 4, 9)


def bad_sizes(make):
    yield ValueError, sample(make(1, 1, 4))
    yield ValueError, sample(make(1, 1, 4), 0)
    yield ValueError, sample(make(1, 1, 4), 2, mode="bilinear")
    yield ValueError, sample(make(1, 1, 4), 2, align_corners=True)


CASES = [
    Case(
        "nn.functional.interpolate",
        None,
        dtypes.FLOATING,
        linear_samples,
        linear,
        8,
        9,
        bad=bad_sizes,
    ),
    adaptive_case("avg", np.mean, *SHAPES[1]),
    adaptive_case("avg", np.mean, *SHAPES[2]),
    adaptive_case("max", np.max, *SHAPES[0]),
    adaptive_case("max", np.max, *SHAPES[2]),
]
