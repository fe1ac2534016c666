"""Adding elements at the edges. Counts come in pairs, (before, after), from the last dim back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from teletensor._base.args import as_ints, public
from teletensor._core.tensor import Tensor
from teletensor._ops.creation import arange
from teletensor._ops.indexing import cat
from teletensor_protocol.dtypes import Number
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops.rules import resized

__all__ = ["constant_pad_nd"]


def _edges(input: Tensor, pad: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """(dim, before, after) for each dimension that changes."""
    counts, shape = as_ints(pad, "pad"), input._data.layout.shape
    if len(counts) % 2 or len(counts) > 2 * len(shape):
        raise ValueError(f"pad must be pairs, for at most {len(shape)} dimensions, not {counts}")
    for dim, before, after in zip(range(len(shape))[::-1], counts[::2], counts[1::2], strict=False):
        if shape[dim] + before + after < 0:
            raise ValueError(f"{counts} would remove more than all of dim {dim}")
        if before or after:
            yield dim, before, after


def _cropped(input: Tensor, dim: int, before: int, after: int) -> Tensor:
    start, dropped = max(-before, 0), max(-before, 0) + max(-after, 0)
    return input.narrow(dim, start, input.shape[dim] - dropped)


@public
def constant_pad_nd(input: Tensor, pad: Sequence[int], value: Number = 0) -> Tensor:
    """`nn.functional.pad` with a constant."""
    shape, inside = input._data.layout.shape, [slice(None)] * input.ndim
    for dim, before, after in list(_edges(input, pad)):
        shape = resized(shape, dim, shape[dim] + before + after)
        input = _cropped(input, dim, before, after)
        inside[dim] = slice(max(before, 0), max(before, 0) + input.shape[dim])
    if shape == input.shape:
        return input.clone()
    if (cut := input.sharded_dim) is not None and shape[cut] > input.shape[cut]:
        # The end shards grow. A new tensor would be cut elsewhere, and the rows would have to move.
        counts = inside[cut].start, shape[cut] - inside[cut].stop
        ends = zip((input.shards[0], input.shards[-1]), counts, strict=True)
        first, last = (x.new_full(resized(x.shape, cut, count), value) for x, count in ends)
        input, inside[cut] = cat([first, input, last], cut), slice(None)
        if shape == input.shape:
            return input
    result = input.new_full(shape, value)
    result[tuple(inside)] = input
    return result


def _reflected(x: Tensor, before: int, after: int) -> list[Tensor]:
    if max(before, after) >= len(x):
        raise ValueError(f"a reflection of {len(x)} elements adds at most {len(x) - 1}")
    return [x[1 : before + 1][::-1], x, x[-2::-1][:after]]


def _replicated(x: Tensor, before: int, after: int) -> list[Tensor]:
    if not len(x):
        raise ValueError("an empty dimension has no edge to replicate")
    return [x[:1].expand(before, *x.shape[1:]), x, x[-1:].expand(after, *x.shape[1:])]


def _circular(x: Tensor, before: int, after: int) -> list[Tensor]:
    if max(before, after) > len(x):
        raise ValueError(f"circular padding of {len(x)} elements adds at most as many")
    return [x[len(x) - before :], x, x[:after]]


_MODES = {"reflect": _reflected, "replicate": _replicated, "circular": _circular}


@public
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """Adds (before, after) elements to the last dimension, then to the one before it, and so on.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative count removes elements.
    """
    if mode == "constant":
        return constant_pad_nd(input, pad, 0 if value is None else value)
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {('constant', *_MODES)}, not {mode!r}")
    if value:
        raise ValueError(f"mode {mode!r} takes no value")
    result = input
    for dim, before, after in _edges(input, pad):
        if mode == "circular":  # As in PyTorch, only this mode removes before it adds.
            result = _cropped(result, dim, before, after)
        parts = _MODES[mode](result.movedim(dim, 0), max(before, 0), max(after, 0))
        result = cat([part.movedim(0, dim) for part in parts], dim)
        if mode != "circular":
            result = _cropped(result, dim, before, after)
    return input.clone() if result is input else result.contiguous()


def pad_backward(grad: Tensor, shape: Shape, counts: Sequence[int], mode: str) -> Tensor:
    """The gradient of the input of `pad`, which has `shape`, in a mode that repeats elements."""
    for dim, before, after in zip(range(len(shape))[::-1], counts[::2], counts[1::2], strict=False):
        sources = pad(arange(shape[dim], device=grad.device), (before, after), mode)
        grad = grad.new_zeros(resized(grad.shape, dim, shape[dim])).index_add_(dim, sources, grad)
    return grad
