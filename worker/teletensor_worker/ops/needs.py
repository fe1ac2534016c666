"""How much scratch memory an op's function on arrays takes, at most and in bytes.

A function that works in blocks by itself, sized by `scratch.room`, takes none that counts here.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.ops import (
    Attrs,
    Family,
    Op,
    elementwise,
    fourier,
    indexing,
    linalg,
    order,
    random,
    reduction,
    scan,
    selection,
)
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda import cufft
from teletensor_worker.ops.keys import sorting_bytes

POOLING_BYTES = 64  # For each cell of a plane.
_SVD_WORKSPACE = 320  # Elements for each row. cuSOLVER takes over 256, however narrow the matrix.


class Work(NamedTuple):
    """A call of an op's function, or a part of one."""

    op: Op
    outputs: Sequence[Array]
    inputs: Sequence[Array | Number]
    attrs: Attrs

    @property
    def arrays(self) -> list[Array]:
        return [x for x in (*self.outputs, *self.inputs) if not isinstance(x, Number)]


Estimate: TypeAlias = Callable[[Backend, Work], int]


def _copies(count: float, *, least: DType = dtypes.float32) -> Estimate:
    """So many temporaries of the size of the largest operand, in its dtype or in `least`."""

    def estimate(backend: Backend, work: Work) -> int:
        width = max(least.itemsize, *(x.dtype.itemsize for x in work.arrays))
        if any(x.dtype.kind == "c" for x in work.arrays):
            width = max(width, 2 * least.itemsize)
        return int(count * width * max(x.size for x in work.arrays))

    return estimate


def _none(backend: Backend, work: Work) -> int:
    return 0


def _elementwise(backend: Backend, work: Work) -> int:
    """Ufuncs convert in small buffers, and formulas go in blocks. These convert all at once."""
    converts = work.op in (elementwise.copy, elementwise.where, elementwise.masked_fill)
    if not converts and work.outputs[0].dtype != dtypes.bool_:
        return 0
    if work.op is elementwise.copy and isinstance(work.inputs[0], Number):
        return 0
    kinds = {x.dtype for x in work.arrays} - {dtypes.bool_}
    is_plain = len(kinds) < 2 and not kinds & {*dtypes.HALF, *dtypes.COMPLEX}
    return 0 if is_plain else _copies(2, least=dtypes.float64)(backend, work)


def _reduction(backend: Backend, work: Work) -> int:
    x, out = work.arrays[-1], work.outputs[0]
    if x.dtype.kind == "c" and work.attrs.get("dtype") is None:
        return int(x.nbytes)
    return 0 if x.dtype == out.dtype and x.dtype.kind != "c" else 64 * int(out.size)


def is_ready(x: Array, dtype: DType) -> bool:
    """Whether a product can take `x` as it lies."""
    if x.dtype != dtype or x.ndim < 2:
        return bool(x.dtype == dtype)
    (down, across), (rows, columns), size = x.strides[-2:], x.shape[-2:], dtype.itemsize
    by_rows = across == size and (down >= columns * size or rows == 1)
    return bool(by_rows or (down == size and (across >= rows * size or columns == 1)))


def _product(backend: Backend, work: Work) -> int:
    out, a, b, *addends = work.arrays
    dtype = dtypes.widen_half(out.dtype)
    results = 5 if work.op is linalg.affine else dtype != out.dtype
    sizes = (x.size for x in (a, b, *addends) if not is_ready(x, dtype))
    return int(dtype.itemsize * (sum(sizes) + results * out.size))


def _lapack(backend: Backend, work: Work) -> int:
    """NumPy works in double precision, and copies each matrix into and out of Fortran's order."""
    least = dtypes.float64 if backend.gpu is None else dtypes.float32
    is_iterative = work.op.name.startswith(("svd", "eig", "pinv", "lstsq"))
    need = _copies(10 if is_iterative else 6, least=least)(backend, work)
    if backend.gpu is not None and work.op.name.startswith(("svd", "pinv", "lstsq")):
        a = work.arrays[len(work.outputs)]
        need += max(a.shape[-2:]) * _SVD_WORKSPACE * max(a.dtype.itemsize, 4)
    return need


def _fourier(backend: Backend, work: Work) -> int:
    tables = cufft.table_bytes(work.attrs["n"], work.outputs[0].dtype) if backend.gpu else 0
    return _copies(8)(backend, work) + tables


def _topk(backend: Backend, work: Work) -> int:
    (values, _, x), length = work.arrays, work.arrays[-1].shape[work.attrs["dim"]]
    width = 2 * (x.dtype.itemsize + 4) if backend.gpu else 5 * x.dtype.itemsize + 16
    # The CPU takes long lines one at a time. Selecting keeps a few times k candidates of each.
    lines = x.size // max(length, 1) if backend.gpu else 1
    return int(width * lines * min(length, 4 * values.shape[work.attrs["dim"]]))


def _one_line(backend: Backend, work: Work) -> int:
    x = work.arrays[-1]
    in_place = work.op is selection.sort_values and backend.gpu is None
    return 0 if in_place else int(x.shape[-1]) * sorting_bytes(backend, x.dtype)


def _picking(backend: Backend, work: Work) -> int:
    out, _, *indices = work.arrays
    return int(out.nbytes) + 16 * len(indices) * math.prod(
        np.broadcast_shapes(*(i.shape for i in indices))
    )


def _searching(backend: Backend, work: Work) -> int:
    return 80 * int(work.outputs[0].size)


def _pooling(backend: Backend, work: Work) -> int:
    """The CPU takes large planes one at a time."""
    plane = max(math.prod(x.shape[-2:]) for x in work.arrays)
    return 0 if backend.gpu else POOLING_BYTES * int(plane)


def _sampling(backend: Backend, work: Work) -> int:
    """The CPU takes a block of rows at a time."""
    return 72 * max(int(x.size if backend.gpu else x.shape[-1]) for x in work.arrays)


def _sparse(backend: Backend, work: Work) -> int:
    """They sort the entries' coordinates."""
    return 64 * max(int(x.shape[-1]) for x in work.arrays if x.dtype in dtypes.INTEGER and x.ndim)


_BY_FAMILY: dict[Family, Estimate] = {
    Family.ELEMENTWISE: _elementwise,
    Family.REDUCTION: _reduction,
    Family.POOLING: _pooling,
    Family.LINALG: _lapack,
    Family.SPARSE: _sparse,
}
_BY_OP: dict[Op, Estimate] = {
    **dict.fromkeys((reduction.norm, reduction.logsumexp), _copies(3)),
    **dict.fromkeys((scan.softmax, scan.log_softmax), _copies(3)),
    **dict.fromkeys((fourier.fft, fourier.rfft, fourier.irfft), _fourier),
    **dict.fromkeys((linalg.matmul, linalg.affine), _product),
    **dict.fromkeys((selection.sort_values, selection.mode), _one_line),
    **dict.fromkeys((indexing.index, indexing.index_select), _picking),
    random.randperm: _copies(9, least=dtypes.float64),
    random.multinomial: _sampling,
    linalg.cross: _copies(4),
    linalg.cdist: _none,
    order.topk: _topk,
    order.searchsorted: _searching,
}


def estimator(op: Op) -> Estimate:
    return _BY_OP.get(op) or _BY_FAMILY.get(op.family, _none)
