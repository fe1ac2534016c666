"""Opens the backend that a worker was asked for."""

import logging
import os
import shutil
from collections.abc import Callable

from teletensor_worker.backends.base import Backend
from teletensor_worker.errors import StartupError

log = logging.getLogger(__name__)

_INSTALL_ADVICE = (
    "pip install 'teletensor[cuda13]', or 'teletensor[cuda12]' if nvidia-smi shows CUDA 12"
)


def open_backend(name: str, gpu: int | None, warn: Callable[[str], None] = log.warning) -> Backend:
    """`name` is "cupy", "numpy" or "auto", which falls back to NumPy unless a GPU was named."""
    if name != "numpy":
        try:
            from teletensor_worker.backends.cuda.backend import CupyBackend

            return CupyBackend(gpu or 0)
        except StartupError:
            raise
        except Exception as error:  # CuPy, the driver and the runtime each raise their own.
            cause = " ".join(str(error).split()) or type(error).__name__
            if name == "cupy" or gpu is not None:
                raise StartupError(
                    f"cannot use GPU {gpu or 0} through CuPy: {cause}. It needs an NVIDIA driver "
                    "and teletensor[cuda12] or teletensor[cuda13]."
                ) from error
            if _expects_a_gpu():
                warn(
                    "using the CPU, although this machine has an NVIDIA driver, since CuPy does "
                    f"not work: {cause}. To use the GPU, {_INSTALL_ADVICE}. To silence this, "
                    'ask for the backend "numpy".'
                )
            else:
                log.info("using the CPU, since CuPy finds no GPU: %s", cause)
    from teletensor_worker.backends.cpu.backend import NumpyBackend

    return NumpyBackend()


def will_be_the_cpu(name: str) -> bool:
    """As far as can be told without loading CuPy."""
    return name == "numpy" or (name == "auto" and not _expects_a_gpu())


def _expects_a_gpu() -> bool:
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not are_hidden and bool(shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl"))
