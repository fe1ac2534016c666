"""`torch.autocast("tt")`: each op runs in the dtype that it would on CUDA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from teletensor.torch import _private
from teletensor.torch._private import NAME, Kernel, Operator

_KEY = f"Autocast{_private.KEY}"

_IN_HALF = """
    _convolution addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum linalg_multi_dot
    linalg_vecdot linear matmul mm mv prelu scaled_dot_product_attention
    _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
"""
_IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log1p log2 pow reciprocal rsqrt sinh softplus tan
    cdist cosine_similarity dist frobenius_norm logsumexp norm nuclear_norm pdist renorm
    group_norm layer_norm rms_norm
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div
    l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
    nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
"""
# These are told to give float32, which spares a copy of the input.
_GIVING_FLOAT32 = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum
"""
_IN_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and value.device.type == NAME
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _casting(op: Operator, choose: Callable[[tuple[Any, ...]], torch.dtype]) -> Kernel:
    def kernel(*args: object, **kwargs: object) -> object:
        dtype = choose(args)
        with _private.without_autocast():
            return op(*[_cast(each, dtype) for each in args], **kwargs)

    return kernel


def _half(args: tuple[object, ...]) -> torch.dtype:
    return torch.get_autocast_dtype(NAME)


def _widest(args: tuple[Any, ...]) -> torch.dtype:
    dtypes = [each.dtype for each in args if _is_eligible(each)]
    return functools.reduce(torch.promote_types, dtypes or [torch.float32])


def _giving_float32(op: Operator) -> Kernel:
    place, dtype = next(
        pair for pair in enumerate(_private.parameters(op)) if pair[1].name == "dtype"
    )

    def kernel(*args: object, **kwargs: object) -> object:
        if (dtype.is_keyword or len(args) <= place) and _is_eligible(args[0]):
            kwargs.setdefault("dtype", torch.float32)
        with _private.without_autocast():
            return op(*args, **kwargs)

    return kernel


def _refuse_cross_entropy(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast; use "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss, which include the sigmoid"
    )


def _operators(names: str) -> list[Operator]:
    return [
        op
        for name in names.split()
        for op in _private.overloads(name)
        if _private.is_dispatched(op)
        and not any(each.is_out or each.name == "out_dtype" for each in _private.parameters(op))
    ]


def register() -> None:
    _private.register_fallback(torch.library.fallthrough_kernel, _KEY)
    policies = [(_IN_HALF, _half), (_IN_FLOAT32, lambda args: torch.float32), (_IN_WIDEST, _widest)]
    for names, choose in policies:
        for op in _operators(names):
            _private.register(op, _casting(op, choose), _KEY)
    for op in _operators(_GIVING_FLOAT32):
        _private.register(op, _giving_float32(op), _KEY)
    _private.register(torch.ops.aten.binary_cross_entropy.default, _refuse_cross_entropy, _KEY)
