"""Generated kernels for the other modules of this backend."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.generator.launches import Launches, split_offset
from teletensor_worker.backends.cuda.kernel import Launch
from teletensor_worker.backends.expression import Access, Expr, Loop, Store
from teletensor_worker.backends.symbols import Symbol

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu


def prepare_map(
    gpu: "Gpu",
    formula: Callable[[Symbol], Symbol] | Callable[[Symbol, Symbol], Symbol],
    out: Layout,
    *inputs: Layout,
    is_watched: bool = False,
) -> Launch:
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


def prepare_copy(gpu: "Gpu", out: Layout, source: Layout) -> Launch:
    return prepare_map(gpu, lambda x: x, out, source)


def prepare_check(
    gpu: "Gpu", is_bad: Callable[[Symbol], Symbol], fault: str, x: Layout, limit: int
) -> Launch:
    """Returns a function of an address. It reports one of the bad elements, as an int64."""
    access = Access(0, 0, ex.broadcast(x.strides, x.shape, x.shape), split_offset(x)[1])
    element = Expr(ex.LOAD, x.dtype, access=access)
    effect = ex.fault(fault, is_bad(Symbol(element)).expr, element.cast(dtypes.int64), limit)
    loop = Loop(x.shape, (), effects=(effect,))
    return Launches([[loop]], None, gpu.multiprocessors, is_watched=True).prepare(gpu)
