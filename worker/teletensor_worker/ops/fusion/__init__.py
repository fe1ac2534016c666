"""Turns the calls of a program into few kernels, by rules that name no op.

    sharing    calls that repeat another, and copies that change nothing, are dropped
    (lowering) each call that has a formula becomes loops
    inlining   a value is computed where it is read, if that moves fewer bytes
    grouping   loops that visit the same elements join, and pass values in registers
    crossing   sums down columns ride along with a kernel that goes over the same rows

Each takes time in proportion to the number of calls. A plain call is a program of one. Only a GPU
needs any of this, so it is imported on first use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from teletensor_protocol.dtypes import DType
    from teletensor_protocol.layout import Layout
    from teletensor_protocol.ops import Attrs, Op
    from teletensor_worker.backends.cuda.gpu import Gpu
    from teletensor_worker.ops.graph import Fused, Graph, Node
    from teletensor_worker.ops.registry import Kernel


def fuse(graph: Graph, gpu: Gpu) -> list[Node | Fused]:
    from teletensor_worker.ops.fusion import program

    return program.fuse(graph, gpu)


def launcher(
    op: Op, gpu: Gpu, outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel | None:
    from teletensor_worker.ops.fusion import single

    return single.launcher(op, gpu, outputs, inputs, attrs)
