"""Defines programs on a worker when they are needed, and keeps within its limits on them."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from teletensor._client.link import REENTERED
from teletensor._client.session import ProgramId, Session
from teletensor_protocol import codec, limits
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import Call
from teletensor_protocol.messages import programs as m

if TYPE_CHECKING:
    from teletensor._client.worker import RemoteWorker

_PIECE_WEIGHT = 256  # Of the steps in one message, which the worker checks in one turn.

_new = tuple.__new__  # Makes a record in half the time that calling its class takes.
_uses = itertools.count()


class _Defined:
    """The programs that one session has on its worker."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # Only because that knows its owner.
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self.weight = 0  # At most. Those that were collected come off when it matters.

    def make_room(self, weight: int) -> None:
        """The other half of the worker's limit is for programs that threads are about to run."""
        most = limits.MAX_CLIENT_STEPS // 2
        if self.weight + weight > most:
            programs = sorted(self.programs, key=lambda program: -program.last_use)
            self.weight = sum(program.weight for program in programs)
            while programs and self.weight + weight > most * 3 // 4:
                oldest = programs.pop()
                oldest.id = None
                self.programs.discard(oldest)
                self.weight -= oldest.weight
        self.weight += weight


_defined: weakref.WeakKeyDictionary[Session, _Defined] = weakref.WeakKeyDictionary()


class Program:
    """The worker drops it after this object has been collected."""

    def __init__(self, worker: RemoteWorker, session: Session, whole: m.DefineProgram) -> None:
        self.worker = worker
        self.session = session
        self.whole = whole  # With every step in `first`.
        self.weight = m.header_weight(whole) + sum(map(m.step_weight, whole.first))
        self.id: ProgramId | None = None
        self.last_use = 0

    def run(
        self,
        inputs: Sequence[int],
        offsets: Sequence[int],
        numbers: bytes,
        seed: int,
        outputs: Sequence[int],
        site: int,
        batched: bool,
    ) -> None:
        self.last_use = next(_uses)
        held = self.id or self._define()  # While we hold it, no other thread can have it dropped.
        request = _new(m.RunProgram, (held.id, inputs, offsets, numbers, seed, outputs, site))
        self.worker._link.submit(self.session, request, batched=batched)

    def run_as_call(
        self,
        inputs: Sequence[int],
        numbers: bytes,
        outputs: Sequence[int],
        site: int,
        batched: bool,
    ) -> None:
        """For a program of one step, which then needs no defining."""
        ((signature, operands, target, own_site),) = self.whole.first
        filled = [
            each if type(each) is not int else inputs[each] if is_view else numbers[8 * each :][:8]
            for each, is_view in zip(operands, self._are_views, strict=True)
        ]
        outputs = outputs if target is None else (inputs[target],)
        call = _new(Call, (signature, filled, outputs, own_site or site))
        self.worker._link.submit(self.session, call, batched=batched)

    @functools.cached_property
    def _are_views(self) -> list[bool]:
        kinds = codec.decode_signature(self.whole.first[0].signature).inputs
        return [isinstance(kind, Layout) for kind in kinds]

    def explain(self) -> str:
        held = self.id or self._define()
        return self.worker._ask(self.session, m.ExplainProgram(held.id), m.Explanation).text

    def _define(self) -> ProgramId:
        defined = _defined.setdefault(self.session, _Defined())
        if defined.lock._is_owned() or self.worker._link.is_locked_by_us():  # type: ignore[attr-defined]
            raise RuntimeError(REENTERED)
        with defined.lock:
            if (held := self.id) is None:
                defined.make_room(self.weight)
                held, link = ProgramId(self.session), self.worker._link
                pieces = _pieces(self.whole.first)
                start = self.whole._replace(program=held.id, first=next(pieces, ()))
                link.submit(self.session, start, batched=True)
                for piece in pieces:
                    link.submit(self.session, m.ExtendProgram(held.id, piece))
                defined.programs.add(self)
                self.id = held
            return held


def _pieces(steps: Sequence[m.Step]) -> Iterator[tuple[m.Step, ...]]:
    start = weight = 0
    for at, step in enumerate(steps):
        weight += m.step_weight(step)
        if weight > _PIECE_WEIGHT and at > start:
            yield tuple(steps[start:at])
            start, weight = at, m.step_weight(step)
    yield tuple(steps[start:])
