"""Functions of one element."""

__all__: list[str] = []


class Methods:
    __slots__ = ()
