"""Copying, converting, moving and resizing."""

from __future__ import annotations

import builtins
import enum
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from teletensor._base import host
from teletensor._base.args import Size, as_int, as_ints, public
from teletensor._core.backing import Placement
from teletensor._core.captures import replace_data
from teletensor._core.dispatch import Value, call, like, placement, wrap
from teletensor._core.tensor import Tensor
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import elementwise

__all__ = ["channels_last", "channels_last_3d", "clone", "contiguous_format", "preserve_format"]


class MemoryFormat(enum.Enum):
    """The order of a new tensor's dimensions in memory. Only the last two are not row-major."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


contiguous_format, preserve_format, channels_last, channels_last_3d = MemoryFormat


def _wants_channels_last(input: Tensor, memory_format: MemoryFormat) -> builtins.bool:
    if not isinstance(memory_format, MemoryFormat):
        raise TypeError(f"memory_format must be such as tt.channels_last, not {memory_format!r}")
    rank = {channels_last: 4, channels_last_3d: 5}.get(memory_format)
    if rank not in (None, input.ndim):
        raise ValueError(f"{memory_format.name} needs {rank} dimensions")
    return rank is not None


@public
def clone(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """A contiguous copy, in a storage of its own."""
    if memory_format is not preserve_format and _wants_channels_last(input, memory_format):
        return clone(input.movedim(1, -1)).movedim(-1, 1)
    dtype, _, shape, _ = input._data.layout
    return call(elementwise.copy, [input], {"shape": shape, "dtype": dtype})[0]


def as_source(value: Value, target: Tensor) -> Tensor | Number:
    """Makes ready a value that is to be stored in `target`."""
    if isinstance(value, Tensor):
        return value
    dtype = target._data.layout.dtype
    if isinstance(value, Number | np.generic):
        return host.as_element(value, dtype)
    return wrap(target.device._upload(*host.as_array(value, dtype)))


def _names_device(value: object) -> builtins.bool:
    """As PyTorch would. Such a value is then refused as a device, and not as a dtype."""
    named = isinstance(value, str) or type(value).__name__ == "device"
    return named and str(value).partition(":")[0] in ("cpu", "cuda", "mps", "tt")


class Methods:
    __slots__ = ()

    clone = clone

    def contiguous(self: Tensor, *, memory_format: MemoryFormat = contiguous_format) -> Tensor:
        """This tensor if it is in row-major order, or in the order given; else a copy that is."""
        if memory_format is not contiguous_format and _wants_channels_last(self, memory_format):
            packed = self.movedim(1, -1).is_contiguous()
            return self if packed else self.clone(memory_format=memory_format)
        return self if self.is_contiguous() else self.clone()

    @public
    def copy_(self: Tensor, src: Value, non_blocking: builtins.bool = False) -> Tensor:
        """Overwrites the elements with `src`, broadcast and converted as needed.

        `non_blocking` has no effect: the call returns once `src` may be changed.
        """
        call(elementwise.copy, [as_source(src, self)], like(self), target=self)
        return self

    @public
    def fill_(self: Tensor, value: Number | Tensor) -> Tensor:
        """Sets every element to a number, or to the value of a tensor of rank 0."""
        if not isinstance(value, Tensor):
            return self.copy_(host.as_number(value))
        if value.ndim:
            raise ValueError("the value must be a number or a tensor of rank 0")
        return self.copy_(value)

    def zero_(self: Tensor) -> Tensor:
        """Sets every element to zero."""
        return self.fill_(0)

    @public
    def resize_(self: Tensor, *size: Size, strides: Sequence[builtins.int] | None = None) -> Tensor:
        """Lays a new shape over the same storage, from the same offset. No data moves.

        The storage grows if it must, and never shrinks; new bytes are zero, and other views follow
        it. A missing or negative stride is filled in as for a contiguous tensor. It waits only when
        the storage outgrows its spare capacity, and if it raises then nothing has changed.
        """
        given = None if strides is None else as_ints(strides, "a stride")
        replace_data(self, self._data.resize(as_ints(size, "a size"), given))
        return self

    @public
    def resize_as_(self: Tensor, other: Tensor) -> Tensor:
        """Resizes to the shape of `other`."""
        return self.resize_(other._data.layout.shape)

    @public
    def set_(
        self: Tensor,
        source: Tensor | None = None,
        storage_offset: builtins.int = 0,
        size: Size | None = None,
        stride: Sequence[builtins.int] | None = None,
    ) -> Tensor:
        """Makes this tensor a view of the storage of `source`, or with no source an empty tensor.

        Without a `size` it is the same view as `source`. With one, it starts `storage_offset`
        elements after `source` does, and the storage grows if it must, as for `resize_`.
        """
        data = (self.new_empty(0) if source is None else source)._data
        dtype, start, _, _ = data.layout
        if dtype != self.dtype:
            raise TypeError(f"the source must have dtype {self.dtype}, not {dtype}")
        if data.device != self.device:
            raise ValueError(f"the source is on {data.device}, not {self.device}")
        if (offset := as_int(storage_offset, "storage_offset")) < 0:
            raise ValueError(f"storage_offset cannot be negative, as {offset} is")
        if size is not None:
            moved = wrap(data.restride(Layout(dtype, start + offset, (0,), (1,))))
            data = moved.resize_(size, strides=stride)._data
        elif offset or stride is not None:
            raise TypeError("a storage_offset or a stride needs a size")
        replace_data(self, data)
        return self

    @public
    def to(
        self: Tensor,
        *where: Placement | DTypeLike | Tensor | builtins.bool,
        device: Placement | None = None,
        dtype: DTypeLike | None = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        memory_format: MemoryFormat = preserve_format,
    ) -> Tensor:
        """Moves to a device, converts to a dtype, or both; given a tensor, matches it in both.

        If there is nothing to do it returns this tensor, unless `copy` is set. `non_blocking` has
        no effect. Both may also follow by position.
        """
        place: Any = device
        flags = [each for each in where[1:] if isinstance(each, builtins.bool)]
        copy = flags[1] if len(flags) > 1 else copy
        for each in where[: len(where) - len(flags)]:
            if isinstance(each, Tensor):
                place, dtype = each.device, each.dtype
            elif isinstance(each, Placement | numbers.Integral) or _names_device(each):
                place = each
            elif not isinstance(each, builtins.bool):
                dtype = each
        new_dtype = self.dtype if dtype is None else host.as_dtype(dtype)
        moves = place is not None and not placement(place)._holds(self._data)
        result = self
        if new_dtype != self.dtype or (copy and not moves):
            result = call(elementwise.copy, [self], {"shape": self.shape, "dtype": new_dtype})[0]
        result = wrap(result._data.move(placement(place))) if moves else result
        if memory_format is preserve_format:
            return result
        return result.contiguous(memory_format=memory_format)

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        """`to`, with the dtype of `other`."""
        return self.to(other.dtype)

    def half(self: Tensor) -> Tensor:
        """`to(tt.float16)`."""
        return self.to(dtypes.float16)

    def bfloat16(self: Tensor) -> Tensor:
        """`to(tt.bfloat16)`."""
        return self.to(dtypes.bfloat16)

    def float(self: Tensor) -> Tensor:
        """`to(tt.float32)`."""
        return self.to(dtypes.float32)

    def double(self: Tensor) -> Tensor:
        """`to(tt.float64)`."""
        return self.to(dtypes.float64)

    def int(self: Tensor) -> Tensor:
        """`to(tt.int32)`."""
        return self.to(dtypes.int32)

    def long(self: Tensor) -> Tensor:
        """`to(tt.int64)`."""
        return self.to(dtypes.int64)

    def bool(self: Tensor) -> Tensor:
        """`to(tt.bool)`."""
        return self.to(dtypes.bool_)
