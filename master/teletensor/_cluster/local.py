"""Workers that are children of this process."""

import importlib.util
import os
import secrets
import shutil
import socket
import tempfile
import time
import warnings

import zmq

from teletensor._base import sites
from teletensor._base.args import as_int
from teletensor._client import aside
from teletensor._client.channel import Target
from teletensor._client.contexts import shortage
from teletensor._cluster.child import Child, worker_arguments
from teletensor._cluster.cluster import Cluster
from teletensor._core.attach import attach, import_ops
from teletensor._core.device import Device
from teletensor_protocol import auth

_TIMEOUT = 10.0
_LEASE = float("inf")  # They end with us, so there is nobody to keep tensors from.
_STOP_SECONDS = 3.0
_MAX_FOLDER_LENGTH = 70  # A socket's path must fit about 100 bytes.


class _Children:
    """They listen in a private folder, which keeps others out. On Windows a token does that."""

    def __init__(self, arguments: list[str]) -> None:
        has_files = hasattr(socket, "AF_UNIX") and zmq.has("ipc")
        self._token = None if has_files else secrets.token_hex(32)
        self._folder = ""
        self._arguments = arguments
        self._children: list[Child] = []
        self.devices: list[Device] = []

    def start(self, extras: list[list[str]]) -> None:
        """Starts one worker for each list of further arguments, all at once."""
        first = len(self._children)
        try:
            aside.complete(lambda: self._spawn(extras))
        except OSError as error:
            raise shortage(error) from None
        import_ops()
        keys = None if self._token is None else auth.derive_keys(self._token)
        targets = {}
        for child in self._children[first:]:
            at = child.listening_on()
            targets[at] = Target(at, keys, _TIMEOUT, _LEASE, child.exited, child.shared, child.lane)
        attach(targets, self.devices.extend)

    def _spawn(self, extras: list[list[str]]) -> None:
        if not self._token and not self._folder:
            roomy = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_LENGTH
            self._folder = tempfile.mkdtemp(prefix="teletensor-", dir=None if roomy else "/tmp")
        for extra in extras:
            path = os.path.join(self._folder, str(len(self._children)))
            endpoint = "127.0.0.1:0" if self._token else f"ipc://{path}"
            self._children.append(Child(endpoint, self._arguments + extra, self._token))

    def warn(self) -> None:
        for warning in {warning for child in self._children for warning in child.warnings}:
            warnings.warn(warning, RuntimeWarning, stacklevel=sites.depth())

    def stop(self) -> None:
        for device in self.devices:
            device._link.close()
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self._children:
            child.reap(deadline)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def local(
    workers: int | None = None, *, backend: str = "auto", memory_limit: int | str | None = None
) -> Cluster:
    """Starts workers on this machine, which become the default cluster and end with this process.

    Args:
        workers: How many. The default is one for each GPU, or one on the CPU. They take the GPUs
            in turn.
        backend: "cupy", "numpy", or "auto" for CuPy wherever it finds a GPU.
        memory_limit: For each worker's tensors: bytes, or a size like "8GiB".
    """
    if workers is not None and as_int(workers, "local: workers") < 1:
        raise ValueError(f"local: workers must be at least 1, not {workers}")
    children = _Children(worker_arguments("local", backend, memory_limit))
    try:
        # Only a worker can count the GPUs, so the first goes ahead unless there are none to count.
        on_cpu = backend == "numpy" or not _has_cupy()
        children.start([[]] * ((workers or 1) if on_cpu else 1))
        gpus = children.devices[0]._welcome.gpus
        rest = range(len(children.devices), workers or gpus)
        children.start([["--gpu", str(n % gpus)] if gpus else [] for n in rest])
        children.warn()
        return Cluster(children.devices, children.stop)
    except BaseException:
        children.stop()
        raise


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None
