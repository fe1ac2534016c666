"""What convolution and attention are given, on either backend."""

from typing import NamedTuple

from teletensor_protocol.layout import Shape
from teletensor_worker.backends.base import Array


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


class Attending(NamedTuple):
    """The arrays of a forward pass, with heads before tokens. The backward pass reads them all."""

    query: Array
    key: Array
    value: Array
    mask: Array | None
    seeds: Array | None
    out: Array
    logsumexp: Array | None


class Gradients(NamedTuple):
    out: Array
    query: Array
    key: Array
    value: Array
