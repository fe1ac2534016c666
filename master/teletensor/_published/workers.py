"""Asks many workers at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from teletensor._base.errors import Error, WorkerLostError
from teletensor_protocol import messages as m
from teletensor_protocol.messages import published as p
from teletensor_protocol.schema import tag

if TYPE_CHECKING:
    from teletensor._client.session import Session
    from teletensor._core.device import Device

Answer: TypeAlias = "m.Result | Error"
E = TypeVar("E", bound=Error)

_RESULTS: dict[type, Any] = {
    p.LookUpName: p.NameList,
    p.HoldName: p.NameList,
    p.ListNames: p.NameList,
    p.StageVersion: (m.Done, p.VersionPending),
    p.StoreVersion: (m.Done, p.VersionPending),
    p.ClaimName: (p.NameList, p.VersionOvertaken),
    p.CommitVersion: (m.Done, p.VersionOvertaken),
    p.SettleVersion: m.Done,
    p.DropVersion: m.Done,
    p.DescribeVersion: (p.VersionContents, p.VersionOvertaken),
    p.BorrowVersion: (p.VersionViews, p.VersionPending, p.VersionOvertaken),
}


class Workers:
    """A cluster for the length of one call, which keeps to one session on each worker.

    With `all_needed` off, a worker that is lost is left out from then on, and `loss` says why.
    """

    def __init__(self, call: str, devices: Sequence[Device], *, all_needed: bool = True) -> None:
        self._call = call
        self.sessions: dict[Device, Session] = {}
        self.loss: WorkerLostError | None = None
        self._all_needed = all_needed
        for device in devices:
            try:
                self.sessions[device] = device._link.live_session()
            except WorkerLostError as error:
                self._lose(device, _afresh(error))

    def tell_all(self, request: p.Request) -> None:
        """For clearing up, so it neither waits for an answer nor raises."""
        for device, session in self.sessions.items():
            with contextlib.suppress(Error, ValueError):
                if not session.lost:
                    device._link.submit(session, request)

    def ask_all(self, request: p.Request) -> dict[Device, Any]:
        answers = self.try_each(dict.fromkeys(self.sessions, request))
        for device, answer in list(answers.items()):
            if isinstance(answer, WorkerLostError):
                self._lose(device, answer)
                del answers[device]
        raise_first(answers.values())
        return answers

    def ask_each(self, requests: Mapping[Device, p.Request]) -> dict[Device, Any]:
        answers = self.try_each(requests)
        raise_first(answers.values())
        return answers

    def try_each(self, requests: Mapping[Device, p.Request]) -> dict[Device, Answer]:
        return dict(zip(requests, self.exchange(requests.items()), strict=True))

    def exchange(self, requests: Iterable[tuple[Device, p.Request]]) -> list[Answer]:
        """One round trip. Errors are returned, so that one does not hide the other answers."""
        sent: list[tuple[Device, type, Any]] = []
        for device, request in requests:
            try:
                sent.append((device, type(request), device._send(self.sessions[device], request)))
            except Error as error:
                sent.append((device, type(request), _afresh(error)))
        answers: list[Answer] = []
        for device, kind, pending in sent:
            try:
                raise_first([pending])
                answers.append(device._receive(self.sessions[device], pending, _RESULTS[kind])[0])
            except Error as error:
                message = str(error).replace(f"{tag(kind)} failed", f"{self._call} failed", 1)
                answers.append(type(error)(message))
        for device, _, _ in sent[:1]:
            device._link.round_trips += 1
        return answers

    def _lose(self, device: Device, error: WorkerLostError) -> None:
        if self._all_needed:
            raise_first([error])
        self.loss = self.loss or error
        self.sessions.pop(device, None)


def raise_first(answers: Iterable[object]) -> None:
    for answer in answers:
        if isinstance(answer, Error):
            raise _afresh(answer) from None


def _afresh(error: E) -> E:
    """An error that its own traceback refers to would keep tensors alive.

    `copy.copy` will not do: once Dask is imported, it goes through tblib, which keeps tracebacks.
    """
    return type(error)(*error.args)
