from collections.abc import Sequence

import numpy as np

from teletensor_protocol.blocks import blocks
from teletensor_protocol.ops import Attrs, Op, Spec
from teletensor_protocol.ops import resampling as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda.resample import resample
from teletensor_worker.ops.registry import PREPARERS, Kernel
from teletensor_worker.ops.scratch import block_size


def _by_blocks(x: Array, places: Array, weights: Array, out: Array, dim: int, block: int) -> None:
    size, after = x.shape[dim], (1,) * (x.ndim - dim - 1)
    weights = np.where((places >= 0) & (places < size), weights, 0)
    for key in blocks(out.shape, block):
        source = x[(*key[:dim], slice(None), *key[dim + 1 :])]
        total = np.zeros(out[key].shape, weights.dtype)
        for place, weight in zip(places[key[dim]].T, weights[key[dim]].T, strict=True):
            if weight.any():
                factor, taken = (
                    weight.reshape(-1, *after),
                    source[(*[slice(None)] * dim, place % size)],
                )
                total += np.where(factor == 0, 0, taken * factor)
        out[key] = total


def _prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    def run(outputs: list[Array], inputs: list[Array]) -> None:
        (out,), (x, places, weights), dim = outputs, inputs, attrs["dim"]
        if not backend.gpu:
            return _by_blocks(x, places, weights, out, dim, block_size(backend))
        packed = out if out.flags.c_contiguous else backend.xp.empty(out.shape, out.dtype)
        x, places, weights = map(backend.xp.ascontiguousarray, inputs)
        resample(backend.gpu, x, places, weights, packed, dim)
        if packed is not out:
            out[...] = packed

    return Kernel(run, capturable=True)


PREPARERS[rows.resample] = _prepare
