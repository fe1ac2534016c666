"""Uploads what can be sliced, such as an h5py dataset or a Zarr or Dask array, a tile at a time."""

import math
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from teletensor._base import host
from teletensor._client import transfers
from teletensor._core.backing import Placement
from teletensor._core.dispatch import call
from teletensor._core.tensor import Tensor
from teletensor_protocol import blocks
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import creation

_TILE_BYTES = 16 << 20


@runtime_checkable
class Sliceable(Protocol):
    shape: Shape
    dtype: DTypeLike

    def __getitem__(self, key: slice | tuple[slice, ...], /) -> ArrayLike: ...


def is_worth_slicing(data: object) -> TypeGuard[Sliceable]:
    """Not if it is in memory already, or if it is small and can give all of itself at once."""
    if isinstance(data, np.generic | list | tuple | int | float) or hasattr(data, "__dlpack__"):
        return False
    if not isinstance(data, Sliceable) or not isinstance(data.shape, tuple | list):
        return False
    if not all(isinstance(size, int | np.integer) for size in data.shape):
        return False
    if not hasattr(data, "__array__"):
        return True
    dtype = data.dtype
    return isinstance(dtype, np.dtype) and math.prod(data.shape) * dtype.itemsize > _TILE_BYTES


def upload(data: Sliceable, dtype: DType | None, device: Placement | None) -> Tensor:
    shape, own = tuple(map(int, data.shape)), host.as_dtype(data.dtype)
    attrs = {"shape": shape, "dtype": own if dtype is None else dtype}
    (result,) = call(creation.zeros, [], attrs, device=device)
    tile = blocks.tile_shape(shape, _TILE_BYTES // own.itemsize, _chunk_of(data))
    for block in blocks.tiles(shape, tile):
        values = np.asarray(data[block[0] if shape and tile[1:] == shape[1:] else block])
        if values.shape != blocks.shape_of(block):
            raise ValueError(f"its slice {block} has the shape {values.shape}, within {shape}")
        transfers.write(result._data.index(block).destinations(values))
    return result


def _chunk_of(data: Sliceable) -> Shape | None:
    """The shape in which it is stored, so that no chunk is decoded twice."""
    chunk = getattr(data, "chunksize", None) or getattr(data, "chunks", None)
    if isinstance(chunk, tuple) and len(chunk) == len(data.shape):
        return chunk if all(isinstance(size, int) for size in chunk) else None
    return None
