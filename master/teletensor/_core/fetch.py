"""Reading several tensors at once."""

import numpy as np

from teletensor._client import transfers
from teletensor._core.tensor import Tensor
from teletensor_protocol.codec import HostArray


def fetch(*tensors: Tensor) -> list[HostArray]:
    """Each tensor's `numpy()`, for the price of one round trip, whichever workers they are on.

    Past 16 MiB, the rest is asked for while the start arrives.
    """
    arrays, pairs = _destinations("fetch", tensors)
    transfers.download(pairs)
    return arrays


async def fetch_async(*tensors: Tensor) -> list[HostArray]:
    """`fetch`, while the asyncio loop goes on with other tasks.

    It may be cancelled. If another task writes to one of the tensors meanwhile, the array may hold
    any mix of old and new values; fetch a `clone()` instead.
    """
    arrays, pairs = _destinations("fetch_async", tensors)
    await transfers.download_async(pairs)
    return arrays


def _destinations(
    caller: str, tensors: tuple[Tensor, ...]
) -> tuple[list[HostArray], list[transfers.Pair]]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            hint = f"; write {caller}(*tensors)" if isinstance(tensor, list | tuple) else ""
            raise TypeError(f"{caller}: expected a Tensor, not {type(tensor).__name__}{hint}")
        if tensor.is_sparse:
            raise TypeError(f"{caller}: a sparse tensor is no array; call to_dense() first")
    arrays = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
    filled = zip(tensors, arrays, strict=True)
    return arrays, [pair for tensor, array in filled for pair in tensor._data.destinations(array)]
