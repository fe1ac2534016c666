"""Each everyday op on each of a dozen awkward matrices, and the programs at other sizes."""

import functools
from typing import NamedTuple

import everyday_cases as everyday
from everyday_cases import Below, Normal, case


class Matrix(NamedTuple):
    rows: int
    columns: int
    dtype: str = "float32"
    view: str = ""

    def __str__(self):
        return f"{self.rows}x{self.columns} {self.dtype} {self.view}".strip()


MATRICES = [
    Matrix(4099, 8209),
    Matrix(8209, 4099, "bfloat16"),
    Matrix(3001, 5003, "float64"),
    Matrix(5000, 6000, view="transposed"),
    Matrix(6000, 5000, "float16", "sliced"),
    Matrix(4_000_037, 7),
    Matrix(300_007, 100, "float16"),
    Matrix(5, 6_000_011),
    Matrix(96, 300_000, "bfloat16"),
    Matrix(40_000, 768),
    Matrix(2000, 3000),
    Matrix(1000, 1001),
]

# Each takes the library and the matrix.
UNARY = {
    "x + x": lambda T, x: x + x,
    "x * 2": lambda T, x: x * 2,
    "x + row": lambda T, x: x + x[0],
    "sigmoid": lambda T, x: x.sigmoid(),
    "where": lambda T, x: T.where(x > 0, x, 0.0),
    "clamp": lambda T, x: x.clamp(-1, 1),
    "cast": lambda T, x: x.float() if x.dtype == T.bfloat16 else x.bfloat16(),
    "transpose copy": lambda T, x: (x if x.T.is_contiguous() else x.T).contiguous(),
    "sort flat": lambda T, x: x.flatten().sort(0)[0],
    "cumsum flat": lambda T, x: x.flatten().float().cumsum(0),
    "x[mask]": lambda T, x: x[x > 1],
    "histc": lambda T, x: T.histc(x if x.dtype == T.float64 else x.float(), 100, -4, 4),
    "randn": lambda T, x: T.randn_like(x)[:0],
}
GAMMAS = {
    "digamma": lambda T, x: T.digamma(x.abs() + 1),
    "zeta": lambda T, x: T.special.zeta(x.abs() + 2, x.abs() + 1),
    "igamma": lambda T, x: T.igamma(x.abs() + 0.1, x.abs()),
}
# These take a dimension too,
ALONG = {
    "cat": lambda T, x, dim: T.cat([x, x], dim),
    "softmax": lambda T, x, dim: x.softmax(dim),
    "logsumexp": lambda T, x, dim: x.logsumexp(dim),
    "norm": lambda T, x, dim: x.norm(dim=dim),
    "cumsum": lambda T, x, dim: x.cumsum(dim),
    "sort": lambda T, x, dim: x.sort(dim)[0],
    "median": lambda T, x, dim: x.median(dim)[0],
}
# and these also as many indices as that dimension is long.
INDEXED = {
    "index_select": lambda T, x, dim, i: x.index_select(dim, i),
    "gather": lambda T, x, dim, i: x.gather(dim, (i if dim else i[:, None]).expand(x.shape)),
    "index_add": lambda T, x, dim, i: T.zeros_like(x).index_add_(dim, i, x),
}
# PyTorch sums halves in their own precision here, so its result is no reference.
_ROUGH = {"float16": 2, "bfloat16": 2, "float32": 2e-3}


def _on(matrix, function, *indices, dim=None, tolerance=0):
    rows, columns, dtype, view = matrix
    shape = {"": (rows, columns), "transposed": (columns, rows), "sliced": (rows, columns + 3)}
    dims = () if dim is None else (dim,)

    def call(T, x, *indices):
        x = x.T if view == "transposed" else x[:, 1:-2] if view else x
        return function(T, x, *dims, *indices)

    return case(call, Normal(shape[view], dtype), *indices, tolerance=tolerance)


def _ops():
    for matrix in MATRICES:
        for name, function in UNARY.items():
            yield f"{name}, {matrix}", _on(matrix, function, tolerance=2e-3 * ("cumsum" in name))
        for dim in (0, 1):
            on = functools.partial(_on, matrix, dim=dim)
            for name, function in ALONG.items():
                tolerance = _ROUGH.get(matrix.dtype, 0) * (name == "cumsum")
                yield f"{name} dim {dim}, {matrix}", on(function, tolerance=tolerance)
            for name, function in INDEXED.items():
                indices = Below(matrix[dim], (matrix[dim],))
                yield f"{name} dim {dim}, {matrix}", on(function, indices)
    for length in (1 << 15, 100_000, 300_000, 1 << 20, 1 << 25):
        kinds = {dtype: Normal((length,), dtype) for dtype in ("float16", "float32", "float64")}
        for name, kind in {**kinds, "int64": Below(1 << 62, (length,))}.items():
            yield f"sort flat, {length} {name}", case(UNARY["sort flat"], kind)
    for name, function in GAMMAS.items():
        yield name, case(function, Normal((1 << 22,)))
    for bins, count in [(2, 30_000_001), (10_000, 9_000_011), (300_000, 5_000_011)]:
        yield f"bincount of {bins} bins", case(lambda T, i: T.bincount(i), Below(bins, (count,)))
    for shape in [(5003, 17), (3001, 300), (1000, 4099), (16, 1000, 64)]:
        yield f"cdist, {shape}", case(lambda T, x: T.cdist(x, x + 1), Normal(shape))
    for dtype in ("float32", "float16", "bfloat16", "float64"):
        for shape in [(3001, 2003), (4096, 1024), (64, 1 << 18), (96, 333, 80), (8, 2048, 128)]:
            factor = Normal(shape, dtype, shape[-1] ** -0.5)
            yield f"matmul, {shape} {dtype}", case(lambda T, m: m @ m.mT, factor)


SWEPT_OPS = dict(_ops())


def _programs():
    for shape in [(500_009, 100), (3_000_017, 7), (60_000, 784)]:
        points, labels = Normal(shape), Normal(shape[:1])
        yield f"k-means step, {shape}", case(everyday.kmeans_step, points, tolerance=1e-2)
        yield f"logistic, {shape}", case(everyday.logistic_steps, points, labels, tolerance=1e-3)
        yield f"outliers, {shape}", case(everyday.count_outliers, points, tolerance=1e-3)
    for grid in [Normal((3001, 5003), "float64"), Normal((2000, 2000)), Normal((500_000, 33))]:
        yield f"heat, {grid.shape} {grid.dtype}", case(everyday.heat_steps, grid)
    for prices in [Normal((9_000_011,), "float64"), Normal((3_000_017,))]:
        strikes = prices._replace(scale=1.01)
        yield f"option prices, {prices.dtype}", case(everyday.option_prices, prices, strikes)
    for shape in [(1, 50_257), (256, 32_000), (7, 262_147)]:
        yield f"top-p, {shape}", case(everyday.top_p, Normal(shape))
    for rows, width in [(1, 4096), (777, 1000)]:
        inputs = Normal((rows, width)), Normal((width, width), scale=width**-0.5)
        yield f"24 layers, {(rows, width)}", case(everyday.small_layers, *inputs)


SWEPT_PROGRAMS = dict(_programs())
