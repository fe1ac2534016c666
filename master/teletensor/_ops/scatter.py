"""Reading and writing at indices and under masks."""

__all__: list[str] = []


class Methods:
    __slots__ = ()
