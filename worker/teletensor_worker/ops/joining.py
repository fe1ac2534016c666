"""`cat` as generated copies, each straight into its part of the result."""

from collections.abc import Sequence

from teletensor_protocol.ops import indexing as rows
from teletensor_worker.ops import fusion
from teletensor_worker.ops.lowering import Builder, NotGeneratedError, Operand, lowers
from teletensor_worker.ops.registry import launches

_MAX_PARTS = 64  # With more, preparing their launches takes longer than it could ever save.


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


launches(rows.cat)(fusion.launcher)
