"""The references visit one window at a time."""

import itertools

import numpy as np

from teletensor_protocol import dtypes
from tests.ops.harness import Case, others, sample

# The input's shape, and the options of the call.
GEOMETRIES = [
    ((2, 3, 6, 5), {"kernel_size": 3, "stride": 2, "ceil_mode": True}),
    ((2, 4, 7), {"kernel_size": (2, 3)}),
    ((0, 2, 4, 7), {"kernel_size": (2, 3)}),
]
PADDED = [*GEOMETRIES, ((1, 2, 6, 5), {"kernel_size": 3, "stride": (2, 1), "padding": 1})]
DILATED = [*PADDED, ((1, 7, 8), {"kernel_size": 2, "dilation": (2, 3)})]
AVERAGED = [*PADDED, (PADDED[-1][0], PADDED[-1][1] | {"count_include_pad": False})]


def windows(shape, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, **_):
    """The pooled shape, and for each output its place, its cells and its area with padding."""
    pairs = (np.broadcast_to(x, 2) for x in (kernel_size, stride or kernel_size, padding, dilation))
    axes = []
    for size, k, s, p, d in zip(shape[-2:], *pairs, strict=True):
        last = size + p - d * (k - 1) - 1 + (s - 1 if ceil_mode else 0)
        spans = [range(start, start + d * k, d) for start in range(-p, min(last + 1, size), s)]
        axes.append(
            [([i for i in r if 0 <= i < size], sum(i < size + p for i in r)) for r in spans]
        )
    pooled = (*shape[:-2], *map(len, axes))
    found = []
    for at in np.ndindex(pooled):
        (rows, height), (columns, width) = axes[0][at[-2]], axes[1][at[-1]]
        found.append(
            (at, [(*at[:-2], *c) for c in itertools.product(rows, columns)], height * width)
        )
    return pooled, found


def picking(pick, x, return_indices, **geometry):
    pooled, found = windows(x.shape, **geometry)
    values, indices = np.empty(pooled), np.empty(pooled, np.int64)
    for at, cells, _ in found:
        cell = cells[pick(at, np.array([x[cell] for cell in cells]))]
        values[at], indices[at] = x[cell], cell[-2] * x.shape[-1] + cell[-1]
    return (values, indices) if return_indices else values


def max_pool(x, return_indices=False, **geometry):
    return picking(lambda at, window: window.argmax(), x, return_indices, **geometry)


def averaging(average, x, **geometry):
    pooled, found = windows(x.shape, **geometry)
    means = [average(np.array([x[cell] for cell in cells]), area) for _, cells, area in found]
    return np.array(means, np.float64).reshape(pooled)


def avg_pool(x, count_include_pad=True, **geometry):
    return averaging(lambda w, n: w.sum() / (n if count_include_pad else w.size), x, **geometry)


def stochastic_pool(x, kernel_size, stride, ceil_mode, training, uniform=None, **options):
    def pick(at, window):
        running = np.cumsum(window.clip(0))
        return np.argmax(running >= uniform[at] * running[-1])

    geometry = {"kernel_size": kernel_size, "stride": stride, "ceil_mode": ceil_mode}
    if training:
        return picking(pick, x, options["return_indices"], **geometry)
    return averaging(lambda w, _: (w * w).sum() / (w.sum() or 1), x.clip(0), **geometry)


def max_backward(grad, indices, input_shape, **geometry):
    result = np.zeros(input_shape)
    for at in np.ndindex(grad.shape):
        result[(*at[:-2], *divmod(indices[at], input_shape[-1]))] += grad[at]
    return result


def avg_backward(grad, input_shape, count_include_pad=True, **geometry):
    result = np.zeros(input_shape)
    for at, cells, area in windows(input_shape, **geometry)[1]:
        for cell in cells:
            result[cell] += grad[at] / (area if count_include_pad else len(cells))
    return result


def max_samples(make):
    yield sample(make(2, 4, 7), kernel_size=(2, 3))
    for shape, geometry in DILATED:
        yield sample(make(*shape), return_indices=True, **geometry)


def avg_samples(make):
    return [sample(make(*shape), **geometry) for shape, geometry in AVERAGED]


def stochastic_samples(training):
    def samples(make):
        for shape, geometry in GEOMETRIES:
            args = (
                geometry["kernel_size"],
                geometry.get("stride"),
                "ceil_mode" in geometry,
                training,
            )
            if training:
                uniform = make(*windows(shape, **geometry)[0], low=0, high=0.99, dtype="float32")
                yield sample(make(*shape), *args, uniform, return_indices=True)
            else:
                yield sample(make(*shape), *args)

    return samples


def picked_gradients(geometries):
    def samples(make):
        for shape, geometry in geometries:
            _, indices = max_pool(make(*shape, dtype="float64"), True, **geometry)
            yield sample(make(*indices.shape), indices, shape, **geometry)

    return samples


def avg_gradients(make):
    return [sample(make(*windows(s, **geometry)[0]), s, **geometry) for s, geometry in AVERAGED]


def bad_windows(make):
    yield ValueError, sample(make(4, 4), 2)
    yield TypeError, sample(make(1, 4, 4), 2.0)
    for size in [0, 5, (1, 2, 3)]:
        yield ValueError, sample(make(1, 4, 4), size)
    yield ValueError, sample(make(1, 4, 4), 2, 0)


def bad_indices(make):
    yield ValueError, sample(make(1, 2, 2), make(1, 2, 2, dtype="int64"), (1, 6, 6), 2)
    yield ValueError, sample(make(1, 2, 2), make(1, 2, 1, dtype="int64"), (1, 4, 4), 2)
    yield TypeError, sample(make(1, 2, 2), make(1, 2, 2), (1, 4, 4), 2)


def bad_gradients(make):
    yield ValueError, sample(make(1, 2, 2), (1, 6, 6), 2)
    yield ValueError, sample(make(1, 2, 2), (1, 4, 4), 2, padding=2)


def torch_forward(name):
    return lambda torch, *args, **kwargs: getattr(torch.nn.functional, name)(*args, **kwargs)


def torch_max_backward(torch, grad, indices, shape, kernel_size, stride=(), **geometry):
    rest = {"padding": 0, "dilation": 1, "ceil_mode": False} | geometry
    x, backward = grad.new_zeros(shape), torch.ops.aten.max_pool2d_with_indices_backward
    return backward(grad, x, kernel_size, stride, indices=indices, **rest)


def torch_avg_backward(torch, grad, shape, **geometry):
    x = grad.new_zeros(shape).requires_grad_()
    return torch.autograd.grad(torch.nn.functional.avg_pool2d(x, **geometry), x, grad)[0]


def case(name, row, samples, reference, bad, ulps=2, **options):
    real = dtypes.FLOATING
    return Case(name, row, real, samples, reference, ulps, 9, others(real), bad, **options)


MAX, AVG, RANDOM = "max_pool2d", "avg_pool2d", "stochastic_pool2d"
MAX_BACKWARD, AVG_BACKWARD = f"{MAX}_backward", f"{AVG}_backward"
OURS = {"differs": "Stochastic pooling"}
ROUTED = {"reference": max_backward, "bad": bad_indices, "pytorch": torch_max_backward}

CASES = [
    case(MAX, MAX, max_samples, max_pool, bad_windows, ulps=0, pytorch=torch_forward(MAX)),
    case(AVG, AVG, avg_samples, avg_pool, bad_windows, pytorch=torch_forward(AVG)),
    case(RANDOM, RANDOM, stochastic_samples(True), stochastic_pool, bad_windows, ulps=0, **OURS),
    case(
        RANDOM, "stochastic_mean2d", stochastic_samples(False), stochastic_pool, bad_windows, **OURS
    ),
    case(MAX_BACKWARD, MAX_BACKWARD, picked_gradients(DILATED), **ROUTED),
    case(f"{RANDOM}_backward", MAX_BACKWARD, picked_gradients(GEOMETRIES), **ROUTED),
    case(
        AVG_BACKWARD,
        AVG_BACKWARD,
        avg_gradients,
        avg_backward,
        bad_gradients,
        pytorch=torch_avg_backward,
    ),
]
