"""The worker's side of `parser`: a reader whose library runs in a child process."""

import itertools
import os
import signal
import subprocess
import sys

from teletensor_protocol import auth, codec, schema
from teletensor_protocol.codec import HostArray
from teletensor_protocol.formats.common import FormatError
from teletensor_protocol.formats.disk import Source
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages.files import MAX_BLOCK_BYTES, StoredTensor
from teletensor_worker.errors import FileError
from teletensor_worker.services.files.folder import DataDir

MEMORY_BYTES = 4 << 30
SECONDS = 60  # For each request.
_MAX_PARSERS = 16
_SETTINGS = {
    "HDF5_PLUGIN_PRELOAD": "::",  # Loads no plugin at all.
    # Memory that is only set aside, for arenas and for threads, would count against the limit.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "4",
    "MALLOC_ARENA_MAX": "4",
}
_parse_failure = schema.parser(tuple[str, int, str] | None)


class Parser:
    """One client's child process. It starts when it is first asked, and again after `stop`."""

    def __init__(self, folder: DataDir) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self.numbers = itertools.count()
        self.open: set[int] = set()

    def ask(self, *request: object) -> bytes:
        process = self._process or self._start()
        try:
            self._connection.send_bytes(codec.pack(request))
            failure = _parse_failure(codec.unpack(self._connection.recv_bytes(MAX_BLOCK_BYTES)))
            if failure is None:
                return self._connection.recv_bytes(MAX_BLOCK_BYTES)
        except (EOFError, OSError, ValueError):
            self.stop()
            if process.returncode == -signal.SIGALRM:
                raise FormatError(f"parsing a block of it takes more than {SECONDS} s") from None
            raise FormatError("it is damaged, or too large to parse: its library crashed") from None
        kind, number, message = failure
        if kind == "disk":
            raise OSError(number, message)
        raise (FormatError if kind == "format" else ValueError)(message)

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._process = None
            self._folder.parsers -= 1
            self.open.clear()

    def _start(self) -> subprocess.Popen[bytes]:
        from multiprocessing import Pipe

        if self._folder.parsers >= _MAX_PARSERS:
            raise FileError(f"{_MAX_PARSERS} clients are loading such files here already")
        self._connection, theirs = Pipe()
        settings = {name: text for name, text in os.environ.items() if name != auth.TOKEN_VARIABLE}
        module = [sys.executable, "-P", "-m", f"{__package__}.parser"]
        with theirs:
            self._process = subprocess.Popen(
                [*module, str(theirs.fileno()), str(self._folder.root)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=settings | _SETTINGS,
                start_new_session=True,  # Ctrl-C is for the worker.
            )
        self._folder.parsers += 1
        return self._process


class IsolatedReader:
    """What the file service needs of a `Reader`. The child's answers are checked like a peer's."""

    def __init__(self, parser: Parser, source: Source, stamp: bytes) -> None:
        self.path = source.path
        self._parser, self._number = parser, next(parser.numbers)
        where = os.fsencode(source.path), source.format, os.fsencode(source.main_file)
        answer = codec.unpack(parser.ask("open", self._number, where, stamp))
        self.stamp, self._digest, self.count = schema.parser(tuple[bytes, bytes, int])(answer)
        parser.open.add(self._number)

    def close(self) -> None:
        if self._number in self._parser.open:
            self._ask("close")
            self._parser.open.discard(self._number)

    def check_current(self) -> None:
        self._ask("check")

    def digest(self) -> bytes:
        return bytes(self._digest)

    def describe_some(self, first: int, count: int) -> tuple[StoredTensor, ...]:
        answer = codec.unpack(self._ask("describe", first, count))
        return tuple(schema.parser(tuple[StoredTensor, ...])(answer))

    def read(self, name: str, block: Layout) -> HostArray:
        return codec.decode_array(self._ask("read", name, block), block.dtype, block.shape)

    def _ask(self, verb: str, *fields: object) -> bytes:
        if self._number not in self._parser.open:
            raise FormatError("its library crashed on another file of this load")
        return self._parser.ask(verb, self._number, *fields)
