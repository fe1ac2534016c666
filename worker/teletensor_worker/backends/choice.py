"""Opens the backend that a worker was asked for."""

import logging

from teletensor_worker.backends.base import Backend
from teletensor_worker.errors import StartupError

log = logging.getLogger(__name__)


def open_backend(name: str, gpu: int | None) -> Backend:
    """`name` is "cupy", "numpy" or "auto", which falls back to NumPy unless a GPU was named."""
    if name != "numpy":
        try:
            from teletensor_worker.backends.cuda.backend import CupyBackend

            return CupyBackend(gpu or 0)
        except Exception as error:  # CuPy, the driver and the runtime each raise their own.
            if name == "cupy" or gpu is not None:
                raise StartupError(
                    f"cannot use GPU {gpu or 0} through CuPy: {error}. It needs an NVIDIA driver "
                    "and teletensor[cuda12] or teletensor[cuda13]."
                ) from error
            log.info("using the CPU, since CuPy finds no GPU: %s", error)
    from teletensor_worker.backends.cpu.backend import NumpyBackend

    return NumpyBackend()
