"""The Tensor: what it knows by itself, and how its values are read. Its ops are in _ops/."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np

from teletensor._base import missing
from teletensor._base.args import Shaped, as_dim, public
from teletensor._client import recording
from teletensor._core.backing import Backing, Placement
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Shape

# The layers above give Tensor its other methods with `add_methods`. Type checkers and editors
# cannot follow that, so they are told that it inherits them.
if TYPE_CHECKING:
    from teletensor._methods import Methods as _Methods
else:
    _Methods = Shaped


class ElementCount(int):
    """What `x.size` is: an int, which gives the shape or one size of it when it is called."""

    _shape: Shape

    @overload
    def __call__(self) -> Shape: ...
    @overload
    def __call__(self, dim: int) -> int: ...
    def __call__(self, dim: int | None = None) -> Shape | int:
        if dim is not None and not self._shape:
            raise IndexError("size: a tensor of rank 0 has no dimensions")
        return self._shape if dim is None else self._shape[as_dim(dim, len(self._shape))]

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class Tensor(_Methods):
    """A proxy for an array that lives on a worker. Make one with `tt.tensor`, `tt.zeros` and so on.

    Ops return at once and run in order. Only reading values waits for them.
    """

    __module__ = "teletensor"
    __slots__ = ("__weakref__", "_data")
    __array_priority__ = 1000  # So that SciPy's matrices leave their operators to us.

    _data: Backing

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make a Tensor with tt.tensor(data), tt.zeros(size) and the like")

    @staticmethod
    def _wrap(data: Backing) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._data = data
        return tensor

    # What the master knows. None of this waits.

    @property
    def shape(self) -> Shape:
        """The size of each dimension."""
        return self._data.layout.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements, as a NumPy dtype."""
        return self._data.layout.dtype

    @property
    def device(self) -> Placement:
        """The worker that holds it, or the sharded placement."""
        return self._data.device

    @property
    def shards(self) -> list[Tensor]:
        """The parts of a sharded tensor, in order, as writable aliases. Any other is one part."""
        return [Tensor._wrap(part) for part in self._data.parts]

    @property
    def sharded_dim(self) -> int | None:
        """The dimension along which `shards` join, or None if the tensor is held whole."""
        return self._data.sharded_dim

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._data.layout.shape)

    @property
    def size(self) -> ElementCount:
        """The number of elements, as in NumPy. `size()` and `size(dim)` are as in PyTorch."""
        shape = self._data.layout.shape
        count = ElementCount(math.prod(shape))
        count._shape = shape
        return count

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self._data.nbytes

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self._data.layout.shape)

    def dim(self) -> int:
        """The number of dimensions."""
        return self.ndim

    def is_floating_point(self) -> bool:
        """Whether the dtype is a real floating-point one."""
        return self.dtype in dtypes.FLOATING

    def is_complex(self) -> bool:
        """Whether the dtype is a complex one."""
        return self.dtype in dtypes.COMPLEX

    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    @overload
    def stride(self) -> Shape: ...
    @overload
    def stride(self, dim: int) -> int: ...
    @public
    def stride(self, dim: int | None = None) -> Shape | int:
        """In elements, not bytes."""
        strides = self._data.layout.strides
        return strides if dim is None else strides[as_dim(dim, self.ndim)]

    def storage_offset(self) -> int:
        """Where the first element lies in the storage, in elements."""
        if recorder := recording.current():
            recorder.notice_offset(self._data)
        return self._data.layout.offset

    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order, with no gaps."""
        return self._data.layout.is_contiguous()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    if not TYPE_CHECKING:  # Or a type checker would take any name.

        def __getattr__(self, name: str) -> NoReturn:
            missing.refuse("'Tensor' object", name, self)

    def __hash__(self) -> int:
        return id(self)

    def __copy__(self) -> Tensor:
        return Tensor._wrap(self._data)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    # Reading. All of this waits, and raises any failure that the tensor depends on.

    def numpy(self) -> HostArray:
        """A copy of the values, which the caller owns."""
        return self._data.read()

    def tolist(self) -> Any:
        """The values, as nested lists of Python numbers."""
        return self.numpy().tolist()

    @public
    def scalar(self) -> np.generic:
        """The one element, as a NumPy scalar of the tensor's dtype."""
        element: np.generic = self._only_element().flat[0]
        return element

    @public
    def item(self) -> Number:
        """The one element, as a Python number."""
        number: Number = self._only_element().item()
        return number

    @public
    def __bool__(self) -> bool:
        return bool(self._only_element().item())

    def __int__(self) -> int:  # Not `@public`, since infinity must stay an OverflowError.
        return int(self.item())  # type: ignore[arg-type]

    @public
    def __float__(self) -> float:
        return float(self._only_element().item())

    @public
    def __complex__(self) -> complex:
        return complex(self.item())

    def _only_element(self) -> HostArray:
        if self.size != 1:
            raise ValueError(f"only a tensor of one element is a number, and this has {self.size}")
        return self._data.read()

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGER or self.size != 1:
            raise TypeError(f"only one integer is an index, not {self.dtype} of shape {self.shape}")
        return int(self)


def add_methods(methods: type) -> None:
    """Gives Tensor all that `methods` defines or inherits, apart from what Tensor has itself."""
    for family in methods.__mro__[:-1]:
        for name, member in vars(family).items():
            if name not in vars(Tensor):
                setattr(Tensor, name, member)
