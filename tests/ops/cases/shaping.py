"""Views, and the copies that rearrange. That views alias is tested in api/test_views.py."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample


def case(name, reference, good, bad=(), takes=dtypes.ALL, **options):
    """Samples are written as a shape followed by the other arguments, after an error if bad."""
    return Case(
        name,
        None,
        takes,
        lambda make: [sample(make(*shape), *args) for shape, *args in good],
        reference,
        refuses=others(takes),
        bad=lambda make: [(error, sample(make(*shape), *args)) for error, shape, *args in bad],
        **options,
    )


def flatten(x, start=0, end=-1):
    merged = range(max(x.ndim, 1))
    start, stop = merged[start], merged[end] + 1
    return x.reshape(*x.shape[:start], int(np.prod(x.shape[start:stop])), *x.shape[stop:])


def split(x, sizes, dim=0):
    cuts = range(sizes, x.shape[dim], sizes) if isinstance(sizes, int) else np.cumsum(sizes)[:-1]
    return np.split(x, list(cuts), dim)


def chunk(x, chunks, dim=0):
    return split(x, int(np.ceil(x.shape[dim] / chunks)) or [0] * chunks, dim)


def unfold(x, dim, size, step):
    if not x.ndim:
        return x.reshape(1)
    starts = range(0, x.shape[dim] - size + 1, step)
    return np.take(sliding_window_view(x, size, dim), starts, dim % x.ndim)


def stacks(make):
    for shape, dim in [((3, 5), 0), ((3, 5), 1), ((3, 5), -1), ((), 0), ((0,), 1), ((0, 3), 1)]:
        yield sample([make(*shape), make(*shape)], dim)
    yield sample([make(2)])


def bad_stacks(make):
    yield ValueError, sample([])
    yield ValueError, sample([make(2), make(3)])
    yield IndexError, sample([make(2), make(2)], 2)
    yield TypeError, sample(make(2, 2))


ANY = [((3, 5),), ((),), ((0, 3),)]
TRIANGLES = [((4, 4),), ((3, 5), 1), ((2, 5, 3), -2), ((3, 5), 99), ((3, 5), -99), ((0, 3),)]
BAD_TRIANGLES = [(ValueError, (3,)), (TypeError, (3, 3), 0.5)]

CASES = [
    case("real", np.real, ANY),
    case("imag", np.imag, ANY, takes=dtypes.COMPLEX),
    case("t", np.transpose, [*ANY, ((4,),)], [(ValueError, (2, 2, 2))]),
    case(
        "flatten",
        flatten,
        [*ANY, ((2, 3, 4), 1), ((2, 3, 4), 0, -2), ((2, 0, 4), 1, 1)],
        [(ValueError, (2, 3), 1, 0), (IndexError, (2, 3), 2)],
    ),
    case(
        "movedim",
        lambda x, source, to: np.moveaxis(x, source, to) if x.ndim else x,
        [((2, 3, 4), 0, -1), ((2, 3, 4, 5), (3, 0), (0, 2)), ((0, 3), 1, 0), ((), 0, 0)],
        [(ValueError, (2, 3), (0, 1), 0), (ValueError, (2, 3), (0, 0), (0, 1))],
    ),
    case(
        "broadcast_to",
        np.broadcast_to,
        [((3, 1), (2, 3, 4)), ((), (2,)), ((), ()), ((1, 3), (0, 3))],
        [(ValueError, (3,), (4,)), (ValueError, (1, 3), (3,))],
    ),
    case(
        "diagonal",
        np.diagonal,
        [((3, 5),), ((3, 5), 3), ((3, 5), -1), ((3, 5), 9), ((2, 3, 4), 1, -1, 0), ((0, 3),)],
        [(ValueError, (3, 3), 0, 1, -1), (IndexError, (3,))],
    ),
    case(
        "unfold",
        unfold,
        [((7,), 0, 2, 2), ((3, 5), -1, 3, 1), ((3, 5), 0, 3, 9), ((0, 3), 1, 2, 1), ((), 0, 1, 1)],
        [(ValueError, (3,), 0, 4, 1), (ValueError, (3,), 0, 1, 0), (IndexError, (3,), 1, 1, 1)],
    ),
    case(
        "split",
        split,
        [((7,), 3), ((3, 5), 9), ((3, 5), [1, 0, 4], -1), ((3, 5), [5], 1), ((0, 3), 2)],
        [
            (ValueError, (3,), 0),
            (ValueError, (3,), [1, 1]),
            (ValueError, (3,), [4, -1]),
            (IndexError, (), 1),
        ],
    ),
    case(
        "chunk",
        chunk,
        [((7,), 3), ((6,), 4), ((3, 5), 9, 1), ((0, 3), 2)],
        [(ValueError, (3,), 0), (IndexError, (), 1)],
    ),
    case(
        "unbind",
        lambda x, dim=0: tuple(np.moveaxis(x, dim, 0)),
        [((3,),), ((3, 5), -1), ((0, 3), 0), ((0, 3), 1)],
        [(IndexError, ())],
    ),
    Case("stack", None, dtypes.ALL, stacks, np.stack, bad=bad_stacks),
    case(
        "flip",
        lambda x, dims: np.flip(x, dims) if x.ndim else x,
        [((3, 5), (0,)), ((2, 3, 4), (-1, 0)), ((3, 5), ()), ((0, 3), (0,)), ((), (0,))],
        [(ValueError, (3, 5), (0, -2)), (IndexError, (3,), (1,)), (TypeError, (3,))],
    ),
    case(
        "roll",
        np.roll,
        [((3, 5), 2), ((3, 5), -7, 1), ((3, 5), (1, 2, 1), (0, -1, 0)), ((0, 3), 1, 0), ((), 1)],
        [(ValueError, (3, 5), (1, 2), 0), (ValueError, (3, 5), (1, 2)), (IndexError, (3,), 1, 1)],
    ),
    case(
        "repeat",
        np.tile,
        [
            ((3, 1), (2, 3)),
            ((3,), (2, 1, 2)),
            ((3, 5), (0, 1)),
            ((0, 3), (2, 2)),
            ((), (3,)),
            ((), ()),
        ],
        [(ValueError, (3, 5), 2), (ValueError, (3,), -1)],
    ),
    case("tril", np.tril, TRIANGLES, BAD_TRIANGLES),
    case("triu", np.triu, TRIANGLES, BAD_TRIANGLES),
    case(
        "diag",
        np.diag,
        [((3,),), ((3,), 2), ((3,), -1), ((0,), 2), ((3, 5),), ((3, 5), -1), ((0, 3),)],
        [(ValueError, ()), (ValueError, (2, 2, 2))],
    ),
]
