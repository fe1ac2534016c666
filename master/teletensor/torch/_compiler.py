"""`torch.compile(model, backend="teletensor")`: each graph, forward or backward, is one program.

A graph is traced by running it on the device, so it has the same rules as eager code and gives the
same results. Sizes that PyTorch leaves open are filled in by each call, which may trace it again.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import teletensor as tt
from teletensor._core.device import Device
from teletensor.torch import _errors, _graphs, _private_compiler, _programs, _tensors
from teletensor.torch._attention_passes import drop_plain_masks, share_keys
from teletensor.torch._private import NAME, Kernel
from teletensor.torch._private_compiler import Graph
from teletensor.torch._programs import Args, Body, Kwargs
from teletensor.torch._stretches import in_stretches

aten = torch.ops.aten

_MAX_SHAPES = 256  # For each graph.

# In parts, so that a loss saves its logits for the backward pass, and not a wider copy of them.
_DECOMPOSED = [aten._log_softmax.default, aten._log_softmax_backward_data.default]


def _settings() -> object:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return torch.get_default_dtype(), cuda.matmul.fp32_precision, cudnn.conv.fp32_precision


def _as_program(graph: Graph, device: torch.device) -> Kernel:
    def body(args: Args, kwargs: Kwargs) -> Any:
        results = graph.forward(*tree_map_only(tt.Tensor, _tensors.wrap, args))
        return tree_map_only(torch.Tensor, _tensors.unwrap, results)

    def prepare(args: Args, kwargs: Kwargs, device: Device) -> Body:
        return body

    program = _errors.translating(_programs.cached(prepare, (), _settings, _MAX_SHAPES))
    if _graphs.needs_exact_strides(graph):  # `as_strided` counts from the start of a storage.
        program = _for_each_offset(program)
    inputs = graph.graph.find_nodes(op="placeholder")
    if any(x.device == device for node in inputs for x in _graphs.tensors_of(node)):
        return program
    return functools.partial(program, device=device)


def _for_each_offset(program: Kernel) -> Kernel:
    def run(*args: object, **kwargs: object) -> object:
        offsets = [each.storage_offset() for each in args if isinstance(each, torch.Tensor)]
        return program(*args, offsets=offsets, **kwargs)

    return run


def _is_ours(graph: Graph) -> bool:
    return any(
        x.device.type == NAME for node in graph.graph.nodes for x in _graphs.tensors_of(node)
    )


class _Compilation:
    """One graph's forward and backward passes. The first may save tensors with other strides."""

    def __init__(self) -> None:
        self._has_free_strides = False

    def joint(self, graph: Graph) -> None:
        drop_plain_masks(graph)
        _graphs.save_random_numbers(graph)

    def forward(self, graph: Graph, examples: Sequence[object]) -> Kernel:
        visible = _private_compiler.count_visible_outputs()
        drop_plain_masks(graph)
        share_keys(graph)
        _graphs.write_in_place(graph)
        if _graphs.convolves(graph) and visible and not _graphs.needs_exact_strides(graph):
            self._has_free_strides = True
            _graphs.put_channels_last(graph, visible)
        return in_stretches(graph, _as_program)

    def backward(self, graph: Graph, examples: Sequence[object]) -> Kernel:
        if self._has_free_strides and _graphs.needs_exact_strides(graph):
            _graphs.restore_inputs(graph)
        elif self._has_free_strides:
            _graphs.put_channels_last(graph, None)
        return in_stretches(graph, _as_program)


def backend(graph: Graph, examples: Sequence[object], **options: object) -> Kernel:
    """`mode` and `options` are for PyTorch's own compiler, and have no effect here."""
    passes = _Compilation()
    compiler = _private_compiler.with_autograd(
        passes.joint, passes.forward, passes.backward, _DECOMPOSED
    )
    return compiler(graph, examples)


def register() -> None:
    _private_compiler.register_backend("teletensor", backend, _is_ours)
