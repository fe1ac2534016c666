"""`x[key]` and `x[key] = value`."""

__all__: list[str] = []


class Methods:
    __slots__ = ()
