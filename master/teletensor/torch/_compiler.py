"""`torch.compile(model, backend="teletensor")`: each graph, forward or backward, is one program.

A graph is traced by running it on the device, so it has the same rules as eager code and gives the
same results. Sizes that PyTorch leaves open are filled in by each call, which may trace it again.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import teletensor as tt
from teletensor._core.device import Device
from teletensor.torch import _errors, _graphs, _private, _programs, _tensors
from teletensor.torch._private import NAME, Graph, Kernel
from teletensor.torch._programs import Args, Body, Kwargs

aten = torch.ops.aten

_MAX_SHAPES = 256  # For each graph.

# In parts, so that a loss saves its logits for the backward pass, and not a wider copy of them.
_DECOMPOSED = [aten._log_softmax.default, aten._log_softmax_backward_data.default]


def _settings() -> object:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return torch.get_default_dtype(), cuda.matmul.fp32_precision, cudnn.conv.fp32_precision


def _as_program(graph: Graph) -> Kernel:
    graph.recompile()

    def body(args: Args, kwargs: Kwargs) -> Any:
        results = graph.forward(*tree_map_only(tt.Tensor, _tensors.wrap, args))
        return tree_map_only(torch.Tensor, _tensors.unwrap, results)

    def prepare(args: Args, kwargs: Kwargs, device: Device) -> Body:
        return body

    program = _errors.translating(_programs.cached(prepare, (), _settings, _MAX_SHAPES))
    if _graphs.needs_exact_strides(graph):  # `as_strided` counts from the start of a storage.
        program = _for_each_offset(program)
    inputs = graph.graph.find_nodes(op="placeholder")
    if any(x.device.type == NAME for node in inputs for x in _graphs.tensors_of(node)):
        return program
    return functools.partial(program, device=next(iter(_ours(graph))))


def _for_each_offset(program: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        offsets = [each.storage_offset() for each in args if isinstance(each, torch.Tensor)]
        return program(*args, offsets=offsets, **kwargs)

    return run


def _ours(graph: Graph) -> set[torch.device]:
    return {device for device in _graphs.devices_of(graph) if device.type == NAME}


def _convolves(graph: Graph) -> bool:
    targets = (aten.convolution.default, aten.convolution_backward.default)
    return any(node.target in targets for node in graph.graph.nodes)


class _Compilation:
    """One graph's forward and backward passes. The first may save tensors with other strides."""

    def __init__(self) -> None:
        self._has_free_strides = False

    def forward(self, graph: Graph, examples: Sequence[Any]) -> Kernel:
        if not self._is_one_program(graph):
            return graph.forward
        visible = _private.count_visible_outputs()
        _graphs.write_in_place(graph)
        if _convolves(graph) and visible is not None and not _graphs.needs_exact_strides(graph):
            self._has_free_strides = True
            self._free_strides(graph, visible)
        return _as_program(graph)

    def backward(self, graph: Graph, examples: Sequence[Any]) -> Kernel:
        is_one_program = self._is_one_program(graph)
        if self._has_free_strides and _graphs.needs_exact_strides(graph):
            _graphs.restore_inputs(graph)
        elif self._has_free_strides:
            self._free_strides(graph, None)
        graph.recompile()
        return _as_program(graph) if is_one_program else graph.forward

    @staticmethod
    def _free_strides(graph: Graph, visible: int | None) -> None:
        _graphs.restore_outputs(graph, visible)
        _graphs.put_channels_last(graph)
        _graphs.allow_any_strides(graph)

    @staticmethod
    def _is_one_program(graph: Graph) -> bool:
        if not _ours(graph):
            return False
        if reason := _graphs.obstacle(graph):
            warnings.warn(f"a compiled graph runs op by op, since {reason}", stacklevel=1)
        return reason is None


def backend(graph: Graph, examples: Sequence[Any], **options: object) -> Kernel:
    """`mode` and `options` are for PyTorch's own compiler, and have no effect here."""
    passes = _Compilation()
    return _private.with_autograd(passes.forward, passes.backward, _DECOMPOSED)(graph, examples)


def register() -> None:
    _private.register_backend("teletensor", backend, lambda graph: bool(_ours(graph)))
