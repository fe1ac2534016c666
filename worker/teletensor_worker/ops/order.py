from teletensor_protocol.ops import order as rows
from teletensor_worker.backend import Array, Backend
from teletensor_worker.ops.registry import implements


@implements(rows.topk)
def topk(
    backend: Backend, outputs: list[Array], x: Array, *, k: int, dim: int, largest: bool
) -> None:
    backend.topk(x, *outputs, k=k, dim=dim, largest=largest)
