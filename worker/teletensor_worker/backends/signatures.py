"""The functions that each backend supplies. Inputs have any strides, and outputs are contiguous."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from teletensor_protocol.layout import Shape
from teletensor_worker.backends.base import Array

Pair: TypeAlias = tuple[int, int]


class TopK(Protocol):
    def __call__(
        self, x: Array, values: Array, indices: Array, /, *, k: int, dim: int, largest: bool
    ) -> None: ...


class Nonzero(Protocol):
    def __call__(self, x: Array, allocate: Callable[[int], Array], /) -> None: ...


class Moments(Protocol):
    def __call__(
        self,
        x: Array,
        var: Array,
        mean: Array | None,
        /,
        *,
        dims: Shape,
        correction: float,
        root: bool,
    ) -> None: ...


class Reduce(Protocol):
    def __call__(self, x: Array, out: Array, /, *, op: str, dims: Shape) -> None: ...


class ArgReduce(Protocol):
    def __call__(
        self, x: Array, values: Array | None, indices: Array, /, *, largest: bool, dims: Shape
    ) -> None: ...


class MaxPool(Protocol):
    def __call__(
        self,
        x: Array,
        out: Array,
        indices: Array | None,
        /,
        *,
        kernel: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
    ) -> None: ...


class MaxPoolBackward(Protocol):
    def __call__(
        self,
        grad: Array,
        indices: Array,
        out: Array,
        /,
        *,
        kernel: Pair,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
    ) -> None: ...


class AvgPool(Protocol):
    def __call__(
        self,
        x: Array,
        out: Array,
        /,
        *,
        kernel: Pair,
        stride: Pair,
        padding: Pair,
        count_include_pad: bool,
    ) -> None: ...


class StochasticPool(Protocol):
    def __call__(
        self,
        x: Array,
        uniform: Array,
        out: Array,
        indices: Array | None,
        /,
        *,
        kernel: Pair,
        stride: Pair,
    ) -> None: ...


class StochasticMean(Protocol):
    def __call__(self, x: Array, out: Array, /, *, kernel: Pair, stride: Pair) -> None: ...
