"""The private interfaces of `torch.compile` that our backend stands on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch._dynamo
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import DeviceInterface, register_interface_for_device
from torch._functorch.partitioners import min_cut_rematerialization_partition

from teletensor.torch._private import NAME, Kernel, Operator, decompositions, inside_kernel

T = TypeVar("T")

Graph: TypeAlias = torch.fx.GraphModule
Compiler: TypeAlias = Callable[[Graph, Sequence[Any]], Kernel]


def with_autograd(
    rewrite: Callable[[Graph], None],
    forward: Compiler,
    backward: Compiler,
    decomposed: Sequence[Operator],
) -> Compiler:
    """A backend that gets graphs of ATen ops. What is cheap to compute again is not saved.

    `rewrite` sees both passes as one graph, before they are cut apart.
    """

    def boxed(compiler: Compiler) -> Compiler:
        def compile_boxed(graph: Graph, examples: Sequence[object]) -> Kernel:
            function = compiler(graph, examples)

            def run(arguments: list[Any]) -> Any:
                given = arguments.copy()
                arguments.clear()
                return function(*given)

            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_boxed

    def partition(joint: Graph, *args: object, **kwargs: object) -> object:
        rewrite(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    backend: Compiler = aot_autograd(
        fw_compiler=boxed(forward),
        bw_compiler=boxed(backward),
        partition_fn=partition,
        decompositions={op: decompositions[op] for op in decomposed},
        keep_inference_input_mutations=True,
    )
    return backend


def with_real_tensors(work: Callable[[], T]) -> T:
    """While a graph is being compiled, ops would otherwise make fake ones."""
    with torch.utils._python_dispatch._disable_current_modes():
        return inside_kernel(work)


def count_visible_outputs() -> int | None:
    """How many results of the forward graph being compiled the caller sees; the rest are saved.

    None if some are views of each other, which are rebuilt from their strides.
    """
    about = torch._guards.TracingContext.get().fw_metadata
    is_plain = not (about.num_outputs_aliased or about.num_intermediate_bases)
    return int(about.num_forward) if is_plain else None


def register_backend(name: str, backend: Compiler, claims: Callable[[Graph], bool]) -> None:
    """It also takes over from the default backend those graphs that it `claims`."""
    module = getattr(torch, NAME)
    names = ("current_device", "device_count", "is_available", "set_device", "synchronize")
    members = {each: staticmethod(getattr(module, each)) for each in names}
    interface = type("Interface", (DeviceInterface,), {"device": module.device, **members})
    register_interface_for_device(NAME, interface)
    torch._dynamo.register_backend(backend, name)
    for package in ("teletensor", "teletensor_protocol"):
        torch._dynamo.trace_rules.add(package)
    default = torch._TorchCompileInductorWrapper.__call__

    def choose(self: object, graph: Graph, examples: Sequence[object], **options: object) -> object:
        return (
            backend(graph, examples) if claims(graph) else default(self, graph, examples, **options)
        )

    torch._TorchCompileInductorWrapper.__call__ = choose


def packed_order(fake: torch.Tensor) -> list[int] | None:
    """Its dims from the outermost to the innermost, unless it has gaps or repeats."""
    if not torch._prims_common.is_non_overlapping_and_dense_or_false(fake):
        return None
    return list(fake.dim_order())
