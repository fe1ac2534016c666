"""Products of matrices."""

from __future__ import annotations

import torch

import teletensor as tt
from teletensor._core.dispatch import call, is_offered
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.ops import linalg


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _operands(a: tt.Tensor, b: tt.Tensor, result: Result) -> list[tt.Tensor]:
    if a.dtype != b.dtype:
        raise RuntimeError(f"expected both factors to have one dtype, not {a.dtype} and {b.dtype}")
    return [a.to(result.dtype), b.to(result.dtype)]


def _is_tf32(a: tt.Tensor) -> bool:
    return a.dtype == dtypes.float32 and _allows_tf32() and is_offered(linalg.affine, a)


@lowers("mm.*", "bmm.*", "mv", "dot", settings=_allows_tf32)
def matmul(a: tt.Tensor, b: tt.Tensor, *, result: Result) -> tt.Tensor:
    if _is_tf32(a):
        attrs = {"alpha": 1.0, "activation": "none", "tf32": True}
        return call(linalg.affine, _operands(a, b, result), attrs)[0]
    return tt.matmul(*_operands(a, b, result))


@lowers("addmm.*", "baddbmm.*", settings=_allows_tf32)
def addmm(
    x: tt.Tensor, a: tt.Tensor, b: tt.Tensor, *, beta: Number, alpha: Number, result: Result
) -> tt.Tensor:
    a, b = _operands(a, b, result)
    if _is_tf32(a) and beta == alpha == 1:
        attrs = {"alpha": 1.0, "activation": "none", "tf32": True}
        return call(linalg.affine, [a, b, x], attrs)[0]
    return (tt.addmm if a.ndim == 2 else tt.baddbmm)(x, a, b, beta=beta, alpha=alpha)


@lowers("_int_mm")
def int_mm(a: tt.Tensor, b: tt.Tensor, *, result: Result) -> tt.Tensor:
    return a.to(result.dtype) @ b.to(result.dtype)


lowers("addbmm")(tt.addbmm)
lowers("addmv")(tt.addmv)
lowers("linalg_cross")(tt.linalg.cross)
