"""Integers that order as `topk` orders real numbers: NaN is the greatest, and the two zeros tie.

They compare and sort quickly in every dtype, and no flush to zero can touch them.
"""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import runs
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cpu import ranking
from teletensor_worker.ops.scratch import block_size


def key_dtype(dtype: DType) -> DType:
    if dtype in dtypes.FLOATING:
        return np.dtype(f"i{dtype.itemsize}")
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def nan_key(dtype: DType) -> int:
    return int(np.iinfo(key_dtype(dtype)).max)


def keys_of(backend: Backend, x: Array, *, largest: bool = False) -> Array:
    """`x` is not empty, and the result may be a view of it. `largest` turns the order round."""
    if largest:
        return ~keys_of(backend, x)
    bits, xp = x.view(key_dtype(x.dtype)), backend.xp
    if x.dtype not in dtypes.FLOATING:
        return bits
    if backend.gpu is None:
        return ranking.keys_of(x, largest=False)
    nan, infinity = bits.dtype.type(nan_key(x.dtype)), np.array(np.inf, x.dtype).view(bits.dtype)
    magnitudes = bits & nan
    return xp.where(magnitudes > infinity[()], nan, xp.where(bits < 0, -magnitudes, magnitudes))


def values_of(backend: Backend, keys: Array, dtype: DType) -> Array:
    if dtype in dtypes.FLOATING:
        keys = backend.xp.abs(keys) | (keys & keys.dtype.type(~nan_key(dtype)))
    return keys.view(dtype)


def segments(backend: Backend, lines: Array) -> list[slice]:
    """Cuts the last dimension so that a segment of all of the lines is a block."""
    length = lines.shape[-1]
    step = max(block_size(backend) * length // lines.size, 1)
    return list(runs(length, step))


def copy_keys(backend: Backend, lines: Array, out: Array | None = None) -> Array:
    """A segment at a time, so that lines that interleave in memory are read in one pass."""
    if out is None:
        out = backend.xp.empty(lines.shape, key_dtype(lines.dtype))
    for segment in segments(backend, lines):
        out[..., segment] = keys_of(backend, lines[..., segment])
    return out


def sorted_keys(backend: Backend, lines: Array) -> Array:
    keys = copy_keys(backend, lines)
    if backend.gpu is None:
        keys.sort()
        return keys
    ordered, order = backend.xp.empty_like(keys), backend.xp.empty(keys.shape, dtypes.int64)
    backend.topk(keys, ordered, order, k=keys.shape[-1], dim=keys.ndim - 1, largest=False)
    return ordered


def sorting_bytes(backend: Backend, dtype: DType) -> int:
    """The scratch memory that `sorted_keys` takes for each element."""
    return dtype.itemsize if backend.gpu is None else 4 * dtype.itemsize + 24
