"""Pooling runs on our own kernels, which take four dimensions and read sizes off their arrays."""

from teletensor_protocol import dtypes
from teletensor_protocol.ops import Op
from teletensor_protocol.ops import pooling as rows
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.ops.registry import implements


def _register(op: Op, kernel: str) -> None:
    @implements(op, capturable=True)
    def run(backend: Backend, outputs: list[Array], *inputs: Array, **attrs: object) -> None:
        arrays = [x if x.ndim == 4 else x[None] for x in (*inputs, *outputs)]
        if op is rows.stochastic_pool2d:
            arrays[1] = arrays[1].astype(dtypes.widen_half(arrays[1].dtype), copy=False)
        no_indices = [None] * (attrs.pop("indices", None) is False)
        geometry = {name: attrs[name] for name in attrs.keys() - {"shape", "ceil_mode"}}
        getattr(backend, kernel)(*arrays, *no_indices, **geometry)


_register(rows.max_pool2d, "max_pool")
_register(rows.max_pool2d_backward, "max_pool_backward")
_register(rows.avg_pool2d, "avg_pool")
_register(rows.avg_pool2d_backward, "avg_pool_backward")
_register(rows.stochastic_pool2d, "stochastic_pool")
_register(rows.stochastic_mean2d, "stochastic_mean")
