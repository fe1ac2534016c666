"""Seeded random functions of views, aliases, in-place writes, reductions and mixed dtypes.

Values stay small multiples of a power of two, so that no order of summing and no width of
intermediate results changes them. A compiled function must then equal the plain one exactly.
"""

import random

import numpy as np

import teletensor as tt

DTYPES = (tt.float32, tt.float32, tt.float32, tt.float64, tt.float16, tt.bfloat16)
DTYPES += (tt.int64, tt.int32, tt.bool)
SIDES = (2, 3, 4, 4, 8, 33)


def tame(x):
    """Whole numbers from -4 to 4."""
    if x.dtype == tt.bool:
        return x
    return (x.floor() if x.is_floating_point() else x).clamp(-4, 4)


def numeric(x):
    return x.int() if x.dtype == tt.bool else x


def wide(x):
    return x.float() if x.is_floating_point() and x.element_size() < 4 else numeric(x)


class Builder:
    """Makes the same choices each time that it is run, since they depend only on shapes."""

    def __init__(self, seed, tensors, number):
        self.rng = random.Random(seed)
        self.pool = list(tensors)
        self.number = number

    def pick(self):
        return self.rng.choice(self.pool[-3:] if self.rng.random() < 0.6 else self.pool)

    def like(self, x):
        """Some view that broadcasts to `x`, often of the same storage."""
        y = self.rng.choice([x, self.pick(), self.pick()])
        while y.ndim > x.ndim:
            y = y[self.rng.randrange(len(y))]
        for dim in range(-y.ndim, 0):
            length = x.shape[dim] if y.shape[dim] >= x.shape[dim] else 1
            y = y.narrow(dim, self.rng.randint(0, y.shape[dim] - length), length)
        return y.mT if y.ndim > 1 and y.shape[-1] == y.shape[-2] and self.flip() else y

    def flip(self):
        return self.rng.random() < 0.4

    def view(self, x):
        if not x.ndim:
            return x[None]
        dim = self.rng.randrange(x.ndim)
        front, size = (slice(None),) * dim, x.shape[dim]
        start = self.rng.randrange(size)
        return self.rng.choice(
            [
                lambda: x[(*front, slice(start, None))],
                lambda: x[(*front, slice(None, start + 1))],
                lambda: x[(*front, slice(start, None, 2))],
                lambda: x[(*front, slice(None, None, -1))],
                lambda: x[(*front, start)],
                lambda: x.transpose(dim, -1),
                lambda: x.unsqueeze(dim) if x.ndim < 4 else x,
                lambda: x.reshape(-1),
                lambda: x.reshape(size, -1),
                lambda: x.diagonal(0, 0, -1) if x.ndim > 1 else x,
            ]
        )()

    def elementwise(self, x):
        x = numeric(x)
        y = self.like(x)
        return self.rng.choice(
            [
                lambda: tame(x + y),
                lambda: tame(x * y - 1),
                lambda: tame(x * self.number + y),
                lambda: tame(x.float() / 2 - y),
                lambda: tt.maximum(x, y),
                lambda: tt.where(x > y, x, -numeric(y)),
                lambda: x.masked_fill(y != 0, 2),
                lambda: x.abs(),
                lambda: x <= y,
                lambda: x.long() % 3,
                lambda: x.clone(),
                lambda: tt.ones_like(x) - tt.zeros_like(x),
                lambda: x.to(self.rng.choice(DTYPES)),
                lambda: tame(x.expand(2, *x.shape) + 1) if x.ndim < 3 else -x,
            ]
        )()

    def reduction(self, x):
        if not x.ndim:
            return x.clone()
        x, dim, keep = wide(x), self.rng.randrange(x.ndim), self.flip()
        return self.rng.choice(
            [
                lambda: tame(x.sum(dim, keepdim=keep)),
                lambda: tame(x - x.amax(dim, keepdim=True)),
                lambda: tame((x * x).sum(dim, keepdim=True) - x),
                lambda: tame(x.sum()),
                lambda: x.amin(dim, keepdim=keep),
                lambda: tame(x.argmax(dim, keepdim=keep)),
                lambda: (x > 0).any(dim),
                lambda: tame((x > 1).sum(dim)),
                lambda: tame(x.cumsum(dim)),
                lambda: x.sort(dim)[0],
                lambda: x.topk(1, dim)[0],
            ]
        )()

    def other(self, x):
        if not x.ndim:
            return tt.stack([x, x])
        index = tt.arange(min(len(x), 3), device=x.device)
        choices = [
            lambda: tt.cat([x, self.like(x).expand(x.shape)], -1) if x.size < 5000 else x,
            lambda: x.index_select(0, index),
            lambda: x[[0, -1]],
            lambda: tame(wide(x).index_add(0, index, wide(x)[: len(index)])),
        ]
        if x.ndim == 2 and len(x) < 100:
            choices += [lambda: tame(x.float() @ x.float().T + 1)] * 2
        return self.rng.choice(choices)()

    def write(self, x):
        x = self.view(x) if self.rng.random() < 0.6 else x
        y = self.like(x)
        choices = [
            lambda: x.copy_(y),
            lambda: x.copy_(tame(numeric(y) + self.like(x))),
            lambda: x.fill_(1),
            lambda: x.masked_fill_(y == 1, 0),
        ]
        if x.dtype != tt.bool:
            choices += [
                lambda: x.add_(y.to(x.dtype)).clamp_(-4, 4),
                lambda: x.mul_(y.to(x.dtype)).clamp_(-4, 4),
                lambda: x.neg_(),
            ]
        if x.ndim:
            first = tt.zeros(1, dtype=tt.int64, device=x.device)
            choices += [lambda: x.index_copy_(0, first, x[-1:])]
        return self.rng.choice(choices)()

    def run(self):
        kinds = [self.view, self.elementwise, self.reduction, self.other, self.write]
        for _ in range(self.rng.randint(2, 14)):
            (kind,) = self.rng.choices(kinds, [3, 5, 2, 1, 3])
            self.pool.append(kind(self.pick()))
        return [self.pool[-1], *self.rng.sample(self.pool, 2)]


def arguments(seed, call, device):
    """The storages, and the views of them that are passed, which move from call to call."""
    rng, values = random.Random(seed), np.random.default_rng([seed, call])
    rows, columns = rng.choice(SIDES), rng.choice(SIDES)
    owners = [
        tt.tensor(values.integers(-4, 5, (rows + 3, columns)).astype(dtype), device=device)
        for dtype in rng.choices(DTYPES, k=2)
    ]
    passed = []
    for _ in range(3):
        start = rng.choice([0, 0, 1, call % 4 if seed % 8 == 0 else 2])
        view = rng.choice(owners)[start : start + rows]
        passed.append(rng.choice([view, view, view.T, view[:, 0], view[::-1]]))
    return owners, passed


def check(seed, device, plain_device=None, calls=3):
    """A GPU spends most of its time compiling, which a `plain_device` with NumPy lessens."""

    def function(tensors, number):
        return Builder(seed, tensors, number).run()

    compiled = tt.compile(function)
    outcomes = []
    for call in range(calls):
        for run, where in ((function, plain_device or device), (compiled, device)):
            owners, passed = arguments(seed, call, where)
            results = run(passed, 0.5 * (call + 1))
            if call == 1:
                results[0].zero_()  # Shows what it is an alias of.
            outcomes.append([*results, *owners])
    for plain, fused in zip(outcomes[::2], outcomes[1::2], strict=True):
        for wanted, got in zip(tt.fetch(*plain), tt.fetch(*fused), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"seed {seed}"
            np.testing.assert_array_equal(got.astype(float), wanted.astype(float), f"seed {seed}")
        assert [x.stride() for x in fused] == [x.stride() for x in plain], f"seed {seed}"
    explanation = compiled.explain(passed, 0.5)
    assert "no break" in explanation and "failed" not in explanation, f"seed {seed}"
