"""The child process in which libraries parse files, so that no file can end or swell the worker.

It holds readers by number and answers one request at a time. It ends when its connection does.
"""

import contextlib
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from teletensor_protocol import codec, schema
from teletensor_protocol.formats.common import FormatError
from teletensor_protocol.formats.disk import Source
from teletensor_protocol.formats.reader import Reader
from teletensor_protocol.layout import Layout
from teletensor_worker.errors import FileError
from teletensor_worker.services.files.folder import DataDir
from teletensor_worker.services.files.isolation import MEMORY_BYTES, SECONDS


def _answer(disk: DataDir, readers: dict[int, Reader], request: tuple[object, ...]) -> object:
    match request:
        case "open", int(number), (bytes(path), str(format), bytes(main_file)), bytes(stamp):
            source = Source(os.fsdecode(path), format, os.fsdecode(main_file))
            readers[number] = reader = Reader(disk, source, stamp)
            return reader.stamp, reader.digest(), reader.count
        case "describe", int(number), int(first), int(count):
            return readers[number].describe_some(first, count)
        case "read", int(number), str(name), block:
            return np.ravel(readers[number].read(name, schema.parser(Layout)(block))).view(np.uint8)
        case "check", int(number):
            readers[number].check_current()
        case "close", int(number):
            readers.pop(number).close()
    return None


def main(descriptor: str, root: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_DATA)[1]
    most = MEMORY_BYTES if most == resource.RLIM_INFINITY else min(most, MEMORY_BYTES)
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # If the machine runs out, we go before the worker does.
        Path("/proc/self/oom_score_adj").write_text("1000")
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    disk, connection = DataDir(Path(root)), Connection(int(descriptor))
    readers: dict[int, Reader] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while request := codec.unpack(connection.recv_bytes()):
            signal.alarm(SECONDS)  # It ends us even inside a library, and with the worker gone.
            failure: tuple[str, int, str] | None = None
            try:
                answer = _answer(disk, readers, request)
            except MemoryError:
                failure = "format", 0, f"parsing it takes more than {MEMORY_BYTES >> 30} GiB"
            except OSError as error:
                failure = "disk", error.errno or 0, error.strerror or str(error)
            except FileError as error:
                failure = "disk", 0, str(error)
            except ValueError as error:
                failure = "format" if isinstance(error, FormatError) else "request", 0, str(error)
            signal.alarm(0)
            connection.send_bytes(codec.pack(failure))
            if failure is None:
                connection.send_bytes(
                    answer.data if isinstance(answer, np.ndarray) else codec.pack(answer)
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
