"""How other libraries find their way to a Tensor: the Array API standard, and DLPack."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from teletensor import _dlpack
from teletensor._args import public
from teletensor._backing import Placement
from teletensor._dispatch import placement

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

# The last is the one that we implement. Code that asks for an earlier one gets that too.
REVISIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Methods:
    __slots__ = ()

    def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
        """The module `teletensor.array_api`."""
        if api_version is not None and api_version not in REVISIONS:
            raise ValueError(f"api_version must be in {REVISIONS}, not {api_version!r}")
        return importlib.import_module("teletensor.array_api")

    @public
    def to_device(self: Tensor, device: Placement, /, *, stream: None = None) -> Tensor:
        """The Array API standard's name for `to(device)`."""
        if stream is not None:
            raise ValueError("a worker runs calls in order, so there is no stream to choose")
        return self.to(placement(device))

    def __dlpack_device__(self: Tensor, /) -> tuple[int, int]:
        """This process's CPU, since that is where `__dlpack__` puts its copy."""
        return _dlpack.CPU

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
        if dl_device is not None and tuple(dl_device) != _dlpack.CPU:
            raise BufferError(f"a tensor can be exported only to the CPU, not to {dl_device}")
        if stream is not None:
            raise ValueError("the export is on the CPU, so the stream must be None")
        return _dlpack.export(self.numpy(), max_version)
