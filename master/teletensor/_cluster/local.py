"""Workers that are children of this process."""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time

from teletensor._base.args import as_int
from teletensor._base.errors import ConnectError
from teletensor._client.channel import Target
from teletensor._client.shared import SharedMemory
from teletensor._cluster.cluster import Cluster
from teletensor._core.attach import attach
from teletensor._core.device import Device
from teletensor_protocol.auth import TOKEN_VARIABLE
from teletensor_protocol.lane import Lane
from teletensor_protocol.limits import parse_size

_TIMEOUT = 10.0
_LEASE = float("inf")  # They end with us, so there is nobody to keep tensors from.
_STOP_SECONDS = 3.0
_MAX_FOLDER_LENGTH = 70  # A socket's path must fit about 100 bytes.


class Child:
    """A worker process, which ends with this one. Without a token it admits anyone."""

    def __init__(self, endpoint: str, arguments: list[str], token: str | None = None) -> None:
        self.endpoint = endpoint
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `reap`)
        command = [sys.executable, "-P", "-m", "teletensor_worker", "--bind", self.endpoint]
        command += ["--parent", str(os.getpid()), "--log-level", "warning"]
        settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        if token is None:
            command.append("--insecure")
        else:
            settings[TOKEN_VARIABLE] = token
        self._shared = self._lane = None
        passed = []
        with contextlib.ExitStack() as stack:
            if endpoint.startswith("ipc://"):
                with contextlib.suppress(OSError):  # The socket will do instead.
                    self._shared = stack.enter_context(SharedMemory())
                    command += ["--shared-fd", str(self._shared.fd)]
                    passed.append(self._shared.fd)
                    ours, theirs = socket.socketpair(
                        type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
                    )
                    self._lane = Lane(ours.detach())
                    passed.append(stack.enter_context(theirs).fileno())
                    command += ["--lane-fd", str(passed[-1])]
            self.process = subprocess.Popen(
                command + arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                pass_fds=passed,
                env=os.environ | settings,
                start_new_session=True,  # Ctrl-C in the terminal is for us, not for the workers.
            )

    def listening_on(self) -> str:
        """Waits until it is ready."""
        assert self.process.stdout is not None
        for line in self.process.stdout:
            if line.startswith(b"listening on"):
                return bytes(line).removeprefix(b"listening on").strip().decode(errors="replace")
        self.process.wait()
        raise ConnectError(f"a local worker did not start: it {self.exited()}")

    def wait_until_ready(self) -> Target:
        self.listening_on()
        return Target(self.endpoint, None, _TIMEOUT, _LEASE, self.exited, self._shared, self._lane)

    def exited(self) -> str | None:
        """For a background thread, since Ctrl-C inside `poll` can leave Popen locked for good."""
        status = self.process.poll()
        if status is None:
            return None
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        with contextlib.suppress(ValueError):  # The file is closed.
            self._errors.seek(0)
            how = ": ".join([how, *self._errors.read().decode(errors="replace").splitlines()[-1:]])
        return how

    def reap(self, deadline: float) -> None:
        if self._shared:
            self._shared.release()
        if self._lane:
            self._lane.close()
        with self.process, self._errors:
            try:
                self.process.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                self.process.kill()


class _Children:
    def __init__(self, arguments: list[str]) -> None:
        roomy = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_LENGTH
        self._folder = tempfile.mkdtemp(prefix="teletensor-", dir=None if roomy else "/tmp")
        self._arguments = arguments
        self._children: list[Child] = []
        self.devices: list[Device] = []

    def start(self, extras: list[list[str]]) -> None:
        """Starts one worker for each list of further arguments, all at once."""
        first = len(self._children)
        for extra in extras:
            path = os.path.join(self._folder, str(len(self._children)))
            # The private folder keeps others out, so the socket needs no token.
            self._children.append(Child(f"ipc://{path}", self._arguments + extra))
        targets = {child.endpoint: child.wait_until_ready() for child in self._children[first:]}
        attach(targets, self.devices.extend)

    def stop(self) -> None:
        for device in self.devices:
            device._link.close()
        for child in self._children:
            child.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self._children:
            child.reap(deadline)
        shutil.rmtree(self._folder, ignore_errors=True)


def worker_arguments(caller: str, backend: str, memory_limit: int | str | None) -> list[str]:
    if backend not in ("auto", "cupy", "numpy"):
        raise ValueError(f'{caller}: backend must be "auto", "cupy" or "numpy", not {backend!r}')
    limit = [] if memory_limit is None else ["--memory-limit", str(parse_size(str(memory_limit)))]
    return ["--backend", backend, *limit]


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
    except BaseException:
        children.stop()
        raise
    return Cluster(children.devices, children.stop)


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None
