"""What programs written for PyTorch say by habit, though little of it has anything to do here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from math import e, inf, nan, pi
from typing import ParamSpec, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from teletensor._base import args
from teletensor._base.args import public
from teletensor._base.missing import ADVICE
from teletensor._core.backing import Placement
from teletensor._core.dispatch import wrap
from teletensor._core.tensor import Tensor
from teletensor._ops import creation
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import Number

__all__ = [
    "Size",
    "as_tensor",
    "asarray",
    "detach",
    "dtype",
    "e",
    "from_dlpack",
    "from_numpy",
    "inf",
    "inference_mode",
    "is_complex",
    "is_floating_point",
    "is_nonzero",
    "is_tensor",
    "nan",
    "newaxis",
    "no_grad",
    "numel",
    "pi",
    "resolve_conj",
    "resolve_neg",
    "scalar_tensor",
]

P = ParamSpec("P")
R = TypeVar("R")

newaxis = None
dtype = np.dtype
Size = tuple  # type: ignore[type-arg]


class _NoGradients(contextlib.nullcontext[None], contextlib.ContextDecorator):
    """Both a context and a decorator."""


@overload
def no_grad(mode: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def no_grad(mode: bool = True) -> _NoGradients: ...
def no_grad(mode: Callable[P, R] | bool = True) -> Callable[P, R] | _NoGradients:
    """A context or a decorator that does nothing, since there is no autograd to turn off."""
    return mode if callable(mode) else _NoGradients()


inference_mode = no_grad


@public
def from_numpy(ndarray: HostArray) -> Tensor:
    """`tensor`, for a NumPy array. It is a copy on a worker, and shares no memory."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"expected a NumPy array, not {type(ndarray).__name__}")
    return creation.tensor(ndarray)


@public
def from_dlpack(ext_tensor: object, *, device: Placement | None = None) -> Tensor:
    """`tensor`, for another library's array. It too is a copy."""
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"expected an array with __dlpack__, not {type(ext_tensor).__name__}")
    return creation.tensor(ext_tensor, device=device)


@public
def as_tensor(
    data: Tensor | ArrayLike, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """`tensor`, except that a tensor which has the dtype and the device is returned as it is."""
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return creation.tensor(data, dtype, device)


@public
def asarray(
    obj: Tensor | ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
    copy: bool | None = None,
) -> Tensor:
    """`as_tensor`. `copy=True` always copies, and `copy=False` raises rather than do so."""
    result = (creation.tensor if copy else as_tensor)(obj, dtype, device)
    if copy is False and result is not obj:
        raise ValueError("that needs a copy")
    return result


@public
def scalar_tensor(
    s: Number, *, dtype: DTypeLike | None = None, device: Placement | None = None
) -> Tensor:
    """A tensor of rank 0, float32 by default."""
    return creation.full((), s, dtype=dtypes.float32 if dtype is None else dtype, device=device)


@public
def detach(input: Tensor) -> Tensor:
    """A view of all of `input`. There is no graph to leave."""
    return wrap(input._data)


@public
def resolve_conj(input: Tensor) -> Tensor:
    """`input` itself, since no conjugate or sign is ever lazy here."""
    return input


resolve_neg = resolve_conj


@public
def is_tensor(obj: object) -> bool:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, Tensor)


@public
def is_nonzero(input: Tensor) -> bool:
    """Whether the one element is not zero. It waits."""
    return bool(input.item())


numel = Tensor.numel
is_floating_point = Tensor.is_floating_point
is_complex = Tensor.is_complex


class Methods:
    __slots__ = ()

    detach = detach
    is_nonzero = is_nonzero
    resolve_conj = resolve_conj
    resolve_neg = resolve_neg
    nelement = numel
    ndimension = Tensor.dim

    def cpu(self: Tensor) -> Tensor:
        """This tensor, still on its worker, so that `x.cpu().numpy()` works as in PyTorch."""
        return self

    def detach_(self: Tensor) -> Tensor:
        """This tensor."""
        return self

    @public
    def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
        """This tensor, if given False."""
        if requires_grad:
            raise ValueError(f"there is no autograd here{ADVICE}")
        return self

    @property
    def data(self: Tensor) -> Tensor:
        """What `detach` gives."""
        return detach(self)

    @property
    def requires_grad(self: Tensor) -> bool:
        """False, always."""
        return False

    @property
    def itemsize(self: Tensor) -> int:
        """The bytes in one element."""
        return self.element_size()

    def is_signed(self: Tensor) -> bool:
        """Whether the dtype has negative values."""
        return self.dtype not in (dtypes.bool_, *dtypes.UNSIGNED)

    def type(self: Tensor, dtype: DTypeLike, non_blocking: bool = False) -> Tensor:
        """`to(dtype)`."""
        return self.to(dtype=dtype)

    def byte(self: Tensor) -> Tensor:
        """`to(tt.uint8)`."""
        return self.to(dtypes.uint8)

    def char(self: Tensor) -> Tensor:
        """`to(tt.int8)`."""
        return self.to(dtypes.int8)

    def short(self: Tensor) -> Tensor:
        """`to(tt.int16)`."""
        return self.to(dtypes.int16)

    def cfloat(self: Tensor) -> Tensor:
        """`to(tt.complex64)`."""
        return self.to(dtypes.complex64)

    def cdouble(self: Tensor) -> Tensor:
        """`to(tt.complex128)`."""
        return self.to(dtypes.complex128)

    @public
    def new_empty_strided(
        self: Tensor,
        size: args.Size,
        stride: args.Size,
        *,
        dtype: DTypeLike | None = None,
        device: Placement | None = None,
    ) -> Tensor:
        """`tt.empty_strided`, by default with this tensor's dtype and device."""
        return creation.empty_strided(size, stride, **creation.options_like(self, dtype, device))
