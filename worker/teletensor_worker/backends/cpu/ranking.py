"""topk's order, as integer keys, and selecting and sorting by them along the last axis.

A smaller key is better, and among equal keys the lower position is. NumPy's vectorised partition
and sort are many times faster than its stable sort, so ties are settled around them.
"""

import functools

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_worker.backends.base import Array

# Up to this many keys, a stable sort costs less than the extra calls that would avoid it.
FEW_KEYS = 256


def keys_of(x: Array, largest: bool) -> Array:
    """Integers of the same width as `x`. Every NaN ranks above +inf, and the two zeros tie."""
    if x.dtype.kind in "biu":
        return ~x if largest else x
    signed, infinity, magnitude_mask = _float_format(x.dtype)
    bits = x.view(signed)
    keys: Array = bits & magnitude_mask
    nans = keys > infinity if keys.max() > infinity else None
    # From sign and magnitude to two's complement: `sign` is 0 or -1.
    sign = bits >> (8 * x.itemsize - 1)
    keys ^= sign
    if largest:
        np.subtract(sign, keys, out=keys)
    else:
        keys -= sign
    if nans is not None:
        np.copyto(keys, -magnitude_mask if largest else magnitude_mask, where=nans)
    return keys


@functools.cache
def _float_format(dtype: DType) -> tuple[DType, int, int]:
    signed = np.dtype(f"i{dtype.itemsize}")
    return signed, int(np.array(np.inf, dtype).view(signed)), int(np.iinfo(signed).max)


def best_mask(keys: Array, k: int) -> Array:
    """Mark exactly the `k` best keys of each row."""
    scratch = keys.astype(np.int32 if keys.itemsize < 4 else keys.dtype, order="C")
    scratch.partition(k - 1)
    last = scratch[..., k - 1 : k].astype(keys.dtype)
    mask: Array = keys <= last
    if np.count_nonzero(mask) > k * last.size:
        # Some row has more keys equal to its k-th than it has room for. Keep the first ones.
        room = np.count_nonzero(scratch[..., :k] == last, axis=-1, keepdims=True)
        del scratch  # as large as what follows
        ties, counter = keys == last, np.min_scalar_type(keys.shape[-1])
        mask ^= ties & (ties.cumsum(axis=-1, dtype=counter) > room.astype(counter))
    return mask


def stable_order(keys: Array) -> Array:
    """What `keys.argsort(kind="stable")` gives."""
    n = keys.shape[-1]
    if keys.size <= FEW_KEYS or n >= 1 << 31:
        return keys.argsort(kind="stable")
    if keys.itemsize <= 4:
        ranks, positions = keys.astype(np.int64, order="C"), np.arange(n)
    else:
        # There is no room for a position beside a 64-bit key, but there is beside its rank.
        positions = keys.argsort()
        ordered = np.sort(keys)
        steps = ordered[..., 1:] != ordered[..., :-1]
        if steps.all():
            return positions
        ranks = np.zeros(keys.shape, np.int64)
        np.cumsum(steps, axis=-1, out=ranks[..., 1:])
    ranks <<= 31
    ranks |= positions
    ranks.sort()
    ranks &= (1 << 31) - 1
    return ranks
