"""The special methods by which NumPy and pickle take a Tensor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import DTypeLike

from teletensor._core.fetch import fetch
from teletensor._core.tensor import Tensor
from teletensor._interop import einops as einops
from teletensor._interop.downloads import download
from teletensor._ops.functions import sparse_coo_tensor, tensor
from teletensor_protocol import imports
from teletensor_protocol.codec import HostArray

# A pickle names these, and must still load after they have moved to another private module.
tensor.__module__ = sparse_coo_tensor.__module__ = "teletensor"


class Methods:
    __slots__ = ()

    def __array_function__(
        self: Tensor,
        function: Callable[..., object],
        types: Collection[type],
        args: tuple[object, ...],
        options: Mapping[str, object],
    ) -> object:
        """NumPy's functions, with NumPy's meaning. docs/numpy.md says which run on the worker."""
        with imports.lock:
            from teletensor._interop.numpy_dispatch import array_function
        return array_function(self, function, types, args, options)

    def __array_ufunc__(
        self: Tensor, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        """`array + tensor` gives a tensor. Any other call gives an array, as NumPy would."""
        with imports.lock:
            from teletensor._interop.numpy_ufuncs import array_ufunc
        return array_ufunc(self, ufunc, method, *inputs, **options)

    def __array__(
        self: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> HostArray:
        """Downloads the values. Above 64 MiB, the first time, it warns."""
        if copy is False:
            raise ValueError("a tensor lives on a worker, so NumPy cannot have it without a copy")
        return np.asarray(download(self, "Converting a Tensor to an array"), dtype)

    def __reduce__(self: Tensor) -> tuple[object, ...]:
        """Pickles the values. They are uploaded to the default device when the pickle loads."""
        if self.is_sparse:
            return sparse_coo_tensor, (*fetch(self.indices(), self.values()), self.shape)
        return tensor, (self.numpy(),)
