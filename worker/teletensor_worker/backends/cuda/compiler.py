"""Compiles kernels with CuPy's NVRTC binding and keeps the results on disk. Needs no GPU.

`cupy.RawModule` would do both, but it forces flush-to-zero, which loses subnormals.
"""

import contextlib
import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from cupy_backends.cuda.libs import nvrtc

from teletensor_worker.backends.cuda.kernel import Kernel

log = logging.getLogger(__name__)


class CompileError(Exception):
    """NVRTC refused a kernel. The message is its log."""


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files(__package__) / "kernels"
    files = (file for file in folder.iterdir() if file.name.endswith((".cu", ".cuh")))
    return {file.name: file.read_text(encoding="utf-8") for file in files}


def _headers() -> dict[str, str]:
    return {name: text for name, text in sorted(_sources().items()) if name.endswith(".cuh")}


def _options(capability: int) -> list[str]:
    return [
        "--std=c++17",
        f"--gpu-architecture=sm_{capability}",
        "--generate-line-info",
        "--device-as-default-execution-space",  # NVRTC 13.0 takes generic lambdas for host code.
    ]


def compile_entries(
    source: str, entries: Sequence[str], capability: int
) -> tuple[list[str], bytes]:
    """Compiles `entries` of one source file. Returns their mangled names and the cubin."""
    headers = _headers()
    texts, names = [text.encode() for text in headers.values()], [n.encode() for n in headers]
    program = nvrtc.createProgram(_sources()[source], source, texts, names)
    try:
        for entry in entries:
            nvrtc.addNameExpression(program, entry)
        try:
            nvrtc.compileProgram(program, _options(capability))
        except nvrtc.NVRTCError:
            raise CompileError(nvrtc.getProgramLog(program)) from None
        return [nvrtc.getLoweredName(program, entry) for entry in entries], nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)


def _cache_path(kernel: Kernel, capability: int) -> Path:
    inputs = (kernel, _sources()[kernel.source], _headers(), _options(capability))
    key = hashlib.sha256(repr((inputs, nvrtc.getVersion())).encode()).hexdigest()
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root, "teletensor", "kernels", key)


def compile_cached(kernel: Kernel, capability: int) -> tuple[str, bytes]:
    """Returns one kernel's mangled name and cubin, from the disk cache if it is there and whole."""
    path = _cache_path(kernel, capability)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            stored_name, _, cubin = stored[32:].partition(b"\n")
            return stored_name.decode(), cubin
    (name,), cubin = compile_entries(kernel.source, [kernel.entry], capability)
    body = name.encode() + b"\n" + cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(body).digest() + body)
        os.replace(file.name, path)
    except OSError as error:
        log.warning("cannot cache a compiled kernel: %s", error)
    return name, cubin
