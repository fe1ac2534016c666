"""Seeded programs of elementwise steps, reductions, views, joins and partial writes."""

import math
import random

import numpy as np

from tests.fusion.programs import Program

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 33, 40, 64, 130)


def random_program(seed, steps=12, max_elements=20_000):
    """Returns a program and its results."""
    rng = random.Random(seed)
    shape = (max_elements + 1,)
    while math.prod(shape) > max_elements:
        shape = tuple(rng.choices(SIZES, k=rng.randint(1, 4)))
    dtype = rng.choice(["f4", "f4", "f4", "f8"])
    data = np.random.default_rng(seed)
    program = Program(*(data.normal(size=shape).astype(dtype) for _ in range(2)))
    made = list(program.views)
    for _ in range(steps):
        x = made[-1] if rng.random() < 0.6 else rng.choice(made)
        step = rng.choice([_unary, _binary, _binary, _reduce, _reduce, _view, _view, _other])
        result = step(program, rng, x, made)
        if math.prod(result.layout.shape) <= 2 * max_elements:
            made.append(result)
    return program, [made[-1], *rng.sample(made, rng.randint(0, 2))]


def _unary(p, rng, x, made):
    return rng.choice(
        [
            lambda: p(rng.choice(["neg", "abs", "tanh", "sigmoid"]), x),
            lambda: p(rng.choice(["add", "mul", "maximum"]), x, rng.uniform(-1, 1)),
            lambda: p.cast(x, rng.choice(["f4", "f8"])),
            lambda: p("where", p("gt", rng.choice(p.views), 0), *rng.sample(p.views, 2)),
        ]
    )()


def _binary(p, rng, x, made):
    def fits(y):
        pairs = zip(x.layout.shape[::-1], y.layout.shape[::-1], strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)

    return p(rng.choice(["add", "sub", "mul", "minimum"]), x, rng.choice([*filter(fits, made)]))


def _reduce(p, rng, x, made):
    rank = len(x.layout.shape)
    dims = sorted(rng.sample(range(rank), rng.randint(1, rank)))
    keepdim = len(dims) == rank or rng.random() < 0.8
    name = rng.choice(["sum", "mean", "amax", "min", "var_mean", "norm", "logsumexp", "softmax"])
    if name == "softmax":
        return p(name, x, dim=dims[0], dtype=x.layout.dtype)
    if name == "min":  # Of an input, where rounding cannot change the index.
        values, indices = p.reduce(name, p.views[0], [len(p.arrays[0].shape) - 1])
        return p("add", values, indices)
    attrs = {"norm": {"p": rng.choice([1.0, 2.0, 3.0])}, "var_mean": {"correction": 0.0}}
    result = p.reduce(name, x, dims, keepdim, **attrs.get(name, {}))
    return rng.choice(result) if name == "var_mean" else result


def _slices(rng, shape):
    def one(size):
        start, stop = rng.randint(0, min(2, size - 1)), rng.choice([None, None, size - 1])
        whole = rng.choice([slice(None), slice(None), slice(None, None, -1), slice(None, None, 2)])
        return slice(start, stop) if rng.random() < 0.3 and start < (stop or 0) else whole

    return tuple(map(one, shape))


def _view(p, rng, x, made):
    shape, kind = x.layout.shape, rng.randrange(3)
    if kind == 0:
        return p.view(x, lambda a: a.transpose(rng.sample(range(a.ndim), a.ndim)))
    if kind == 1 or not x.layout.is_contiguous():
        return p.view(x, lambda a: a[_slices(rng, shape)])
    count = math.prod(shape)
    first = rng.choice([size for size in (*SIZES, count) if count % size == 0])
    return p.view(x, lambda a: a.reshape(rng.choice([(first, -1), (-1, first), shape[::-1]])))


def _other(p, rng, x, made):
    shape, dtype, kind = x.layout.shape, x.layout.dtype, rng.randrange(5)
    if kind == 4 and len(shape) > 1:
        along_rows = p("tanh", p("matmul", x, p.view(x, lambda a: a[(0,) * (a.ndim - 1)][:, None])))
        return p("matmul", p.view(x, lambda a: a.mT), along_rows)
    if kind == 0:
        return p("cat", x, p("neg", x), dim=rng.randrange(len(shape)))
    if kind == 1:  # No formula stands for it.
        return p("cumsum", x, dim=rng.randrange(len(shape)), dtype=dtype)
    key = _slices(rng, shape)
    if kind == 2:
        return p.assign(
            p("zeros", shape=shape, dtype=dtype), lambda a: a[key], p.view(x, lambda a: a[key])
        )
    source = p.view(x, lambda a: rng.choice([a, np.flip(a)])[key])
    return p.assign(x, lambda a: a[key], p("mul", source, 2))
