"""cuBLASLt's one call, through ctypes.

CuPy does not bind it, and refuses its own cuBLAS calls while a graph is captured. cuBLAS itself
allows them, given a workspace that outlives the graph.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import NamedTuple, TypeAlias

import cupy
import numpy as np
from cuda import pathfinder

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops.linalg import Activation
from teletensor_worker.backends.cuda.gpu import lasting_memory

# From library_types.h, cublas_api.h and cublasLt.h.
_TYPES = {
    dtypes.float32: 0,
    dtypes.float64: 1,
    dtypes.float16: 2,
    dtypes.complex64: 4,
    dtypes.complex128: 5,
    dtypes.bfloat16: 14,
}
_SUM_IN_FLOAT32, _SUM_IN_FLOAT64, _SUM_FROM_TF32 = 68, 70, 77
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_TRANSPOSE_FIRST, _TRANSPOSE_SECOND, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_ACTIVATIONS: dict[Activation, int] = {"none": 0, "relu": 2, "gelu_tanh": 32}
_NO_EPILOGUE, _WITH_BIAS = 1, 4
_MAX_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)
_REDUCE_IN_FULL_PRECISION = 2  # Else a sum that is split among blocks may be finished in halves.
_ALLOCATION_FAILED = 3

_WORKSPACE_BYTES = 32 << 20  # What NVIDIA recommends for Hopper, and more than older cards need.
_BEST_ALIGNMENT = 16

_Value: TypeAlias = c_int | c_int64 | c_uint64 | c_size_t | c_void_p


class CublasError(Exception):
    """cuBLAS refused a call."""


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


class _Object(c_void_p):
    """One of the library's objects, which lasts as long as this handle to it."""

    kind: str

    def set(self, attribute: int, value: _Value) -> None:
        size = c_size_t(ctypes.sizeof(value))
        _call(f"{self.kind}SetAttribute", self, attribute, byref(value), size)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    library.cublasLtMatmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
    return library


def _error(status: int) -> Exception:
    text = _library().cublasLtGetStatusString(status).decode()
    return (MemoryError if status == _ALLOCATION_FAILED else CublasError)(f"cuBLAS: {text}")


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*args):
        raise _error(status)


def _create(kind: str, *args: object) -> _Object:
    made = _Object()
    made.kind = kind
    _call(f"{kind}Create", byref(made), *args)
    weakref.finalize(made, _call, f"{kind}Destroy", c_void_p(made.value)).atexit = False
    return made


@functools.cache
def _context(stream: int) -> tuple[_Object, cupy.cuda.MemoryPointer]:
    """A handle and a workspace. Calls on one stream run in turn, so they can share both."""
    return _create(""), lasting_memory(_WORKSPACE_BYTES)


class Matrices(NamedTuple):
    """An evenly spaced batch of matrices, in elements."""

    dtype: DType
    shape: tuple[int, ...]  # (batch, rows, columns)
    step: int  # From one matrix to the next.
    by_rows: bool  # Whether the runs in memory are its rows or its columns.
    pitch: int  # From one run to the next.

    def describe(self) -> _Object:
        """To cuBLAS, runs are columns."""
        batch, rows, columns = self.shape
        sizes = map(c_uint64, (columns, rows) if self.by_rows else (rows, columns))
        layout = _create("MatrixLayout", _TYPES[self.dtype], *sizes, c_int64(self.pitch))
        layout.set(_BATCH_COUNT, c_int(batch))
        layout.set(_BATCH_STRIDE, c_int64(self.step))
        return layout


class Gemm:
    """out = activation(alpha * a @ b + addend + bias). `out` and `addend` lie by rows.

    cuBLAS takes such a matrix for its transpose, so it is asked for b.T @ a.T.
    """

    def __init__(
        self,
        stream: int,
        out: Matrices,
        a: Matrices,
        b: Matrices,
        addend: Matrices | None,
        *,
        has_bias: bool,
        alpha: float,
        activation: Activation,
        tf32: bool,
    ) -> None:
        scale = dtypes.widen_half(a.dtype)
        if dtypes.real_part(scale) == dtypes.float64:
            summing = _SUM_IN_FLOAT64
        else:
            summing = _SUM_FROM_TF32 if tf32 and scale == a.dtype else _SUM_IN_FLOAT32
        self._operation = operation = _create("MatmulDesc", summing, _TYPES[scale])
        operation.set(_TRANSPOSE_FIRST, c_int(not b.by_rows))
        operation.set(_TRANSPOSE_SECOND, c_int(not a.by_rows))
        epilogue = _ACTIVATIONS[activation] | _WITH_BIAS * has_bias
        operation.set(_EPILOGUE, c_int(epilogue or _NO_EPILOGUE))
        self._stream, self._bias = stream, 0
        self._layouts = [each.describe() for each in (b, a, addend or out, out)]
        self._scales = np.array([alpha, addend is not None], scale)
        self._calls: dict[int, Callable[[int, int, int, int], int]] = {}

    def __call__(self, out: int, a: int, b: int, addend: int = 0, bias: int = 0) -> None:
        if bias != self._bias:
            self._operation.set(_BIAS_POINTER, c_void_p(bias))
            self._bias = bias
        bits = out | a | b | addend | bias | _BEST_ALIGNMENT
        alignment = bits & -bits
        if alignment not in self._calls:
            self._calls[alignment] = self._choose(alignment)
        if status := self._calls[alignment](out, a, b, addend or out):
            raise _error(status)

    def _choose(self, alignment: int) -> Callable[[int, int, int, int], int]:
        """Asks for the best algorithm, and binds all arguments but the addresses."""
        (handle, workspace), operation = _context(self._stream), self._operation
        preference = _create("MatmulPreference")
        preference.set(_MAX_WORKSPACE, c_size_t(_WORKSPACE_BYTES))
        preference.set(_REDUCTIONS, c_int(_REDUCE_IN_FULL_PRECISION))
        for attribute in _ALIGNMENTS:
            preference.set(attribute, c_int(alignment))
        best, found = _Heuristic(), c_int()
        question = handle, operation, *self._layouts, preference
        _call("MatmulAlgoGetHeuristic", *question, 1, byref(best), byref(found))
        if not found.value:
            raise CublasError("cuBLAS has no algorithm for this product")

        matmul, (of_b, of_a, of_addend, of_out) = _library().cublasLtMatmul, self._layouts
        alpha, beta = (c_void_p(self._scales[at:].ctypes.data) for at in (0, 1))
        rest = byref(best), c_void_p(workspace.ptr), _WORKSPACE_BYTES, c_void_p(self._stream)
        return lambda out, a, b, addend: matmul(
            handle, operation, alpha, b, of_b, a, of_a, beta, addend, of_addend, out, of_out, *rest
        )
