"""What stands behind a Tensor, and where one can be put. Each kind of tensor implements both."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, TypeAlias, cast

import numpy as np

from teletensor._base import striding
from teletensor._client import transfers
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape
from teletensor_protocol.ops import Attrs, Op

if TYPE_CHECKING:
    from teletensor._core.dense import Dense

Key: TypeAlias = striding.Key
Operand: TypeAlias = "Backing | np.generic"


class Placement(abc.ABC):
    """Anything that `device=` accepts: a Device, or what `cluster.sharded()` gives."""

    @abc.abstractmethod
    def _create(self, op: Op, scalars: Sequence[np.generic], attrs: Attrs) -> list[Backing]:
        """Runs an op that has no tensor among its inputs."""

    @abc.abstractmethod
    def _upload(self, data: HostArray, dtype: DType) -> Backing:
        """Returns once `data` is no longer needed."""

    @abc.abstractmethod
    def _adopt(self, source: Backing) -> Backing:
        """A copy, here, of a tensor that is somewhere else."""

    def _holds(self, data: Backing) -> bool:
        """Whether moving `data` here would change nothing."""
        return data.device == self


class Backing(abc.ABC):
    """Never changes: views and resizes make new ones. Dims passed in count from the front."""

    __slots__ = ()

    # Among the operands of one call, the kind with the highest priority runs it.
    priority: ClassVar[int]
    is_sparse: ClassVar[bool] = False
    layout: Layout
    device: Placement
    sharded_dim: int | None = None

    @property
    def parts(self) -> Sequence[Backing]:
        """What it is made of, each part being on one worker."""
        return (self,)

    @property
    def plain(self) -> Backing:
        """Itself, or for a tensor with several copies, those that it would use now."""
        return self

    @property
    def stored(self) -> Sequence[Dense]:
        """Its parts, of all of its copies. None of a sparse tensor's, which cannot be traced."""
        return () if self.is_sparse else cast("Sequence[Dense]", self.parts)

    def with_stored(self, parts: Sequence[Dense]) -> Backing:
        return self.with_parts(parts)

    def is_same(self, other: Backing) -> bool:
        """Whether the two are the same view of the same storages."""
        if self is other or self.is_sparse or type(self) is not type(other):
            return self is other
        ours, theirs = (
            [(part.storage, part.layout) for part in each.stored] for each in (self, other)
        )
        return ours == theirs and self.sharded_dim == other.sharded_dim

    def with_parts(self, parts: Sequence[Dense]) -> Backing:
        """The same tensor over other parts, whose shapes and strides are those of its own."""
        return parts[0]

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def move(self, placement: Placement) -> Backing:
        """A copy of the same kind, somewhere else."""
        return placement._adopt(self)

    @abc.abstractmethod
    def run(
        self, op: Op, operands: Sequence[Operand], attrs: Attrs, target: Backing | None
    ) -> list[Backing]:
        """Runs an op of which this is an operand or the target.

        In place it returns nothing, unless the target is to have a new backing.
        """

    def read(self) -> HostArray:
        array = np.empty(self.layout.shape, self.layout.dtype)
        transfers.download(self.destinations(array))
        return array

    def destinations(self, array: HostArray) -> list[tuple[Dense, HostArray]]:
        """Which dense tensors fill which views of `array`, when this is read into it."""
        raise TypeError("only dense and sharded tensors can be read; call to_dense() first")

    @abc.abstractmethod
    def index(self, key: Key) -> Backing: ...

    @abc.abstractmethod
    def permute(self, dims: Shape) -> Backing: ...

    @abc.abstractmethod
    def expand(self, shape: Shape) -> Backing: ...

    @abc.abstractmethod
    def view(self, shape: Shape) -> Backing | None:
        """The same elements in another shape, or None if that needs a copy."""

    def reshape(self, shape: Shape) -> Backing:
        """A fresh copy's elements in another shape."""
        view = self.view(shape)
        assert view is not None
        return view

    def component(self, which: int) -> Backing:
        """The real (0) or the imaginary (1) parts."""
        return self.restride(striding.part(self.layout, which))

    def diagonal(self, offset: int, rows: int, columns: int) -> Backing:
        return self.restride(striding.diagonal(self.layout, offset, rows, columns))

    def unfold(self, dim: int, size: int, step: int) -> Backing:
        return self.restride(striding.unfold(self.layout, dim, size, step))

    @abc.abstractmethod
    def restride(self, layout: Layout) -> Backing:
        """Any view of the same storage, perhaps of another dtype."""

    @abc.abstractmethod
    def resize(self, shape: Shape, strides: Shape | None) -> Backing: ...
