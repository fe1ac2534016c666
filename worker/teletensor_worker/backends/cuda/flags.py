"""The host's half of `watch.cuh`: error flags on the device, and the reports that go with them."""

import struct
from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from teletensor_worker.backends.cuda.gpu import Gpu, lasting_memory
from teletensor_worker.backends.cuda.kernel import NO_WATCH, WATCH, Kernel
from teletensor_worker.errors import BadIndexError, BadValueError, RefusedError

COUNT = 64

_WORD_BYTES = COUNT // 8
_WATCH = struct.Struct("3Q2I")
_REPORT = np.dtype([("fault", "u4"), ("step", "u4"), ("value", "i8"), ("limit", "i8")])
_RELAY_IN, _RELAY_OUT = (Kernel("relay.cu", name) for name in ("relay_in", "relay_out"))


def _double(bits: int) -> float:
    return float(np.int64(bits).view(np.float64))


# In the order of `Fault`, from 1.
_ERRORS: tuple[Callable[[int, int], RefusedError], ...] = (
    BadIndexError.of,
    lambda index, size: BadIndexError.of(index % 2**64, size),
    lambda *_: BadValueError("integer division by zero"),
    lambda p, _: BadValueError(f"a probability must be from 0 to 1, not {_double(p)}"),
    lambda a, b: BadValueError(f"the range from {_double(a)} to {_double(b)} is not finite"),
    lambda *_: BadValueError.of_weight(),
    BadValueError.of_few_weights,
    lambda n, size: BadValueError(f"the mask picks {n} elements, and the source has {size}"),
)


class Report(NamedTuple):
    error: RefusedError
    step: int


class Flags:
    """One client's. Kernels write their reports to the host's memory, so looking costs no copy."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._raised = lasting_memory(_WORD_BYTES)
        self._raised.memset_async(0, _WORD_BYTES, gpu.stream)
        pinned = cupy.cuda.alloc_pinned_memory(COUNT * _REPORT.itemsize)
        self._reports = np.frombuffer(pinned, _REPORT, COUNT)
        self._faults = self._reports["fault"]
        self._faults[:] = 0
        self._addresses = self._raised.ptr, pinned.ptr
        self._marks = [cupy.cuda.Event(disable_timing=True) for _ in range(2)]

    def watch(self, watched: int, own: int | None) -> None:
        """Has the kernels that follow test the flags in the mask, and raise flag number `own`."""
        raised, reports = self._addresses
        report = 0 if own is None else reports + own * _REPORT.itemsize
        self._gpu.watch = _WATCH.pack(raised, watched, report, own or 0, 0)

    def unwatch(self) -> None:
        self._gpu.watch = NO_WATCH

    def turn_to(self, half: int) -> None:
        """Waits for the work that was queued before the last turn away from this half."""
        self._marks[1 - half].record(self._gpu.stream)
        self._marks[half].synchronize()

    def any_raised(self) -> bool:
        """Among the flags of the kernels that have finished."""
        return bool(np.count_nonzero(self._faults))

    def lower(self) -> dict[int, Report]:
        """Takes the reports, by flag. The device must be idle."""
        reports = {
            flag: Report(_ERRORS[fault - 1](value, limit), step)
            for flag, (fault, step, value, limit) in enumerate(self._reports.tolist())
            if fault
        }
        self._faults[:] = 0
        self._raised.memset_async(0, _WORD_BYTES, self._gpu.stream)
        return reports


def name_step(gpu: Gpu, step: int) -> None:
    """Has the kernels that follow put this number in their report."""
    gpu.watch = _WATCH.pack(*_WATCH.unpack(gpu.watch)[:-1], step)


class Relay:
    """Lets a graph's kernels test and raise flags. Capture inside `with`, and replay with `run`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        memory = gpu.empty(8 + _REPORT.itemsize, np.uint8)
        self._in, self._out = (gpu.prepare(k, 1, 1, memory, WATCH) for k in variants())
        self._inner = _WATCH.pack(gpu.address(memory), 0b11, gpu.address(memory) + 8, 1, 0)
        self._outer = NO_WATCH

    def __enter__(self) -> None:
        self._outer, self._gpu.watch = self._gpu.watch, self._inner

    def __exit__(self, *_: object) -> None:
        self._gpu.watch = self._outer

    def run(self, replay: Callable[[], None]) -> None:
        self._in(self._gpu.watch)
        replay()
        self._out(self._gpu.watch)


def variants() -> list[Kernel]:
    return [_RELAY_IN, _RELAY_OUT]
