"""A file that is open on a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

from teletensor._client.session import Session
from teletensor._core.device import Device
from teletensor_protocol import messages as m
from teletensor_protocol.formats import common
from teletensor_protocol.messages import files

R = TypeVar("R", bound=m.Result)

_numbers = itertools.count(1)


def is_first_release(device: Device) -> bool:
    return not device._welcome.requests


def check_format(devices: Iterable[Device], path: str) -> None:
    """Workers of the first release have three formats, and would blame the file's name."""
    if common.format_of(path) not in common.SUFFIXES:
        for device in devices:
            if is_first_release(device):
                raise ValueError(
                    f"{path}: {device.address} serves only names that end in .npy, .npz or "
                    ".safetensors; upgrade teletensor there for other formats"
                )


class Handle:
    def __init__(self, device: Device, session: Session | None = None) -> None:
        self.device = device
        self.session = session or device._link.live_session()
        self.number = next(_numbers)

    def send(self, request: m.Request, expected: type[R]) -> Callable[[], R]:
        """Returns a function that waits for the answer."""
        pending = self.device._send(self.session, request)
        return lambda: self.device._receive(self.session, pending, expected)[0]

    def ask(self, request: m.Request, expected: type[R]) -> R:
        return self.device._ask(self.session, request, expected)

    def close(self) -> None:
        """Neither waits nor raises. If the worker never hears of it, the session's end will do."""
        self.device._link.submit_if_room(files.CloseFile(self.number))
