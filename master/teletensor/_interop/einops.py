"""Teaches einops about Tensor. It finds backends among the subclasses of its own base class."""

import contextlib
import importlib
from collections.abc import Mapping, Sequence

from teletensor._core.tensor import Tensor
from teletensor._ops import functions as tt
from teletensor_protocol.codec import HostArray
from teletensor_protocol.layout import Shape


class _Methods:
    framework_name = "teletensor"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def to_numpy(self, x: Tensor) -> HostArray:
        return x.numpy()

    def transpose(self, x: Tensor, axes: Shape) -> Tensor:
        return x.permute(axes)

    def reduce(self, x: Tensor, operation: str, axes: Shape) -> Tensor:
        reduced: Tensor = getattr(x.__array_namespace__(), operation)(x, axis=axes)
        return reduced

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return tt.stack(tensors)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tt.cat(tensors, axis)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: Mapping[int, int]) -> Tensor:
        sizes = [pos2len.get(axis, -1) for axis in range(n_axes)]
        return x[tuple(None if size >= 0 else slice(None) for size in sizes)].expand(sizes)

    def einsum(self, pattern: str, *operands: Tensor) -> Tensor:
        return tt.einsum(pattern, *operands)


# einops has no other hook, and may be imported after us. So we import it, if it is installed.
with contextlib.suppress(ImportError):
    _base = importlib.import_module("einops._backends").AbstractBackend
    _BACKEND = type("TeletensorBackend", (_Methods, _base), {})
