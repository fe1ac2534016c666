"""Looks at workers from sessions of its own, and never waits long, whatever state they are in."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from functools import partial
from typing import Literal, NamedTuple

from teletensor._base.errors import Error
from teletensor._client.preflight import in_background
from teletensor._core.device import Device
from teletensor_protocol.messages.status import Report, Status


class WorkerStatus(NamedTuple):
    """A busy worker has greeted us, but has not got round to our question."""

    address: str
    state: Literal["up", "busy", "down"]
    backend: str | None = None
    hardware: str | None = None
    report: Report | None = None  # If it is up.
    error: Error | None = None  # If it is down.


class Observer:
    """Of one worker. `attach` must give up after about `timeout` seconds, and ask for no lease."""

    def __init__(self, address: str, attach: Callable[[], Device], timeout: float) -> None:
        self._address = address
        self._attach = attach
        self._timeout = timeout
        self._device: Device | None = None  # It follows the worker through restarts.
        self._question: Future[Report] | None = None

    def look(self) -> WorkerStatus:
        try:
            device = self._device = self._device or self._attach()
            session = device._link.live_session()
            if self._question is None or self._question.done():
                self._question = in_background(partial(device._ask, session, Status(), Report))
            answered = wait([self._question], self._timeout).done
            report = self._question.result() if answered else None
        except Error as error:
            return WorkerStatus(self._address, "down", error=error)
        state: Literal["up", "busy"] = "up" if answered else "busy"
        return WorkerStatus(self._address, state, device.backend, device.hardware, report)

    def close(self) -> None:
        if self._device is not None:
            self._device._link.close()


def look_at(observers: Iterable[Observer]) -> list[WorkerStatus]:
    """All at once."""
    looks = [in_background(observer.look) for observer in observers]
    return [look.result() for look in looks]
