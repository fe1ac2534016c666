"""Everyday ops and short programs. In each function, `T` is teletensor or torch."""

from collections.abc import Callable
from typing import NamedTuple

N = 16384


class Normal(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"
    scale: float = 1


class Below(NamedTuple):
    """Integers from 0 up to `high`."""

    high: int
    shape: tuple[int, ...]


class Case(NamedTuple):
    inputs: tuple[Normal | Below, ...]
    function: Callable[..., object]
    tolerance: float = 0  # Of the error's norm over the result's. By default, the dtype's.


def case(function, *inputs, tolerance=0):
    return Case(inputs, function, tolerance)


def kmeans_step(T, x):
    c = x[:256]
    nearest = ((c * c).sum(1) - 2 * (x @ c.T)).argmin(1)
    sums = T.zeros_like(c).index_add_(0, nearest, x)
    counts = T.zeros_like(c[:, 0]).index_add_(0, nearest, T.ones_like(x[:, 0]))
    return sums / counts.clamp_min(1)[:, None]


def logistic_steps(T, x, y):
    w = T.zeros_like(x[0])
    for _ in range(20):
        w = w - 0.1 * (x.T @ (T.sigmoid(x @ w) - y)) / len(y)
    return w


def heat_steps(T, u):
    u = u.clone()
    for _ in range(10):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def option_prices(T, s, k):
    s, k = s.abs() + 1, k.abs() + 1
    d = (T.log(s / k) + 0.07) / 0.2
    return s * T.sigmoid(1.702 * d) - 0.95 * k * T.sigmoid(1.702 * (d - 0.2))


def count_outliers(T, x):
    return (((x - x.mean(0)) / x.std(0)).abs() > 3).sum(0)


def top_p(T, logits):
    values = logits.topk(50, 1)[0].softmax(1)
    return values.masked_fill(values.cumsum(1) - values > 0.9, 0.0)


def small_layers(T, x, w):
    for _ in range(24):
        h = (x - x.mean(1, keepdim=True)) * T.rsqrt(x.var(1, keepdim=True) + 1e-5)
        x = x + T.tanh(h @ w) * 0.1
    return x


def residual_rms_norm(T, x, skip, weight):
    h = (x + skip).float()
    return (h * T.rsqrt((h * h).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * weight


def layer_norm_gradient(T, x, grad, weight):
    scale = T.rsqrt(x.var(-1, keepdim=True, correction=0) + 1e-5)
    h, g = (x - x.mean(-1, keepdim=True)) * scale, grad * weight
    dx = (g - g.mean(-1, keepdim=True) - h * (g * h).mean(-1, keepdim=True)) * scale
    return dx, (grad * h).sum(0), grad.sum(0)


def batch_norm_relu(T, images, weight):
    x, dims = images.permute(0, 3, 1, 2).float(), (0, 2, 3)
    scale = weight * T.rsqrt(x.var(dims, correction=0) + 1e-5)
    y = (x - x.mean(dims, keepdim=True)) * scale[:, None, None]
    return y.clamp_min(0).to(images.dtype).permute(0, 2, 3, 1).contiguous()


def rotate_halves(T, x, angles):
    x = x.transpose(1, 2)
    return x * angles.cos() + T.cat([-x[..., 32:], x[..., :32]], -1) * angles.sin()


def adam_step(T, p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v.abs() + 0.001 * g * g
    return p - 1e-3 * m / (v.sqrt() + 1e-8), m, v


def softmax_gradient(T, logits, grad):
    y = logits.float().log_softmax(1)
    return (grad[:, None] * (y.exp() - 1e-5)).to(logits.dtype), y.mean()


X = Normal((N, N // 2))
HALF, BFLOAT = X._replace(dtype="float16"), X._replace(dtype="bfloat16")
FLAT, MATRIX = Normal((N * N // 2,)), Normal((4096, 4096), scale=1 / 64)
POINTS = Normal((2_000_000, 64))

OPS = {
    "x + x": case(lambda T, x: x + x, X),
    "x * 2 in float16": case(lambda T, x: x * 2, HALF),
    "x + row": case(lambda T, x, r: x + r, X, Normal((N // 2,))),
    "sigmoid": case(lambda T, x: x.sigmoid(), X),
    "where": case(lambda T, x: T.where(x > 0, x, 0.0), X),
    "clamp": case(lambda T, x: x.clamp(-1, 1), X),
    "to bfloat16": case(lambda T, x: x.bfloat16(), X),
    "transpose copy": case(lambda T, x: x.T.contiguous(), X),
    "cat dim 1": case(lambda T, x: T.cat([x, x], 1), X),
    "softmax": case(lambda T, x: x.softmax(1), X),
    "logsumexp": case(lambda T, x: x.logsumexp(1), X),
    "norm": case(lambda T, x: x.norm(dim=1), X),
    "cumsum dim 1": case(lambda T, x: x.cumsum(1), X),
    "cumsum dim 0": case(lambda T, x: x.cumsum(0), X),
    "cumsum flat": case(lambda T, x: x.cumsum(0), FLAT, tolerance=1e-3),
    "sort rows": case(lambda T, x: x.sort(1)[0], X),
    "sort flat": case(lambda T, x: x.sort(0)[0], FLAT),
    "median rows": case(lambda T, x: x.median(1)[0], X),
    "x[mask]": case(lambda T, x: x[x > 1], X),
    "index_select rows": case(
        lambda T, x, i: x.view(-1, 256).index_select(0, i), X, Below(N * 32, (500_000,))
    ),
    "gather": case(lambda T, x, i: x.gather(1, i), X, Below(N // 2, (N, 2048))),
    "index_add": case(
        lambda T, x, i: T.zeros_like(x.view(-1, 128)[:1000]).index_add_(0, i, x.view(-1, 128)),
        X,
        Below(1000, (N * 64,)),
    ),
    "bincount": case(lambda T, i: T.bincount(i), Below(1000, (1 << 26,))),
    "histc": case(lambda T, x: T.histc(x, 100, -4, 4), X),
    "randn": case(lambda T, x: T.randn_like(x)[:0], X),
    "cdist": case(lambda T, x: T.cdist(x, x + 1), Normal((8192, 128))),
    "matmul float32": case(lambda T, m: m @ m.T, MATRIX),
    "matmul float16": case(lambda T, m: m @ m.T, MATRIX._replace(dtype="float16")),
    "matmul bfloat16": case(lambda T, m: m.bfloat16() @ m.bfloat16().T, MATRIX),
    "bmm float16": case(lambda T, q: q @ q.mT, Normal((256, 512, 64), "float16", 1 / 8)),
}

# The same kinds of op on other shapes, dtypes, strides and dimensions.
VARIED_OPS = {
    "add, odd length": case(lambda T, x: x.view(-1)[:-3] + 1, BFLOAT),
    "add, shifted": case(lambda T, x: x[:, 1:] - x[:, :-1], X),
    "add, transposed": case(lambda T, x: x[: N // 2] + x[N // 2 :].T, HALF),
    "x * column": case(lambda T, x: x * x[:, :1], BFLOAT),
    "x + 3 channels": case(lambda T, x, c: x + c, Normal((1 << 24, 3)), Normal((3,))),
    "every other element": case(lambda T, x: x[:, ::2].abs(), X),
    "tanh in bfloat16": case(lambda T, x: x.tanh(), BFLOAT),
    "exp in float64": case(lambda T, x: x.exp(), Normal((N, 2048), "float64")),
    "square": case(lambda T, x: x**2, X),
    "integer remainder": case(lambda T, i: i % 7, Below(1000, (1 << 26,))),
    "to channels last": case(lambda T, x: x.view(-1, 64, 1024).mT.contiguous(), BFLOAT),
    "from 3 channels": case(lambda T, x: x.T.contiguous(), Normal((1 << 24, 3))),
    "cat of 8, dim 0": case(lambda T, x: T.cat(x.chunk(8)), BFLOAT),
    "cat of 64, dim 1": case(lambda T, x: T.cat(x.chunk(64, 1), 1), X),
    "cat of 128, dim 1": case(lambda T, x: T.cat(x.chunk(128, 1), 1), X),
    "cross products": case(lambda T, x: T.cross(x[1:], x[:-1], 1), Normal((1 << 24, 3))),
    "softmax of 64": case(lambda T, x: x.view(-1, 64).softmax(1), X),
    "softmax of 1,024, bfloat16": case(lambda T, x: x.view(-1, 1024).softmax(1), BFLOAT),
    "softmax of 32,768": case(lambda T, x: x.view(-1, 32768).softmax(1), X),
    "softmax dim 0": case(lambda T, x: x.softmax(0), X),
    "softmax of 8 long rows": case(lambda T, x: x.view(8, -1).softmax(1), X, tolerance=1e-3),
    "log_softmax of 50,257": case(lambda T, x: x.log_softmax(1), Normal((2048, 50257), "bfloat16")),
    "norm dim 0": case(lambda T, x: x.norm(dim=0), HALF),
    "norm of all": case(lambda T, x: x.norm(), X),
    "norm of 3": case(lambda T, x: x.norm(dim=1), Normal((1 << 24, 3))),
    "3-norm": case(lambda T, x: x.norm(p=3, dim=1), X),
    "rand in bfloat16": case(lambda T, x: T.rand_like(x)[:0], BFLOAT),
    "randint": case(lambda T, i: T.randint_like(i, 100)[:0], Below(1000, (1 << 26,))),
    "exponential": case(lambda T, x: x.clone().exponential_()[:0], X),
    "multinomial": case(lambda T, x: x.abs().multinomial(1)[:0], Normal((256, 128_256))),
    "cumsum of 64, bfloat16": case(lambda T, x: x.view(-1, 64).cumsum(1), BFLOAT, tolerance=0.05),
    "gather dim 0": case(lambda T, x, i: x.gather(0, i), HALF, Below(N, (2048, N // 2))),
    "index_select columns": case(lambda T, x, i: x.index_select(1, i), X, Below(N // 2, (4096,))),
    "median of all": case(lambda T, x: x.median(), X),
}

_POINTS, _TABLE = Normal((4096, 1024)), Normal((50257, 768), "bfloat16")

# Likewise, for the ops that have written kernels or go to cuBLAS.
WRITTEN_OPS = {
    "cumsum of a transpose": case(lambda T, x: x.T.cumsum(1), X, tolerance=1e-3),
    "cumsum of integers": case(lambda T, i: i.cumsum(0), Below(9, (1 << 26,))),
    "embedding": case(lambda T, w, i: w.index_select(0, i), _TABLE, Below(50257, (100_000,))),
    "index_add, float16": case(
        lambda T, x, i: T.zeros_like(x[:1000]).index_add_(0, i, x),
        Normal((1 << 18, 512), "float16"),
        Below(1000, (1 << 18,)),
        tolerance=0.02,
    ),
    "index_add, columns": case(
        lambda T, x, i: T.zeros_like(x[:, :100]).index_add_(1, i, x), X, Below(100, (N // 2,))
    ),
    "x[mask], bfloat16 transposed": case(lambda T, x: x.T[x.T > 0], BFLOAT),
    "bincount of a million bins": case(lambda T, i: T.bincount(i), Below(10**6, (1 << 26,))),
    "histc over its own range": case(lambda T, x: T.histc(x, 1000), X),
    "median columns": case(lambda T, x: x.median(0)[0], X),
    "kthvalue of 64": case(lambda T, x: x.kthvalue(9, 1)[0], Normal((1 << 19, 64))),
    "sort rows of 32": case(lambda T, x: x.sort(1)[0], Normal((1 << 20, 32))),
    "sort flat, int64": case(lambda T, i: i.sort(0)[0], Below(1 << 40, (1 << 25,))),
    "cdist of 1,024": case(lambda T, x: T.cdist(x, x + 1), _POINTS),
    "cdist of 3": case(lambda T, x: T.cdist(x, x + 1), Normal((8192, 3))),
    "cdist, p=1": case(lambda T, x: T.cdist(x, x + 1, 1.0), Normal((2048, 128))),
    "cdist, p=3": case(lambda T, x: T.cdist(x, x + 1, 3.0), Normal((2048, 128))),
    "matmul to 50,257": case(lambda T, x, w: x @ w.T, Normal((8192, 768), "bfloat16"), _TABLE),
    "matrix times vector": case(lambda T, x: x @ x[0], POINTS),
}

PROGRAMS = {
    "k-means step": case(kmeans_step, POINTS, tolerance=1e-3),
    "logistic, 20 steps": case(logistic_steps, POINTS, Normal((2_000_000,)), tolerance=1e-3),
    "heat, 10 steps": case(heat_steps, Normal((4096, 4096))),
    "option prices": case(option_prices, Normal((1 << 25,)), Normal((1 << 25,), scale=1.01)),
    "standardise, count outliers": case(count_outliers, POINTS, tolerance=1e-3),
    "top-p of 32 rows": case(top_p, Normal((32, 128_256))),
    "24 small layers": case(small_layers, Normal((8, 1024)), Normal((1024, 1024), scale=1 / 32)),
}

_TOKENS = Normal((8192, 2048), "bfloat16")
_WEIGHTS = [Normal((1 << 24,), scale=scale) for scale in (1, 2, 3, 4)]

# What large models do between their products.
VARIED_PROGRAMS = {
    "residual and RMS norm": case(
        residual_rms_norm, _TOKENS, _TOKENS._replace(scale=2), Normal((2048,), "bfloat16")
    ),
    "layer norm's gradient": case(
        layer_norm_gradient, Normal((N, 768)), Normal((N, 768), scale=2), Normal((768,))
    ),
    "batch norm, channels last": case(
        batch_norm_relu, Normal((128, 56, 56, 256), "bfloat16"), Normal((256,))
    ),
    "rotary embedding": case(
        rotate_halves, Normal((4, 2048, 32, 64), "bfloat16"), Normal((2048, 64), "bfloat16")
    ),
    "Adam step": case(adam_step, *_WEIGHTS),
    "cross entropy's gradient": case(
        softmax_gradient, Normal((2048, 50257), "bfloat16"), Normal((2048,))
    ),
}
