"""cuDNN, through NVIDIA's frontend. A graph is built once, and then only given addresses."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.aside import aside
from teletensor_worker.backends.cuda import gil

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

log = logging.getLogger(__name__)

# The frontend has no type annotations.
Graph: TypeAlias = Any
GraphTensor: TypeAlias = Any
Describe: TypeAlias = Callable[[Graph, list[GraphTensor]], Sequence[GraphTensor]]

CACHED_PLANS = 1024

_TYPES = {
    dtypes.float16: "HALF",
    dtypes.bfloat16: "BFLOAT16",
    dtypes.float32: "FLOAT",
    dtypes.int32: "INT32",
    dtypes.int64: "INT64",
}
_SPARE_WORKSPACE = 256 << 20
# Where cuDNN loads and compiles, with how many arguments each takes. The frontend keeps the GIL.
_SLOW_CALLS = {"cudnnCreate": 1, "cudnnBackendFinalize": 1, "cudnnBackendGetAttribute": 6}

_building = threading.Lock()  # A handle serves one thread at a time.


class Plan(NamedTuple):
    gpu: Gpu
    graph: Graph
    handle: int
    workspace_bytes: int

    def __call__(self, addresses: Iterable[int]) -> None:
        """Takes an aligned address for each layout that the plan was built with."""
        workspace = self.gpu.empty(self.workspace_bytes, np.uint8) if self.workspace_bytes else None
        self.graph._execute(
            dict(enumerate(addresses, 1)),
            0 if workspace is None else self.gpu.address(workspace),
            self.handle,
        )


class Cudnn:
    def __init__(self, gpu: Gpu) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        # The frontend looks for these by name alone, and so finds only what is loaded already.
        for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
            path = load_nvidia_dynamic_lib(name).abs_path
        self._gpu, self.frontend = gpu, _import_frontend()
        try:
            freeing = gil.freeing(str(path), _SLOW_CALLS)
            self.frontend._pybind_module._set_dlhandle_cudnn(freeing._handle)
        except OSError as error:
            log.warning("all clients will wait while cuDNN builds a plan: %s", error)
        self._handle, self._builder = self.frontend.create_handle(), self.frontend.create_handle()
        self.frontend.set_stream(self._handle, gpu.stream.ptr)

    def plan(
        self,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        describe: Describe,
        *,
        tensor_cores: bool = True,
    ) -> Plan | None:
        """`describe` makes the outputs from the inputs. None if cuDNN has no way to run that."""
        with aside(), _building:
            return self._build(inputs, outputs, describe, tensor_cores)

    def _build(
        self,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        describe: Describe,
        tensor_cores: bool,
    ) -> Plan | None:
        frontend, notes = self.frontend, self.frontend.numerical_note
        wide = self._type(dtypes.float32)
        # Its kernel cache would spare compiling for each length, but with one attention is wrong.
        graph = frontend.pygraph(
            io_data_type=self._type(inputs[0].dtype),
            intermediate_data_type=wide,
            compute_data_type=wide,
            handle=self._builder,
        )
        tensors = [
            graph.tensor(x.shape, x.strides, self._type(x.dtype), name=str(uid), uid=uid)
            for uid, x in enumerate(inputs, 1)
        ]
        try:
            made = zip(describe(graph, tensors), outputs, strict=True)
            for uid, (tensor, x) in enumerate(made, len(inputs) + 1):
                tensor.set_output(True).set_dim(x.shape).set_stride(x.strides).set_uid(uid)
                tensor.set_data_type(self._type(x.dtype))
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([frontend.heur_mode.A, frontend.heur_mode.FALLBACK])
            inexact = [notes.DOWN_CONVERT_INPUTS, *([] if tensor_cores else [notes.TENSOR_CORE])]
            graph.deselect_numeric_notes(inexact)
            nbytes = sum(x.nbytes for x in (*inputs, *outputs))
            graph.deselect_workspace_greater_than(4 * nbytes + _SPARE_WORKSPACE)
            graph.check_support()
            graph.build_plans()
        except (frontend.cudnnGraphNotSupportedError, RuntimeError) as error:
            log.debug("cuDNN refused %s: %s", inputs, error)
            return None
        return Plan(self._gpu, graph, self._handle, graph.get_workspace_size())

    def _type(self, dtype: DType) -> object:
        return getattr(self.frontend.data_type, _TYPES[dtype])


def _import_frontend() -> ModuleType:
    """Left alone it imports PyTorch wherever that is installed, which takes seconds."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("cudnn")
    finally:
        if hidden:
            del sys.modules["torch"]


@functools.cache
def library(gpu: Gpu) -> Cudnn | None:
    """None without cuDNN, which has no wheels for some Pythons and which older installs lack."""
    with aside(), _building:
        return _load(gpu)


@functools.cache  # Several clients may have asked at once.
def _load(gpu: Gpu) -> Cudnn | None:
    try:
        return Cudnn(gpu)
    except (ImportError, OSError, RuntimeError) as error:
        log.warning(
            "convolution and attention will be slow without cuDNN; install teletensor[cuda12] or "
            "teletensor[cuda13] again (%s)",
            error,
        )
        return None
