"""The private interfaces on which composites and the PyTorch device stand."""

import math

import numpy as np

import teletensor as tt
from teletensor._core import tracing
from teletensor._core.composite import composite


def values(data):
    return tt.Tensor._wrap(data).tolist()


def test_a_trace_runs_again_on_other_offsets_and_numbers(cluster):
    def step(tensors, numbers):
        x, y = tensors
        x.add_(y, alpha=-numbers[0])
        return [(x * numbers[1]).sum(0), x[1:]]

    rows = tt.arange(12.0).reshape(4, 3)
    (total, tail), trace = tracing.trace(step, [rows[0], rows[1]], [1.0, 2])
    assert (total.item(), tail.tolist(), trace.written) == (-18, [-3, -3], (0,))
    total, tail = trace.run([rows[3]._data, rows[2]._data], [0.5, 3])
    assert (values(total), values(tail)) == (58.5, [6.5, 7])
    assert rows.tolist() == [[-3, -3, -3], [3, 4, 5], [6, 7, 8], [6, 6.5, 7]]


def test_a_trace_is_right_for_arguments_that_overlap(cluster):
    def shift(tensors, numbers):
        x, y = tensors
        x.add_(1)
        return [x * y]

    _, trace = tracing.trace(shift, [tt.ones(4), tt.ones(4)], [])
    u = tt.arange(5.0)
    (product,) = trace.run([u[1:]._data, u[:-1]._data], [])
    assert values(product) == [0, 6, 12, 20]


def test_a_trace_refuses_numbers_that_lead_another_way(cluster):
    def scale(tensors, numbers):
        return [tensors[0] * (numbers[0] if numbers[0] > 0 else math.exp(numbers[0]))]

    x = tt.ones(1)
    _, positive = tracing.trace(scale, [x], [2.0])
    _, negative = tracing.trace(scale, [x], [-1.0])
    assert values(positive.run([x._data], [3.0])[0]) == [3]
    assert positive.run([x._data], [-3.0]) is None
    assert negative.run([x._data], [-3.0]) is None


def test_a_read_leaves_no_trace_and_the_right_result(cluster):
    (y,), trace = tracing.trace(lambda xs, _: [xs[0] * (xs[0] + 1).sum().item()], [tt.ones(2)], [])
    assert trace is None
    assert y.tolist() == [4, 4]


def test_a_composite_runs_its_function_once_for_each_signature(cluster):
    shapes = []

    @composite
    def normalise(x, bias, *, eps):
        shapes.append(x.shape)
        y = (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + eps).rsqrt()
        return y if bias is None else y + bias

    for rows, eps in [(2, 0.5), (2, 0.25), (3, 0.5), (2, 1.0)]:
        x = np.random.default_rng(rows).standard_normal((rows, 8), np.float32)
        wanted = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, ddof=1, keepdims=True) + eps)
        np.testing.assert_allclose(normalise(tt.tensor(x), None, eps=eps), wanted, atol=1e-5)
    assert shapes == [(2, 8), (3, 8)]
