"""The `teletensor-worker` command."""

import argparse
import contextlib
import gc
import logging
import mmap
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from teletensor_protocol import auth, board, copying, limits
from teletensor_protocol.address import Address
from teletensor_protocol.lane import Lane
from teletensor_worker import ops
from teletensor_worker.backends.choice import open_backend, will_be_the_cpu
from teletensor_worker.backends.cpu import heap
from teletensor_worker.errors import StartupError
from teletensor_worker.server import metrics, stores
from teletensor_worker.server.daemon import Server
from teletensor_worker.server.router import Router
from teletensor_worker.server.terms import Policy

log = logging.getLogger("teletensor_worker")

T = TypeVar("T")

_PARENT_POLL_SECONDS = 0.05


def _argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Lets argparse show a parser's own message."""

    def argument(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return argument


def _endpoint(text: str) -> Address | str:
    if text.startswith("ipc://"):
        return f"ipc://{os.path.expanduser(text.removeprefix('ipc://'))}"
    return Address.parse(text)


def _path(text: str) -> Path:
    """A shell leaves the ~ of `--flag=~/folder`, and a service manager leaves every one."""
    return Path(os.path.expanduser(text))


def _formats(text: str) -> tuple[str, ...]:
    from teletensor_worker.services.files import parse_formats

    return parse_formats(text)


def _seconds(text: str) -> float:
    if not float(text) >= 0:
        raise ValueError(f"{text} is not a number of seconds")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="teletensor-worker", description="Hold tensors and run ops for teletensor clients."
    )
    add, size = parser.add_argument, _argument(limits.parse_size)
    add(
        "--bind",
        type=_argument(_endpoint),
        default=f"127.0.0.1:{limits.DEFAULT_PORT}",
        metavar="HOST:PORT",
        help="where to listen; port 0 picks a free one (default: %(default)s)",
    )
    add(
        "--advertise",
        type=_argument(Address.parse),
        metavar="HOST:PORT",
        help="where other workers reach this one (default: where their client does)",
    )
    add(
        "--backend",
        choices=["auto", "cupy", "numpy"],
        default="auto",
        help="auto is cupy if it finds a GPU, else numpy",
    )
    add("--gpu", type=int, metavar="N", help="which GPU to use (default: 0)")
    add(
        "--memory-limit",
        type=size,
        metavar="SIZE",
        help="for all clients' tensors, such as 8GiB (default: 90%% of the GPU or the machine)",
    )
    add(
        "--strict-memory",
        action="store_true",
        help="refuse an op that cannot work in tiles, if its scratch memory would pass the limit",
    )
    add(
        "--client-memory-limit",
        type=size,
        default=Policy.client_memory_limit,
        metavar="SIZE",
        help="for each client's tensors",
    )
    add(
        "--max-lease",
        type=_argument(_seconds),
        default=Policy.max_lease,
        metavar="SECONDS",
        help="the longest that a vanished client's tensors are kept (default: 12 hours)",
    )
    add(
        "--data-dir",
        type=_path,
        metavar="DIR",
        help="lets clients load and save files in this folder, and nowhere else",
    )
    add(
        "--data-formats",
        type=_argument(_formats),
        default=(),
        metavar="NAMES",
        help="also serves these from --data-dir: any of hdf5,zarr,parquet,arrow",
    )
    add(
        "--state-dir",
        type=_path,
        metavar="DIR",
        help="keeps published tensors here, so that they survive a restart",
    )
    add(
        "--metrics-bind",
        type=_argument(Address.parse),
        metavar="HOST:PORT",
        help="serves Prometheus metrics here, to anyone who can reach it",
    )
    add("--log-level", choices=["debug", "info", "warning", "error"], default="info")
    add("--parent", type=int, help=argparse.SUPPRESS)  # From tt.local, which owns the folder.
    add("--shared-fd", type=int, help=argparse.SUPPRESS)  # From tt.local too.
    add("--lane-fd", type=int, help=argparse.SUPPRESS)
    access = parser.add_mutually_exclusive_group()
    access.add_argument(
        "--token-file",
        type=_path,
        metavar="FILE",
        help=f"default: ${auth.TOKEN_VARIABLE}, else ~/.config/teletensor/token, made if missing",
    )
    access.add_argument("--insecure", action="store_true", help="admit anyone, unencrypted")
    return parser


def _keys(args: argparse.Namespace) -> auth.Keys | None:
    if args.insecure:
        if isinstance(args.bind, Address):
            log.warning("--insecure: anyone who can reach the port can use this worker")
        return None
    try:
        token = auth.read_token(args.token_file) if args.token_file else auth.find_token()
        if token is None:
            token = auth.create_token(auth.default_token_path())
            log.info("wrote a new token to %s; clients need a copy", auth.default_token_path())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot get the token: {error}") from None
    if warning := auth.weakness(token):
        log.warning("%s", warning)
    return auth.derive_keys(token)


def _socket_file(bind: Address | str) -> Path | None:
    return None if isinstance(bind, Address) else Path(bind.removeprefix("ipc://"))


def _wait_for_end(parent: int) -> None:
    if sys.platform == "win32" and os.name == "nt":  # There, an orphan keeps its parent's number.
        import _winapi

        with contextlib.suppress(OSError):
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
            _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
        return
    # Linux's PR_SET_PDEATHSIG would also fire when just the starting thread ends.
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)


def _tell_parent(warning: str) -> None:
    print(f"warning: {warning}", flush=True)


def _end_with_parent(parent: int, socket_file: Path | None) -> NoReturn:
    _wait_for_end(parent)
    if socket_file is not None:
        with contextlib.suppress(OSError):  # Our siblings are doing the same.
            # All sockets, since a sibling that was killed has left its own.
            for path in filter(Path.is_socket, socket_file.parent.iterdir()):
                path.unlink(missing_ok=True)
            socket_file.parent.rmdir()
    os._exit(0)


def _serve(args: argparse.Namespace) -> int:
    socket_file = _socket_file(args.bind)
    if will_be_the_cpu(args.backend):  # A GPU's compilers would queue up for one heap.
        heap.share_among_threads()
    if args.parent is not None:  # First, since starting CUDA can take seconds.
        watch = (args.parent, socket_file)
        threading.Thread(target=_end_with_parent, args=watch, name="parent", daemon=True).start()
    else:  # A daemon may outlive an upgrade, after which it must import nothing more of its own.
        ops.register_all()
        stores.import_all()
    copying.keep_freed_chunks()
    keys = _keys(args)
    backend = open_backend(args.backend, args.gpu, _tell_parent if args.parent else log.warning)
    if args.strict_memory and backend.gpu is None:
        heap.keep_little()
    limit = args.memory_limit or backend.total_memory * 9 // 10
    shared = replies = None
    if args.shared_fd is not None:
        shared = memoryview(mmap.mmap(args.shared_fd, 0))
        if args.lane_fd is not None:
            shared, replies = shared[: -board.BYTES], board.Board(shared)
        backend.share(shared)
    router = Router(args.bind, keys)
    policy = Policy(
        memory_limit=limit,
        client_memory_limit=args.client_memory_limit,
        strict_memory=args.strict_memory,
        max_lease=args.max_lease,
        advertised=str(args.advertise or ""),
        guest_key=router.guest_key,
        data_dir=args.data_dir,
        data_formats=args.data_formats,
        state_dir=args.state_dir,
        shared=shared,
        lane=None if args.lane_fd is None else Lane(args.lane_fd),
        board=replies,
    )
    server = Server(router, backend, policy)
    if args.metrics_bind:
        metrics.serve(args.metrics_bind, server.monitor)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: server.stop("the worker was stopped"))
    log.info(
        "running %s %s on %s, with %s for tensors",
        *(backend.name, backend.xp.__version__, backend.hardware, limits.format_size(limit)),
    )
    with contextlib.suppress(BrokenPipeError):
        print(f"listening on {router.endpoint}", flush=True)
    gc.freeze()  # Or each full collection would hold up a command while it walks the modules.
    status = server.run()
    if socket_file is not None:
        socket_file.unlink(missing_ok=True)
    return status


def main() -> NoReturn:
    parser = _parser()
    args = parser.parse_args()
    if args.backend == "numpy" and args.gpu is not None:
        parser.error("--gpu cannot go with --backend numpy")
    if args.state_dir and os.name == "nt":
        parser.error("--state-dir needs Linux or macOS")
    if args.data_formats and args.data_dir is None:
        parser.error("--data-formats needs --data-dir")
    logging.basicConfig(
        level=args.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s"
    )
    try:
        status = _serve(args)
    except StartupError as error:
        sys.exit(f"teletensor-worker: {error}")
    logging.shutdown()
    os._exit(status)  # An op may still be running, and must not see the interpreter torn down.
