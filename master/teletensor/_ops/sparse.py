"""Sparse COO tensors."""

__all__: list[str] = []


class Methods:
    __slots__ = ()
