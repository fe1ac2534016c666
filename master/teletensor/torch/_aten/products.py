"""Products of matrices."""

from __future__ import annotations

import math

import torch

import teletensor as tt
from teletensor._core.dispatch import call, is_offered
from teletensor._ops.padding import constant_pad_nd
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import linalg

_TF32 = {"alpha": 1.0, "activation": "none", "tf32": True}
_LEAST_PADDED_SIZE = 128
_LEAST_PADDED_WORK = 1 << 31


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _operands(a: tt.Tensor, b: tt.Tensor, result: Result) -> list[tt.Tensor]:
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected both factors to have one dtype, not {a.dtype} and {b.dtype}")
    return [a.to(result.dtype), b.to(result.dtype)]


def _is_tf32(a: tt.Tensor) -> bool:
    return a.dtype == dtypes.float32 and _allows_tf32() and is_offered(linalg.affine, a)


def _paddings(a: tt.Tensor, b: tt.Tensor) -> list[int]:
    """How much to add to the rows, the inner size and the columns of a large product.

    Tensor cores read 16 bytes at a time. With rows of another length, as a vocabulary of 50,257
    gives, a product takes several times as long as it does with the copies that pad them.
    """
    sizes = (*a.shape, b.shape[1])
    if a.dtype not in dtypes.HALF and not _is_tf32(a):
        return [0, 0, 0]
    is_large = min(sizes) >= _LEAST_PADDED_SIZE and math.prod(sizes) >= _LEAST_PADDED_WORK
    are_innermost = (a.stride(0) == 1, a.stride(1) == 1 or b.stride(0) == 1, True)
    unit = 16 // a.dtype.itemsize
    return [
        -size % unit * (is_large and inner)
        for size, inner in zip(sizes, are_innermost, strict=True)
    ]


def _padded(x: tt.Tensor, rows: int, columns: int) -> tt.Tensor:
    if x.stride(0) == 1 != x.stride(1):
        return _padded(x.T, columns, rows).T
    return constant_pad_nd(x, (0, columns, 0, rows)) if rows or columns else x


@lowers("mm.*", "bmm.*", "mv", "dot", settings=_allows_tf32)
def matmul(a: tt.Tensor, b: tt.Tensor, *, result: Result) -> tt.Tensor:
    a, b = _operands(a, b, result)
    if a.ndim == b.ndim == 2 and any(extra := _paddings(a, b)):
        product = matmul(_padded(a, *extra[:2]), _padded(b, *extra[1:]), result=result)
        return product[: len(a), : b.shape[1]]
    return call(linalg.affine, [a, b], _TF32)[0] if _is_tf32(a) else a @ b


@lowers("addmm.*", "baddbmm.*", settings=_allows_tf32)
def addmm(
    x: tt.Tensor, a: tt.Tensor, b: tt.Tensor, *, beta: Number, alpha: Number, result: Result
) -> tt.Tensor:
    a, b = _operands(a, b, result)
    if beta == alpha == 1 and a.ndim == 2 and any(_paddings(a, b)):
        return matmul(a, b, result=result) + x
    if beta == alpha == 1 and _is_tf32(a):
        return call(linalg.affine, [a, b, x], _TF32)[0]
    return (tt.addmm if a.ndim == 2 else tt.baddbmm)(x, a, b, beta=beta, alpha=alpha)


@lowers("_int_mm")
def int_mm(a: tt.Tensor, b: tt.Tensor, *, result: Result) -> tt.Tensor:
    return a.to(result.dtype) @ b.to(result.dtype)


lowers("addbmm")(tt.addbmm)
lowers("addmv")(tt.addmv)
lowers("linalg_cross")(tt.linalg.cross)
