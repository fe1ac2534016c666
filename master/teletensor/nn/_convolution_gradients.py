"""The gradients of convolutions, for the input and for the weight."""

from teletensor._base.args import Size, as_ints, public
from teletensor._core.tensor import Tensor
from teletensor.nn._convolution import Convolution

__all__ = [
    "conv1d_input",
    "conv1d_weight",
    "conv2d_input",
    "conv2d_weight",
    "conv3d_input",
    "conv3d_weight",
]


def _sized(result: Tensor, size: Size) -> Tensor:
    if result.shape != as_ints(size, "a size"):
        raise ValueError(f"the gradient has shape {result.shape}, not {size}")
    return result


def _of_input(passes: Convolution, size: Size, weight: Tensor, grad: Tensor) -> Tensor:
    return _sized(passes.backward_input(grad, weight, as_ints(size, "a size")[2:]), size)


def _of_weight(passes: Convolution, input: Tensor, size: Size, grad: Tensor) -> Tensor:
    return _sized(passes.backward_weight(grad, input, as_ints(size, "a size")[2:]), size)


@public
def conv1d_input(
    input_size: Size,
    weight: Tensor,
    grad_output: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of the input of `conv1d`."""
    passes = Convolution.of(grad_output, weight, 1, stride, padding, dilation, groups)
    return _of_input(passes, input_size, weight, grad_output)


@public
def conv1d_weight(
    input: Tensor,
    weight_size: Size,
    grad_output: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of the weight of `conv1d`."""
    passes = Convolution.of(grad_output, input, 1, stride, padding, dilation, groups)
    return _of_weight(passes, input, weight_size, grad_output)


@public
def conv2d_input(
    input_size: Size,
    weight: Tensor,
    grad_output: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of the input of `conv2d`."""
    passes = Convolution.of(grad_output, weight, 2, stride, padding, dilation, groups)
    return _of_input(passes, input_size, weight, grad_output)


@public
def conv2d_weight(
    input: Tensor,
    weight_size: Size,
    grad_output: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of the weight of `conv2d`."""
    passes = Convolution.of(grad_output, input, 2, stride, padding, dilation, groups)
    return _of_weight(passes, input, weight_size, grad_output)


@public
def conv3d_input(
    input_size: Size,
    weight: Tensor,
    grad_output: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of the input of `conv3d`."""
    passes = Convolution.of(grad_output, weight, 3, stride, padding, dilation, groups)
    return _of_input(passes, input_size, weight, grad_output)


@public
def conv3d_weight(
    input: Tensor,
    weight_size: Size,
    grad_output: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of the weight of `conv3d`."""
    passes = Convolution.of(grad_output, input, 3, stride, padding, dilation, groups)
    return _of_weight(passes, input, weight_size, grad_output)
