"""What a traced function did. Each storage that it touched is a numbered slot."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from teletensor._base.symbolic import Symbol
from teletensor._client.session import Session
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout

if TYPE_CHECKING:
    from teletensor._core.device import Device


class Slot(NamedTuple):
    device: Device
    session: Session
    # The bytes of its storage that it stands for. Only an argument's may start past 0.
    start: int
    stop: int

    def own(self, layout: Layout) -> Layout:
        """A view of the storage, as a view of the slot."""
        if 0 in layout.shape:
            return layout._replace(offset=0)
        return layout._replace(offset=layout.offset - self.start // layout.dtype.itemsize)


class Called(NamedTuple):
    session: Session
    signature: bytes  # Of views of the slots.
    inputs: tuple[int | bytes | Symbol, ...]
    target: int | None
    outputs: tuple[int, ...]
    site: int
    is_small: bool


class Copied(NamedTuple):
    """From one worker to another."""

    target: int
    target_layout: Layout
    source: int
    source_layout: Layout
    way: m.Source


Event: TypeAlias = Called | Copied
