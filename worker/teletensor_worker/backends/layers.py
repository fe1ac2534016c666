"""What convolution and attention are given, on either backend."""

from typing import Generic, NamedTuple, TypeVar

from teletensor_protocol.layout import Shape

T = TypeVar("T")  # An array, a layout or an address.


class Geometry(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int


class Scoring(NamedTuple):
    causal: bool
    scale: float
    dropout: float

    @property
    def threshold(self) -> int:
        """A weight is dropped if its 32 random bits are below this."""
        return int(self.dropout * 2**32)

    @property
    def survival(self) -> float:
        """The factor by which the weights that stay make up for the others."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Attending(NamedTuple, Generic[T]):
    """The arrays of a forward pass, with heads before tokens. The backward pass reads them all."""

    query: T
    key: T
    value: T
    mask: T | None
    seeds: T | None
    out: T
    logsumexp: T | None


class Gradients(NamedTuple, Generic[T]):
    out: T
    query: T
    key: T
    value: T
