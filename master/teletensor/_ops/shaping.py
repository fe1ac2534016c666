"""Splitting, joining and rearranging."""

__all__: list[str] = []


class Methods:
    __slots__ = ()
