"""Ties rows of the op table to the functions that run them.

An implementation gets arguments that its row's rule has accepted: arrays with any strides, Python
numbers for scalars, and attributes by keyword. It must not change its inputs, and it must write
every element of its outputs, whose memory may hold another client's old data. If it raises a
RefusedError it must not have written anything yet.

On a GPU, a row may also have a launcher, which is preferred. It sees the layouts once, and each
call then brings only addresses and numbers.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    NamedTuple,
    Protocol,
    TypeAlias,
    TypeVar,
)

from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op, Spec
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.backends.cuda.kernel import Launch as Launch

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

# Given instead of the outputs when a size depends on the data. Call it once, with that size.
Allocate: TypeAlias = Callable[[int], list[Array]]


class Writes(Protocol):
    """The inputs and attributes are whatever the row's rule takes."""

    def __call__(
        self, backend: Backend, outputs: list[Array], /, *inputs: Any, **attrs: Any
    ) -> None: ...


class Allocates(Protocol):
    def __call__(
        self, backend: Backend, allocate: Allocate, /, *inputs: Any, **attrs: Any
    ) -> None: ...


F = TypeVar("F", bound=Writes | Allocates)

_LAYOUTS_OF_COPIES = 16


def _needs_addresses(outputs: object, inputs: object) -> None:
    raise NotImplementedError("`prepare_launch` gives a launcher's kernel its `run`")


class Kernel(NamedTuple):
    # Takes the outputs, or an Allocate, and the inputs.
    run: Callable[[Any, list[Any]], None] = _needs_addresses
    zeroed: bool = False  # Wants new outputs to start as zeros.
    # Does the same, for the layouts that it was made for. It takes the address of each output's
    # first element, and then each input's, or its number.
    launch: Launch | None = None
    # Never waits for the device, uploads nothing, and takes scratch from CuPy's current allocator.
    capturable: bool = False
    can_fail: bool = False  # May raise an error flag on the device, through `gpu.watch`.
    guarded: bool = False  # Writes to no existing storage if `gpu.watch` is tripped.


# Does, once for each signature, whatever need not be done on every call.
Preparer: TypeAlias = Callable[[Op, Backend, Sequence[Spec], Attrs], Kernel]

# Takes the layouts of the outputs, and of the inputs or a number's dtype. A layout's offset counts
# from an address that is a multiple of 16. Returns a Kernel with a `launch`, or None to decline.
Launcher: TypeAlias = Callable[
    [Op, "Gpu", Sequence[Layout], Sequence[Layout | DType], Attrs], Kernel | None
]

PREPARERS: dict[Op, Preparer] = {}
LAUNCHERS: dict[Op, Launcher] = {}


def implements(
    op: Op,
    *,
    zeroed: bool = False,
    capturable: bool = False,
    can_fail: bool = False,
    guarded: bool = False,
) -> Callable[[F], F]:
    """Registers `function(backend, outputs, *inputs, **attrs)`."""

    def register(function: F) -> F:
        def preparer(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
            return Kernel(
                lambda out, inputs: function(backend, out, *inputs, **attrs),
                zeroed,
                capturable=capturable,
                can_fail=can_fail and backend.gpu is not None,
                guarded=guarded,
            )

        PREPARERS[op] = preparer
        return function

    return register


def launches(*ops: Op) -> Callable[[Launcher], Launcher]:
    """Registers a launcher, for rows whose sizes do not depend on the data."""

    def register(launcher: Launcher) -> Launcher:
        LAUNCHERS.update(dict.fromkeys(ops, launcher))
        return launcher

    return register


@functools.cache
def register_all() -> None:
    """Imports every module of ops. Only small plain calls on a CPU can do without."""
    package = importlib.import_module(__package__)
    for module in pkgutil.walk_packages(package.__path__, f"{__package__}."):
        importlib.import_module(module.name)


def prepare_launch(
    op: Op,
    backend: Backend,
    outputs: Sequence[Layout],
    inputs: Sequence[Layout | DType],
    attrs: Attrs,
) -> Kernel | None:
    """The launcher's kernel, if there is one. Its `run` also takes inputs that are copies."""
    gpu, launcher = backend.gpu, LAUNCHERS.get(op)
    if gpu is None or launcher is None or not (kernel := launcher(op, gpu, outputs, inputs, attrs)):
        return None

    @functools.lru_cache(_LAYOUTS_OF_COPIES)
    def kernel_for(*layouts: Layout | DType) -> Kernel:
        other = launcher(op, gpu, outputs, layouts, attrs)
        return other or prepare(op, backend, [Spec.of(each) for each in layouts], attrs)

    def run(results: list[Array], operands: list[Array | Number]) -> None:
        pairs = zip(operands, inputs, strict=True)
        other = kernel_for(*(kind if isinstance(x, Number) else gpu.layout(x) for x, kind in pairs))
        if other.launch is None:
            other.run(results, operands)
        else:
            values = (*results, *operands)
            other.launch(*(x if isinstance(x, Number) else gpu.address(x) for x in values))

    return kernel._replace(run=run)


def prepare(op: Op, backend: Backend, specs: Sequence[Spec], attrs: Attrs) -> Kernel:
    if op not in PREPARERS:
        register_all()
    return PREPARERS[op](op, backend, specs, attrs)
