import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample


def of_shapes(*shapes, **kwargs):
    def samples(make):
        for each in shapes:
            yield sample(*(make(*shape, low=-3, high=3) for shape in each), **kwargs)

    return samples


def misfits(*shapes):
    return lambda make: ((ValueError, one) for one in of_shapes(*shapes)(make))


def product(name, row, reference, shapes, bad, takes=dtypes.NUMERIC):
    return Case(
        name,
        row,
        takes,
        of_shapes(*shapes),
        reference,
        ulps=2,
        scale=20,
        refuses=others(takes),
        bad=misfits(*bad),
    )


def added_product(name, multiply, shapes, bad):
    def samples(make):
        yield from of_shapes(*shapes)(make)
        for beta, alpha in [(2, 3), (0, 1), (1, 0), (1, 2)]:
            yield from of_shapes(shapes[0], beta=beta, alpha=alpha)(make)

    def reference(input, a, b, beta=1, alpha=1):
        return (beta * input + alpha * multiply(a, b)).astype(input.dtype)

    row = "affine" if multiply is np.matmul else None
    return Case(name, row, dtypes.NUMERIC, samples, reference, ulps=2, scale=60, bad=misfits(*bad))


def cross_samples(make):
    yield from of_shapes([(3,), (3,)], [(2, 3, 3), (2, 3, 3)], [(0, 3), (0, 3)])(make)
    yield from of_shapes([(3, 1, 3), (3, 4, 3)], dim=-1)(make)


def cross(a, b, dim=None):
    return np.cross(a, b, axis=a.shape.index(3) if dim is None else dim)


def cdist_samples(make):
    yield from of_shapes(
        [(4, 3), (5, 3)],
        [(2, 1, 17, 4), (3, 20, 4)],  # Enough points to go by matmul.
        [(0, 3), (5, 3)],
        [(4, 0), (5, 0)],
    )(make)
    for p in (0, 0.5, 1, 3, np.inf):
        yield from of_shapes([(2, 4, 3), (5, 3)], p=p)(make)


def cdist(a, b, p=2):
    return np.linalg.norm(a[..., :, None, :] - b[..., None, :, :], p, axis=-1)


def bad_cdist(make):
    yield from misfits([(3,), (4, 3)], [(4, 3), (4, 2)], [(2, 4, 3), (3, 4, 3)])(make)
    yield ValueError, sample(make(2, 3), make(2, 3), p=-1)
    yield ValueError, sample(make(2, 3), make(2, 3), compute_mode="quickly")


CASES = [
    product(
        "matmul",
        "matmul",
        np.matmul,
        [
            [(3, 4), (4, 5)],
            [(4,), (4,)],
            [(4,), (2, 4, 5)],
            [(3, 4), (4,)],
            [(2, 1, 3, 4), (5, 4, 2)],
            [(3, 0), (0, 5)],
            [(0, 4), (4, 5)],
        ],
        bad=[[(3, 4), (5, 2)], [(), (3,)], [(2, 3, 4), (3, 4, 5)]],
    ),
    product("dot", "matmul", np.matmul, [[(4,), (4,)], [(0,), (0,)]], bad=[[(1, 4), (4,)]]),
    product("mv", "matmul", np.matmul, [[(3, 4), (4,)], [(3, 0), (0,)]], bad=[[(3, 4), (4, 1)]]),
    product("mm", "matmul", np.matmul, [[(3, 4), (4, 2)]], bad=[[(3, 4), (4,)], [(3, 4), (3, 4)]]),
    product(
        "bmm",
        "matmul",
        np.matmul,
        [[(2, 3, 4), (2, 4, 5)], [(0, 3, 4), (0, 4, 5)]],
        bad=[[(1, 3, 4), (2, 4, 5)], [(3, 4), (4, 5)]],
    ),
    product(
        "outer", None, np.outer, [[(3,), (4,)], [(0,), (4,)]], [[(3, 1), (4,)]], takes=dtypes.ALL
    ),
    added_product(
        "addmv",
        np.matmul,
        [[(3,), (3, 4), (4,)], [(), (3, 4), (4,)], [(3,), (3, 0), (0,)]],
        bad=[[(2, 3), (3, 4), (4,)], [(3,), (3, 4), (4, 1)]],
    ),
    added_product(
        "addmm",
        np.matmul,
        [[(3, 5), (3, 4), (4, 5)], [(5,), (3, 4), (4, 5)], [(3, 5), (3, 0), (0, 5)]],
        bad=[[(3, 4), (3, 4), (4, 5)], [(3, 5), (3, 4), (4, 1)]],
    ),
    added_product(
        "addr", np.outer, [[(3, 4), (3,), (4,)], [(3, 1), (3,), (4,)]], bad=[[(4, 3), (3,), (4,)]]
    ),
    added_product(
        "baddbmm",
        np.matmul,
        [[(2, 3, 5), (2, 3, 4), (2, 4, 5)], [(3, 1), (2, 3, 4), (2, 4, 5)]],
        bad=[[(2, 3, 5), (1, 3, 4), (2, 4, 5)]],
    ),
    added_product(
        "addbmm",
        lambda a, b: (a @ b).sum(0),
        [[(3, 5), (2, 3, 4), (2, 4, 5)], [(3, 5), (0, 3, 4), (0, 4, 5)]],
        bad=[[(2, 3, 5), (2, 3, 4), (2, 4, 5)], [(3, 5), (0, 3, 4), (0, 2, 5)]],
    ),
    Case(
        "cross",
        "cross",
        dtypes.NUMERIC,
        cross_samples,
        cross,
        ulps=2,
        scale=20,
        refuses=others(dtypes.NUMERIC),
        bad=misfits([(2,), (2,)], [(3,), (1,)], [(3, 3), (3,)], [(3, 2), (3, 4)]),
    ),
    Case(
        "linalg.cross",
        "cross",
        (dtypes.float32,),
        of_shapes([(3, 3), (3, 3)], [(2, 3), (1, 3)]),
        np.cross,
        ulps=2,
        scale=20,
        bad=misfits([(3, 2), (3, 2)]),
    ),
    Case(
        "cdist",
        "cdist",
        dtypes.FLOATING,
        cdist_samples,
        cdist,
        ulps=16,
        refuses=others(dtypes.FLOATING),
        bad=bad_cdist,
    ),
]
