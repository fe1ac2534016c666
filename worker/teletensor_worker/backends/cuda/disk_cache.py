"""Compiled kernels on disk, shared by a user's workers. The least recently used go first."""

import contextlib
import hashlib
import itertools
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)

MAX_BYTES = 256 << 20  # Several thousand kernels.
_WRITES_BETWEEN_PRUNES = 64  # Listing a full cache takes as long as compiling a kernel.
_DIGEST_BYTES = 32

_writes = itertools.count()


def folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "teletensor", "kernels")


def read(key: str) -> bytes | None:
    """What was written under `key`, if it is still there and whole."""
    path = folder() / key
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # A cache that is baked into an image is read-only.
        path.touch()
    digest, body = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return body if hashlib.sha256(body).digest() == digest else None


def write(key: str, body: bytes) -> None:
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), delete=False) as file:
            file.write(hashlib.sha256(body).digest() + body)
        os.replace(file.name, folder() / key)
        if next(_writes) % _WRITES_BETWEEN_PRUNES == 0:
            prune(MAX_BYTES)
    except OSError as error:
        log.warning("cannot cache a compiled kernel: %s", error)


def prune(max_bytes: int) -> None:
    """Keeps the most recently used files that fit. Other workers may be pruning too."""
    files = []
    for path in folder().iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        max_bytes -= size
        if max_bytes < 0:
            path.unlink(missing_ok=True)
