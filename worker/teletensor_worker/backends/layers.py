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
