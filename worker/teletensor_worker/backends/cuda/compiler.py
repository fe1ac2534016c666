"""Compiles kernels with CuPy's NVRTC binding and keeps the results on disk. Needs no GPU.

`cupy.RawModule` would do both, but it forces flush-to-zero, which loses subnormals.
"""

import functools
import hashlib
from collections.abc import Sequence
from importlib import resources

from cupy_backends.cuda.libs import nvrtc

from teletensor_worker.backends.aside import aside
from teletensor_worker.backends.cuda import disk_cache
from teletensor_worker.backends.cuda.kernel import Kernel

_FIRST_WITH_MINIMAL = (12, 4)


class CompileError(Exception):
    """NVRTC refused a kernel. The message is its log."""


@functools.cache
def step_aside_for_cupy() -> None:
    """CuPy compiles its own kernels in the middle of an op, on the thread that runs it."""
    nvrtc.compileProgram = aside()(nvrtc.compileProgram)


@functools.cache
def _sources() -> dict[str, str]:
    folder = resources.files(__package__) / "kernels"
    files = (file for file in folder.iterdir() if file.name.endswith((".cu", ".cuh")))
    return {file.name: file.read_text(encoding="utf-8") for file in files}


@functools.cache
def _headers() -> dict[str, str]:
    return {name: text for name, text in sorted(_sources().items()) if name.endswith(".cuh")}


def _options(capability: int) -> list[str]:
    return [
        "--std=c++17",
        f"--gpu-architecture=sm_{capability}{'a' * (capability == 90)}",  # With Hopper's own.
        *["--minimal"] * (nvrtc.getVersion() >= _FIRST_WITH_MINIMAL),  # Less to parse each time.
        "--device-as-default-execution-space",  # NVRTC 13.0 takes generic lambdas for host code.
    ]


def compile_entries(
    source: str, entries: Sequence[str], capability: int, text: str = ""
) -> tuple[list[str], bytes]:
    """Compiles `entries` of one source file, or of `text`. Returns mangled names and the cubin."""
    headers = _headers()
    texts, names = [text.encode() for text in headers.values()], [n.encode() for n in headers]
    program = nvrtc.createProgram(text or _sources()[source], source, texts, names)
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


@functools.cache
def _toolchain(capability: int) -> bytes:
    """A digest of all that a cubin depends on, besides its own source."""
    inputs = (_headers(), _options(capability), nvrtc.getVersion())
    return hashlib.sha256(repr(inputs).encode()).digest()


def compile_cached(kernel: Kernel, capability: int) -> tuple[str, bytes]:
    """Returns one kernel's mangled name and cubin. Any thread may call it, and it frees the GIL."""
    source = f"{kernel.entry}\n{kernel.text or _sources()[kernel.source]}"
    key = hashlib.sha256(_toolchain(capability) + source.encode()).hexdigest()
    if stored := disk_cache.read(key):
        stored_name, _, cubin = stored.partition(b"\n")
        return stored_name.decode(), cubin
    (name,), cubin = compile_entries(kernel.source, [kernel.entry], capability, kernel.text)
    disk_cache.write(key, name.encode() + b"\n" + cubin)
    return name, cubin
