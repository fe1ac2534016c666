"""Memory that two workers on one host both map. It holds chunks on their way, and nothing else."""

import abc
from typing import ClassVar, NamedTuple, Self

from teletensor_worker.backends.base import Array


class Key(NamedTuple):
    """What lets another process map a passage. It must reach no client."""

    handle: bytes
    descriptors: list[int]


class Passage(abc.ABC):
    """A new one is all zeros. Its methods raise OSError if the system will not share memory."""

    slots: ClassVar[int]
    slot_bytes: ClassVar[int]
    key: Key  # Only in the process that made it.

    @classmethod
    @abc.abstractmethod
    def create(cls) -> Self: ...

    @classmethod
    @abc.abstractmethod
    def open(cls, key: Key) -> Self:
        """The caller still owns the descriptors."""

    @abc.abstractmethod
    def put(self, slot: int, array: Array) -> None:
        """Returns once the other process can read the elements, in row-major order."""

    @abc.abstractmethod
    def get(self, slot: int, array: Array) -> None:
        """Fills `array`, and returns once the slot may be written again."""

    def give_back(self, slot: int) -> None:  # noqa: B027 (a GPU cannot)
        """Its maker may return the memory of a slot that holds nothing, until the next `put`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Its maker must be the last to close it."""


class Slot(NamedTuple):
    """Where a chunk is, or is to go, in place of a payload."""

    passage: Passage
    number: int
