"""`cat` on a GPU: generated copies, each straight into its part of the result, or a table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op
from teletensor_protocol.ops import indexing as rows
from teletensor_worker.backends.cuda import join
from teletensor_worker.ops import fusion
from teletensor_worker.ops.lowering import Builder, NotGeneratedError, Operand, lowers
from teletensor_worker.ops.registry import Kernel, launches

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

_MAX_PARTS = 64  # With more, generating their copies takes longer than it could ever save.
_FEW_PARTS = 2


@lowers(rows.cat)
def _lower_cat(build: Builder, outputs: Sequence[Operand], *parts: Operand, dim: int) -> None:
    (out,) = outputs
    if 0 in out.shape or len(parts) > _MAX_PARTS:
        raise NotGeneratedError
    offset = out.layout.offset
    for part in parts:
        if part.shape[dim]:
            window = out._replace(layout=out.layout._replace(offset=offset, shape=part.shape))
            build.copy(window, part)
            offset += part.shape[dim] * out.layout.strides[dim]


def _is_transposed(part: Layout) -> bool:
    steps = [abs(step) for size, step in zip(part.shape, part.strides, strict=True) if size > 1]
    return any(0 < step < steps[-1] for step in steps)


@launches(rows.cat)
def _launcher(
    op: Op, gpu: "Gpu", outputs: Sequence[Layout], inputs: Sequence[Layout | DType], attrs: Attrs
) -> Kernel:
    """A table is far quicker to plan, but only a generated copy transposes in tiles."""
    parts = cast(Sequence[Layout], inputs)
    wants_generated = len(parts) <= _FEW_PARTS or any(map(_is_transposed, parts))
    if wants_generated and (kernel := fusion.launcher(op, gpu, outputs, inputs, attrs)):
        return kernel
    return Kernel(launch=join.prepare(gpu, outputs[0], parts, attrs["dim"]), capturable=True)
