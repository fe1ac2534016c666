"""How other libraries move a Tensor: `to_device`, and DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from teletensor._base import dlpack
from teletensor._base.args import public
from teletensor._core.backing import Placement
from teletensor._core.dispatch import placement

if TYPE_CHECKING:
    from teletensor._core.tensor import Tensor


class Methods:
    __slots__ = ()

    @public
    def to_device(self: Tensor, device: Placement, /, *, stream: None = None) -> Tensor:
        """The Array API standard's name for `to(device)`."""
        if stream is not None:
            raise ValueError("a worker runs calls in order, so there is no stream to choose")
        return self.to(placement(device))

    def __dlpack_device__(self: Tensor, /) -> tuple[int, int]:
        """This process's CPU, since that is where `__dlpack__` puts its copy."""
        return dlpack.CPU

    def __dlpack__(
        self: Tensor,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Downloads the values, and hands that copy over to the library that asked."""
        if copy is False:
            raise BufferError("a tensor lives on a worker, so it cannot be exported without a copy")
        if dl_device is not None and tuple(dl_device) != dlpack.CPU:
            raise BufferError(f"a tensor can be exported only to the CPU, not to {dl_device}")
        if stream is not None:
            raise ValueError("the export is on the CPU, so the stream must be None")
        return dlpack.export(self.numpy(), max_version)
