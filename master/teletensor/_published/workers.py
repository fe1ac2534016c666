"""Asks many workers at once."""

from __future__ import annotations

import contextlib
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from teletensor._base.errors import Error, ProtocolError, WorkerLostError
from teletensor._client.session import Pending, Session, Storage
from teletensor_protocol import messages as m
from teletensor_protocol.messages import published as p
from teletensor_protocol.schema import tag

if TYPE_CHECKING:
    from teletensor._core.device import Device

Answer: TypeAlias = "m.Result | Error"
E = TypeVar("E", bound=Error)

_RESULTS: dict[type, Any] = {
    p.LookUpName: p.NameList,
    p.HoldName: p.NameList,
    p.ListNames: p.NameList,
    p.StageVersion: (m.Done, p.VersionPending),
    p.StageChange: (m.Done, p.VersionPending, p.VersionOvertaken),
    p.StoreVersion: (m.Done, p.VersionPending),
    p.ClaimName: (p.NameList, p.VersionOvertaken),
    p.CommitVersion: (m.Done, p.VersionOvertaken),
    p.SettleVersion: m.Done,
    p.DropVersion: m.Done,
    p.DescribeVersion: (p.VersionContents, p.VersionOvertaken),
    p.BorrowVersion: (p.VersionViews, p.VersionPending, p.VersionOvertaken),
    p.TakeTurn: (m.Done, p.TurnAwaited),
    p.FindKeys: (p.KeysFound, p.VersionPending),
}

# How long a link needs to find a worker that has just come back. Calls that follow one another
# more closely than this do not wait, so that a dead worker does not slow a busy service.
_RECONNECT_SECONDS = 0.25
_skipped_at: weakref.WeakKeyDictionary[Device, float] = weakref.WeakKeyDictionary()


class Workers:
    """A cluster for the length of one call, which keeps to one session on each worker.

    With `all_needed` off, those that are out of reach at the start are skipped, and one that is
    lost is left out from then on. `loss` then says why.
    """

    def __init__(self, call: str, devices: Sequence[Device], *, all_needed: bool = True) -> None:
        self.call = call
        self.devices = tuple(devices)
        self.sessions: dict[Device, Session] = {}
        self.loss: WorkerLostError | None = None
        self.before_asking: Callable[[], None] | None = None
        self.before_waiting: Callable[[], None] | None = None  # For those that were skipped.
        self._all_needed = all_needed
        self._lost: dict[Device, Session] = {}
        self._skipped = [] if all_needed else _out_of_reach(devices)
        self._join(device for device in devices if device not in self._skipped)
        if not self.sessions:
            self.wait_for_skipped()

    def wait_for_skipped(self) -> bool:
        """Gives them their whole timeout to answer. Returns whether there were any."""
        skipped, self._skipped = self._skipped, []
        if skipped and self.before_waiting:
            self.before_waiting()
        self._join(skipped)
        return bool(skipped)

    def require_tables(self, devices: Iterable[Device]) -> None:
        """A worker of the first release would ignore replicas and metadata, and not say so."""
        for device in devices:
            if not device._has(p.StageChange):
                raise ProtocolError(
                    f"{self.call}: the worker at {device.address} has no changes, replicas or "
                    "metadata; upgrade teletensor on that worker"
                )

    def tell(self, device: Device, request: p.Request, *, batched: bool = False) -> None:
        """Neither waits nor raises. A worker that is out of reach hears of it when it is back."""
        with contextlib.suppress(Error, ValueError):
            device._link.try_submit(self._session(device), request, batched=batched)

    def tell_all(self, request: p.Request) -> None:
        for device in (*self.sessions, *self._lost):
            self.tell(device, request)

    def ask_all(self, request: p.Request) -> dict[Device, Any]:
        """The answers of those that are not lost, of which there is at least one."""
        while True:
            answers = self.try_each(dict.fromkeys(self.sessions, request))
            answers = {device: answers[device] for device in self.sessions}
            raise_first(answers.values())
            if answers:
                return answers
            if not self.wait_for_skipped():
                raise_first([self.loss])

    def ask_each(self, requests: Mapping[Device, p.Request]) -> dict[Device, Any]:
        answers = self.try_each(requests)
        raise_first(answers.values())
        return answers

    def try_each(self, requests: Mapping[Device, p.Request]) -> dict[Device, Answer]:
        return dict(zip(requests, self.exchange(requests.items()), strict=True))

    def exchange(self, requests: Iterable[tuple[Device, p.Request]]) -> list[Answer]:
        """One round trip. Errors are returned, so that one does not hide the other answers."""
        if self.before_asking:
            self.before_asking()
        sent: list[tuple[Device, type, Pending | Error]] = []
        for device, request in requests:
            try:
                raise_first([self.loss] if device in self._lost else [])
                sent.append((device, type(request), device._send(self.sessions[device], request)))
            except Error as error:
                sent.append((device, type(request), _afresh(error)))
        answers = [self._answer(*each) for each in sent]
        for device, _, _ in sent[:1]:
            device._link.round_trips += 1
        return answers

    def _answer(self, device: Device, kind: type, pending: Pending | Error) -> Answer:
        try:
            raise_first([pending])
            assert isinstance(pending, Pending)
            answer: Answer = device._receive(self._session(device), pending, _RESULTS[kind])[0]
        except Error as error:
            answer = type(error)(
                str(error).replace(f"{tag(kind)} failed", f"{self.call} failed", 1)
            )
        # A worker that answers with a loss has only failed to hear from another.
        is_silent = not isinstance(pending, Pending) or pending.answer is None
        if isinstance(answer, WorkerLostError) and is_silent and not self._all_needed:
            self.loss = self.loss or answer
            if device in self.sessions:
                self._lost[device] = self.sessions.pop(device)
        return answer

    def _session(self, device: Device) -> Session:
        return self.sessions.get(device) or self._lost[device]

    def _join(self, devices: Iterable[Device]) -> None:
        for device, started in [(each, each._link.channel.clock) for each in devices]:
            try:
                self.sessions[device] = device._link.live_session(started)
            except WorkerLostError as error:
                if self._all_needed:
                    raise _afresh(error) from None
                self.loss = self.loss or _afresh(error)


def _out_of_reach(devices: Sequence[Device]) -> list[Device]:
    def away() -> list[Device]:
        return [device for device in devices if not device._link.channel.welcomed]

    start = time.monotonic()
    if any(
        start - _skipped_at.get(each, -_RECONNECT_SECONDS) > _RECONNECT_SECONDS for each in away()
    ):
        while away() and time.monotonic() < start + _RECONNECT_SECONDS:
            time.sleep(_RECONNECT_SECONDS / 25)
    skipped = away()
    _skipped_at.update(dict.fromkeys(skipped, time.monotonic()))
    return skipped


class ScopedId:
    """An id under which workers keep something for us, until the end of a `with` block.

    Ctrl-C can cut that end short. So each worker also ties the id to a storage, and withdraws it
    when this object has been collected.
    """

    def __init__(self, workers: Workers, name: str) -> None:
        self._workers, self._name = workers, name
        self._id = time.time_ns().to_bytes(8, "big") + secrets.token_bytes(p.ID_BYTES - 8)
        self._ties: list[Storage] = []
        for device, session in workers.sessions.items():
            if device._has(p.TieVersion):
                self._ties.append(tie := Storage(session))
                workers.tell(device, p.TieVersion(name, self._id, tie.id), batched=True)

    def __enter__(self) -> bytes:
        return self._id

    def __exit__(self, *exception: object) -> None:
        self._ties.clear()
        self._workers.tell_all(p.WithdrawVersion(self._name, self._id))


def raise_first(answers: Iterable[object]) -> None:
    for answer in answers:
        if isinstance(answer, Error):
            raise _afresh(answer) from None


def _afresh(error: E) -> E:
    """An error that its own traceback refers to would keep tensors alive.

    `copy.copy` will not do: once Dask is imported, it goes through tblib, which keeps tracebacks.
    """
    return type(error)(*error.args)
