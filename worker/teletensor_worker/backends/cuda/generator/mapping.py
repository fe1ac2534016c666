"""Generated kernels for the other modules of this backend."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor_protocol.layout import Layout
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.launches import Launches, split_offset
from teletensor_worker.backends.expression import Access, Expr, Loop, Store
from teletensor_worker.backends.symbols import Symbol

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


def prepare_map(
    gpu: "Gpu",
    formula: Callable[..., Symbol],
    out: Layout,
    *inputs: Layout,
    is_watched: bool = False,
) -> Callable[..., None]:
    """Returns a function of the addresses of `out` and `inputs`, which must be real.

    It broadcasts the inputs, applies the formula, and converts the result to the dtype of `out`.
    """
    if 0 in out.shape:
        return lambda *addresses: None

    def access(slot: int, layout: Layout) -> Access:
        strides = ex.broadcast(layout.strides, layout.shape, out.shape)
        return Access(slot, 0, strides, split_offset(layout)[1])

    loads = [Expr(ex.LOAD, x.dtype, access=access(at, x)) for at, x in enumerate(inputs, 1)]
    value = formula(*map(Symbol, loads)).astype(out.dtype)
    loop = Loop(out.shape, (Store(access(0, out), value.expr),))
    slots = dict.fromkeys(range(1 + len(inputs)))
    return Launches([[loop]], slots, gpu.multiprocessors, is_watched=is_watched).prepare(gpu)


def prepare_copy(gpu: "Gpu", out: Layout, source: Layout) -> Callable[..., None]:
    return prepare_map(gpu, lambda x: x, out, source)
