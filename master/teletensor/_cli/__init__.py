"""The `teletensor` command. Each module here adds its subcommands, which return an exit status."""

import argparse
import errno
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import teletensor as tt
from teletensor._cli import ops, status, token
from teletensor._cli.wording import explain, printable
from teletensor_protocol import startup

_SIGPIPE = 13  # Windows has no name for it.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="teletensor", description="Look at workers, and run one op on them.")
    parser.add_argument("--version", action="version", version=f"teletensor {tt.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (status, token, ops):
        module.add_to(commands)
    return parser


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status. Ctrl-C and a closed pipe get the ones that a shell would report."""
    parser = _parser()
    args = parser.parse_args(arguments or ["--help"])
    try:
        exit_status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if _is_closed_pipe(error):
            return 128 + _SIGPIPE
        print(f"teletensor: {explain(error)}", file=sys.stderr)
        return 1
    return exit_status


def _is_closed_pipe(error: Exception) -> bool:
    """Windows calls that an invalid argument. An error about a file would have its name."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (is_invalid and os.name == "nt")


def _show_warning(message: Warning | str, *where: object) -> None:
    print(f"teletensor: warning: {printable(str(message))}", file=sys.stderr)


def main() -> NoReturn:
    if sys.stdout is None:
        sys.exit("teletensor: standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    try:
        startup.raise_on_interrupt()
        exit_status = run(sys.argv[1:])
    except KeyboardInterrupt:
        exit_status = 128 + signal.SIGINT
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or a second Ctrl-C would trace the clean-up.
    # Python would wait to write what a failed command has left in the buffer, or complain of it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(exit_status)
