"""What a worker needs from the place where its tensors live."""

import abc
from collections.abc import Callable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from teletensor_protocol.codec import Frame, HostArray
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.namespace import Namespace

if TYPE_CHECKING:
    from teletensor_worker.backends import signatures
    from teletensor_worker.backends.cuda.gpu import Gpu
    from teletensor_worker.backends.passage import Passage

# CuPy ships no types, and its arrays have NumPy's interface. So both go by NumPy's.
Array: TypeAlias = npt.NDArray[Any]
Key: TypeAlias = tuple[slice | EllipsisType | Array, ...]  # Indexes an array.


class Buffer(Protocol):
    """A run of bytes: a NumPy vector on a CPU, and a CuPy pointer on a GPU.

    Each has only its own members. Code that serves both leaves a buffer to its backend.
    """

    # On a GPU.
    ptr: int

    def __add__(self, nbytes: int, /) -> "Buffer": ...

    # On a CPU.
    def __getitem__(self, part: slice, /) -> "Buffer": ...


# What is left of a buffer that has been let go. Nothing reads it, so readers need not check for it.
NO_BUFFER = cast(Buffer, None)


class Backend(abc.ABC):
    name: str
    hardware: str
    gpus: int  # How many this machine has.
    total_memory: int
    passage: "type[Passage]"  # How it shares memory with another worker on its host.
    xp: Namespace  # The numpy or the cupy module.
    gpu: "Gpu | None" = None  # Where kernels are launched, unless this backend is the CPU's.

    # The ops that we write ourselves. cpu/ and cuda/ have them under the same names.
    topk: "signatures.TopK"
    nonzero: "signatures.Nonzero"
    moments: "signatures.Moments"
    reduce: "signatures.Reduce"
    arg_reduce: "signatures.ArgReduce"
    max_pool: "signatures.MaxPool"
    max_pool_backward: "signatures.MaxPoolBackward"
    avg_pool: "signatures.AvgPool"
    avg_pool_backward: "signatures.AvgPool"
    stochastic_pool: "signatures.StochasticPool"
    stochastic_mean: "signatures.StochasticMean"

    def enter_thread(self) -> None:
        """Prepares the calling thread to run ops."""
        np.seterr(all="ignore")

    @abc.abstractmethod
    def allocate(self, nbytes: int, *, zeroed: bool) -> Buffer:
        """Raises MemoryError. Unless zeroed, the bytes may be another client's old data."""

    @abc.abstractmethod
    def viewer(self, layout: Layout) -> Callable[[Buffer], Array]:
        """A function that lays `layout` over a buffer, which the caller knows to be big enough."""

    @abc.abstractmethod
    def upload(self, array: Array, data: HostArray) -> None:
        """Returns once `data`, which is contiguous, is no longer needed."""

    @abc.abstractmethod
    def download(self, array: Array) -> HostArray:
        """The array's values, valid until the next op."""

    @abc.abstractmethod
    def download_into(self, array: Array, out: HostArray) -> None:
        """`out` is contiguous, and has the same shape and dtype."""

    @abc.abstractmethod
    def snapshot(self, array: Array) -> Frame:
        """A copy of the elements in row-major order, to be sent."""

    @abc.abstractmethod
    def advance(self, buffer: Buffer, nbytes: int) -> Buffer:
        """The same memory, without its first `nbytes`."""

    def reader(self, layout: Layout) -> Callable[[Buffer], Frame]:
        """A function that gives the `snapshot` of this view of a buffer."""
        over = self.viewer(layout)
        return lambda buffer: self.snapshot(over(buffer))

    def share(self, memory: memoryview) -> None:  # noqa: B027 (only a GPU cares)
        """Says that much data will come from and go to `memory`."""

    @abc.abstractmethod
    def copy(self, out: Array, source: Array) -> None:
        """Broadcasts and converts. Only a complex `out` takes a complex source."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for queued work. Raises DeviceLostError if the device is of no more use."""

    @abc.abstractmethod
    def trim(self, keep: int) -> None:
        """Hands unused memory back to the system, if more than `keep` bytes are held."""
