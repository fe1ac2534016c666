"""Norms, softmax and histograms."""

__all__: list[str] = []


class Methods:
    __slots__ = ()
