"""What layers over (batch, channels, *sizes) share."""

from teletensor._base.args import Size, as_ints
from teletensor._core.tensor import Tensor
from teletensor_protocol.layout import Shape


def per_dim(sizes: Size, count: int, what: str) -> Shape:
    """One size for each of `count` dimensions, from one for them all or from so many."""
    found = as_ints(sizes, what)
    if len(found) not in (1, count):
        raise ValueError(f"{what} must be an int or {count} of them, not {sizes}")
    return found * count if len(found) == 1 else found


def has_batch(input: Tensor, count: int) -> bool:
    """Whether a batch comes before the channels and the `count` dimensions that follow them."""
    rank = len(input._data.layout.shape)
    if rank not in (count + 1, count + 2):
        raise ValueError(f"expected {count + 1} dimensions, or {count + 2} with a batch")
    return rank == count + 2


def is_channels_last(input: Tensor) -> bool:
    _, _, shape, strides = input._data.layout
    return len(shape) > 3 and shape[1] > 1 and strides[1] == 1 and not input.is_contiguous()
