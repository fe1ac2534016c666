"""Convolutions and their transposes. A GPU runs them on cuDNN."""

from __future__ import annotations

from typing import NamedTuple

from teletensor._base.args import Size, as_int, public
from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor._ops.padding import constant_pad_nd
from teletensor.nn._spatial import has_batch, is_channels_last, per_dim
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import convolution as rows

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


class Convolution(NamedTuple):
    """The three passes of one convolution, on tensors that have a batch.

    With `channels_last`, results are views in which the channels lie side by side.
    """

    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    channels_last: bool = False
    tf32: bool = False

    @staticmethod
    def of(
        a: Tensor, b: Tensor, count: int, stride: Size, padding: Size, dilation: Size, groups: int
    ) -> Convolution:
        """Reads a user's arguments. As in PyTorch, one channels-last operand makes it so."""
        return Convolution(
            per_dim(stride, count, "stride"),
            per_dim(padding, count, "padding"),
            per_dim(dilation, count, "dilation"),
            as_int(groups, "groups"),
            is_channels_last(a) or is_channels_last(b),
        )

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _biased(self._run(rows.convolution, input, weight), bias)

    def backward_input(self, grad: Tensor, weight: Tensor, sizes: Shape) -> Tensor:
        return self._run(rows.convolution_backward_input, grad, weight, sizes=sizes)

    def backward_weight(self, grad: Tensor, input: Tensor, kernel: Shape) -> Tensor:
        return self._run(rows.convolution_backward_weight, grad, input, kernel=kernel)

    def transposed(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, output_padding: Shape
    ) -> Tensor:
        if input.ndim != weight.ndim:
            raise ValueError(f"the weight must have {input.ndim} dimensions")
        if input.shape[1] != len(weight):
            raise ValueError(f"the weight expects {len(weight)} channels, not {input.shape[1]}")
        sizes, missing = [], []
        steps = zip(input.shape[2:], weight.shape[2:], *self[:3], output_padding, strict=True)
        for size, kernel, stride, padding, dilation, extra in steps:
            if not 0 <= extra < max(stride, dilation):
                raise ValueError("output_padding must be less than the stride or the dilation")
            sizes.append((size - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1)
            missing.append(extra // max(stride, 1))  # Windows that no element of the input fills.
        if min(sizes) < 1:
            raise ValueError(f"the result would have sizes {tuple(sizes)}")
        if any(missing):
            input = _padded_at_end(input, missing)
        return _biased(self.backward_input(input, weight, tuple(sizes)), bias)

    def _run(self, op: Op, a: Tensor, b: Tensor, **sizes: Shape) -> Tensor:
        if not self.channels_last:
            return call(op, [a, b], self._asdict() | sizes)[0]
        # In a program these copies join the steps that make the operands.
        operands = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in (a, b)]
        return call(op, operands, self._asdict() | sizes)[0].movedim(-1, 1)


def _padded_at_end(input: Tensor, counts: list[int]) -> Tensor:
    return constant_pad_nd(input, [side for count in counts[::-1] for side in (0, count)])


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    if bias._data.layout.shape != result.shape[1:2]:
        raise ValueError(f"the bias must have shape {result.shape[1:2]}")
    return result.add_(bias.reshape(len(bias), *[1] * (result.ndim - 2)))


def _convolve(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
) -> Tensor:
    x = input if has_batch(input, count) else input.unsqueeze(0)
    given = 0 if isinstance(padding, str) else padding
    passes = Convolution.of(x, weight, count, stride, given, dilation, groups)
    if isinstance(padding, str) and padding != "valid":
        if padding != "same" or set(passes.stride) != {1}:
            raise ValueError("padding must be sizes, 'valid' or, with a stride of 1, 'same'")
        totals = [d * (k - 1) for d, k in zip(passes.dilation, weight.shape[2:], strict=False)]
        passes = passes._replace(padding=tuple(total // 2 for total in totals))
        if any(odd := [total % 2 for total in totals]):
            x = _padded_at_end(x, odd)
    result = passes.forward(x, weight, bias)
    return result if input.ndim == result.ndim else result[0]


def _transpose(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Tensor:
    x = input if has_batch(input, count) else input.unsqueeze(0)
    passes = Convolution.of(x, weight, count, stride, padding, dilation, groups)
    result = passes.transposed(x, weight, bias, per_dim(output_padding, count, "output_padding"))
    return result if input.ndim == result.ndim else result[0]


@public
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates ([N,] C, L) with filters (K, C / groups, *kernel)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@public
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates ([N,] C, H, W) with filters (K, C / groups, *kernel)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@public
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates ([N,] C, D, H, W) with filters (K, C / groups, *kernel)."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


@public
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose of `conv1d`, with filters (C, K / groups, *kernel)."""
    return _transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@public
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose of `conv2d`, with filters (C, K / groups, *kernel)."""
    return _transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@public
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose of `conv3d`, with filters (C, K / groups, *kernel)."""
    return _transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
