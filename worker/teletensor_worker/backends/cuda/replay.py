"""What replaying a CUDA graph needs besides the graph: fixed places for operands and scratch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import cupy
import numpy as np

from teletensor_worker.backends.base import Buffer
from teletensor_worker.backends.cuda.kernel import Kernel, Late

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_BATCH = 32
_THREADS = 256
_MAX_SHARE = 128
_GRAIN = 512  # As in CuPy's pool.
_INWARD, _OUTWARD = (Kernel("shuttle.cu", f"shuttle<{way}>") for way in ("true", "false"))


def variants() -> list[Kernel]:
    return [_INWARD, _OUTWARD]


def _words(values: Sequence[int]) -> np.generic:
    return np.void(np.array([*values, *[0] * (_BATCH - len(values))], np.uint64).tobytes())


def shuttle(
    gpu: "Gpu", copies: Sequence[tuple[int, int, int]], *, inward: bool
) -> Callable[[Sequence[int]], None]:
    """Each copy is a position among the addresses of a call, a fixed address, and a size."""
    batches = []
    for start in range(0, len(copies), _BATCH):
        positions, fixed, sizes = zip(*copies[start : start + _BATCH], strict=True)
        share = min(max(sizes) // (16 * _THREADS) + 1, _MAX_SHARE)
        launch = gpu.prepare(
            _INWARD if inward else _OUTWARD,
            share * len(sizes),
            _THREADS,
            Late(f"{len(sizes)}Q{8 * (_BATCH - len(sizes))}x"),
            _words(fixed),
            _words(sizes),
            np.uint32(share),
        )
        batches.append((launch, positions))

    def run(addresses: Sequence[int]) -> None:
        for launch, positions in batches:
            launch(*[addresses[at] for at in positions])

    return run


class Scratch:
    """Counts what launches allocate. Given a place, it also serves them from there."""

    def __init__(self, place: Buffer | None = None, nbytes: int = 0) -> None:
        self.used = 0  # Set it back to 0 between launches.
        self._place = place
        self._nbytes = nbytes
        self._usual: Callable[[int], Buffer] = cupy.cuda.get_allocator()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with cupy.cuda.using_allocator(self._allocate):
            yield

    def _allocate(self, nbytes: int) -> Buffer:
        start = self.used
        self.used += -(-nbytes // _GRAIN) * _GRAIN
        if self._place is None:
            return self._usual(nbytes)
        if self.used > self._nbytes:
            raise MemoryError("a launch wants more scratch than it did before")
        return self._place + start
