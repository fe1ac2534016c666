"""Every method of Tensor that a layer above the core defines. The package binds them."""

from __future__ import annotations

from types import ModuleType
from typing import cast

from teletensor._core.tensor import Tensor
from teletensor._interop import methods as interop
from teletensor._ops import (
    aliases,
    arithmetic,
    comparison,
    contraction,
    conventions,
    decompositions,
    distributions,
    indexing,
    interchange,
    lapack,
    linalg,
    matrices,
    memory,
    order,
    pointwise,
    positions,
    printing,
    random,
    rearranging,
    reduction,
    running,
    scan,
    scatter,
    selection,
    sets,
    shaping,
    sparse,
    special,
    spectrograms,
    stacking,
    statistics,
    subscript,
    summaries,
    unary,
    views,
)
from teletensor_protocol import imports

# The last is the one that we implement. Code that asks for an earlier one gets that too.
_REVISIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


class Methods(
    aliases.Methods,
    arithmetic.Methods,
    comparison.Methods,
    contraction.Methods,
    conventions.Methods,
    decompositions.Methods,
    distributions.Methods,
    indexing.Methods,
    interchange.Methods,
    interop.Methods,
    lapack.Methods,
    linalg.Methods,
    matrices.Methods,
    memory.Methods,
    order.Methods,
    pointwise.Methods,
    positions.Methods,
    printing.Methods,
    random.Methods,
    rearranging.Methods,
    reduction.Methods,
    running.Methods,
    scan.Methods,
    scatter.Methods,
    selection.Methods,
    sets.Methods,
    shaping.Methods,
    sparse.Methods,
    special.Methods,
    spectrograms.Methods,
    stacking.Methods,
    statistics.Methods,
    subscript.Methods,
    summaries.Methods,
    unary.Methods,
    views.Methods,
):
    __slots__ = ()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The module `teletensor.array_api`."""
        if api_version is not None and api_version not in _REVISIONS:
            raise ValueError(f"api_version must be in {_REVISIONS}, not {api_version!r}")
        with imports.lock:
            from teletensor import array_api
            from teletensor.array_api._placing import note_use
        note_use(cast(Tensor, self))
        return array_api

    def _repr_html_(self) -> str:
        with imports.lock:
            from teletensor._status.notebook import tensor_html
        return tensor_html(cast(Tensor, self))
