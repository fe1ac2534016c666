"""A worker that is a child of this process."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time

from teletensor._base.errors import ConnectError
from teletensor._client.shared import SharedMemory
from teletensor_protocol.auth import TOKEN_VARIABLE
from teletensor_protocol.lane import Lane
from teletensor_protocol.limits import parse_size

# Dask sets it. glibc then gives every array's pages back, and faults them in again for the next.
_NOT_INHERITED = "MALLOC_TRIM_THRESHOLD_"


def worker_arguments(caller: str, backend: str, memory_limit: int | str | None) -> list[str]:
    if backend not in ("auto", "cupy", "numpy"):
        raise ValueError(f'{caller}: backend must be "auto", "cupy" or "numpy", not {backend!r}')
    limit = [] if memory_limit is None else ["--memory-limit", str(parse_size(str(memory_limit)))]
    return ["--backend", backend, *limit]


class Child:
    """It ends with this process. Without a token it admits anyone."""

    def __init__(self, endpoint: str, arguments: list[str], token: str | None = None) -> None:
        self.shared: SharedMemory | None = None
        self.lane: Lane | None = None
        self.warnings: list[str] = []  # What it had to say as it started.
        command = [sys.executable, "-P", "-m", "teletensor_worker", "--bind", endpoint]
        command += ["--parent", str(os.getpid()), "--log-level", "warning"]
        settings = {name: value for name, value in os.environ.items() if name != _NOT_INHERITED}
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        if token is None:
            command.append("--insecure")
        else:
            settings[TOKEN_VARIABLE] = token
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            self._errors = undo.enter_context(tempfile.TemporaryFile())
            undo.callback(self._release)
            passed = self._share(theirs) if endpoint.startswith("ipc://") else {}
            self.process = subprocess.Popen(
                [*command, *(f"{flag}={fd}" for flag, fd in passed.items()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                pass_fds=[*passed.values()],
                env=settings,
                # Ctrl-C in the terminal is for us, and not for the workers.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            undo.pop_all()

    def _share(self, theirs: contextlib.ExitStack) -> dict[str, int]:
        """Returns the worker's flags, with descriptors that stay open until `theirs` ends."""
        try:
            self.shared = theirs.enter_context(SharedMemory())
        except OSError:  # This is not Linux. The socket will do instead.
            return {}
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with near:
            for end in (near, theirs.enter_context(far)):
                end.setblocking(False)
            self.lane = Lane(near.detach())
        return {"--shared-fd": self.shared.fd, "--lane-fd": far.fileno()}

    def listening_on(self) -> str:
        """Waits until it is ready."""
        assert self.process.stdout is not None
        for data in self.process.stdout:
            line = data.decode(errors="replace").strip()
            if line.startswith("listening on "):
                return line.removeprefix("listening on ")
            if line.startswith("warning: "):
                self.warnings.append(line.removeprefix("warning: "))
        self.process.wait()
        raise ConnectError(f"a local worker did not start: it {self.exited()}")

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
        self._release()
        with self.process, self._errors:
            try:
                self.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                self.process.kill()

    def _release(self) -> None:
        if self.shared:
            self.shared.release()
        if self.lane:
            self.lane.close()
