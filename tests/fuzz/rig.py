"""A worker's core with no sockets, and the invariants that it must keep whatever it is sent."""

import contextlib
import itertools
import logging
import signal
import struct
import tempfile
import traceback
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import numpy as np

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import published as p
from teletensor_protocol.ops import TABLE, Spec
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.executor.jobs import Streak
from teletensor_worker.executor.plan import Planner
from teletensor_worker.executor.workspace import PAUSED
from teletensor_worker.runtime import headroom
from teletensor_worker.server.core import Core, Delivery
from teletensor_worker.server.terms import Policy

MEMORY = 1 << 18  # So small that no op that fits can rightly run for long.
SLOW_SECONDS = 10
BYSTANDER = b"the bystander's key"
SECRET = np.frombuffer(b"only the bystander may see this." * 8, np.uint8)
POISONS = (0xA5, 0x5A, 0x3C, 0xC3)


def frame_of(header, payload=b""):
    packed = codec.pack(header)
    return struct.pack("<I", len(packed)) + packed + payload


class TooSlow(BaseException):
    """Not an Exception, so that the worker does not take it for an op's failure."""


class PoisonedBackend(NumpyBackend):
    """Remembers what it hands out, and fills `np.empty` so that unwritten bytes show."""

    def __init__(self):
        super().__init__()
        self.total_memory = MEMORY
        self.poison = POISONS[0]
        self.handed_out = []

    def allocate(self, nbytes, *, zeroed):
        self.handed_out.append(super().allocate(nbytes, zeroed=zeroed))
        return self.handed_out[-1]

    def poisoning(self, make):
        def poisoned(*args, **kwargs):
            array = make(*args, **kwargs)
            if 0 < array.nbytes <= 16 * MEMORY and not array.dtype.hasobject:
                array.ravel("K").view(np.uint8).fill(self.poison)
            return array

        return poisoned


class Rig(contextlib.ExitStack):
    """A context manager. `findings` maps each kind of breach to the details of the first one."""

    def __init__(self, dial=lambda source: None):
        super().__init__()
        self.backend = PoisonedBackend()
        self.shared = memoryview(bytearray(1024))
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fuzz-")))
        np.save(self.folder / "secret.npy", SECRET)
        (self.folder / "data").mkdir()
        policy = Policy(
            MEMORY,
            max_lease=100.0,
            data_dir=self.folder / "data",
            state_dir=self.folder / "state",
            shared=self.shared,
        )
        self.core = Core(self.backend, policy, self._deliver, dial)
        self.delivery = Delivery.SENT  # For all but the bystander.
        self.inboxes = defaultdict(list)
        self.findings = {}
        self.counts = Counter()
        self.ran = Counter()  # The calls that succeeded, by op.
        self.now = 0.0
        self._origins = set()

    def __enter__(self):
        self.enter_context(np.errstate(all="ignore"))
        self.callback(headroom.Cap(512 << 20).lift)
        for name in ("empty", "empty_like"):
            poisoned = self.backend.poisoning(getattr(np, name))
            self.enter_context(mock.patch.object(np, name, poisoned))
        log, handler = logging.getLogger("teletensor_worker"), logging.Handler()
        handler.emit = self._check_log
        self.callback(log.setLevel, log.level)
        self.callback(log.removeHandler, handler)
        log.setLevel(logging.DEBUG)
        log.addHandler(handler)
        self.callback(
            signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, self._time_out)
        )
        self._bystander = Client(self, BYSTANDER, first_id=5)
        self.bystanders_storage = self._bystander.upload(SECRET)
        self.callback(self._check_aftermath)
        return self

    def find(self, kind, details):
        self.findings.setdefault(kind, str(details))

    def receive(self, route, frame):
        self.counts["messages"] += 1
        try:
            self.core.receive(route, frame)
        except Exception as error:
            self.find(f"{type(error).__name__} escaped receive", traceback.format_exc())

    def work(self):
        self.core.retry_sends()
        while (job := self.core.take()) or self.core.is_compiling:
            if job:
                self.core.finish(job, self._run(job))

    def wait(self, seconds):
        self.now += seconds
        self.core.tick(self.now)
        self.work()

    def _deliver(self, route, frame):
        if route != BYSTANDER and self.delivery is not Delivery.SENT:
            return self.delivery
        parts = (frame.head, frame.payload) if isinstance(frame, codec.Bulk) else (frame,)
        if route != BYSTANDER and SECRET[:16].tobytes() in (sent := b"".join(parts)):
            self.find("the bystander's data leaked", sent[:200])
        self.inboxes[route].append(codec.decode_to_master(frame))
        return Delivery.SENT

    def _time_out(self, *_):
        raise TooSlow

    def _run(self, job):
        is_streak = isinstance(job, Streak)
        request = job.headers[0] if is_streak else job.command.request
        self.backend.handed_out = []
        signal.setitimer(signal.ITIMER_VIRTUAL, SLOW_SECONDS)
        try:
            outcome = job.run()
        except TooSlow:
            self.find(f"{_name(request)} is slow", _describe(request))
            raise
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if outcome is PAUSED:
            return outcome
        if is_streak:
            count, last = outcome
            if not count:
                return outcome
            request = job.headers[count - 1]
            with contextlib.suppress(MalformedError):  # The short way does not look at all of it.
                request = codec.parse_command(request).request
        result = getattr(last, "result", None) if is_streak else outcome.result
        self.counts[getattr(result, "kind", "succeeded")] += 1
        if isinstance(result, m.Failure):
            if result.origin not in self._origins:
                self._origins.add(result.origin)
                self._check_failure(request, result)
        elif isinstance(request, m.Call) and not (is_streak and len(job.headers) > 1):
            self.ran[_name(request)] += 1
            self._check_written(job.session.workspace, request)
        else:
            self.counts[type(request).__name__] += 1
        return outcome

    def _check_failure(self, request, failure):
        details = f"{failure.message}\n{_describe(request)}"
        if failure.kind == "internal":
            self.find(f"{_name(request)} raised {failure.message.split(':')[0]}", details)
        elif not isinstance(request, m.Call):
            return
        elif "scratch" in failure.message and not Planner(self.backend).plan(request[0]).heavy:
            self.find(f"{failure.op} asked for huge scratch with no cap on it", details)

    def _check_written(self, workspace, call):
        """A byte may hold the poison by chance, but not each of them when the call is repeated."""
        suspects = [buffer == POISONS[0] for buffer in self.backend.handed_out]
        spare = tuple(range(-(2**61), -(2**61) + len(call.outputs)))
        for poison in POISONS[1:]:
            if not any(each.any() for each in suspects):
                return
            self.backend.handed_out, self.backend.poison = [], poison
            repeat = workspace.run(m.Command(0, 0, True, (), call._replace(outputs=spare)), b"")
            workspace.run(m.Command(0, 0, True, spare, m.Noop()), b"")
            self.backend.poison = POISONS[0]
            if isinstance(repeat.result, m.Failure):
                return  # There is no room for a second result.
            again = zip(suspects, self.backend.handed_out, strict=True)
            suspects = [old & (new == poison) for old, new in again]
        if any(each.any() for each in suspects):
            self.find(f"{_name(call)} left bytes unwritten", _describe(call))

    def _check_log(self, record):
        line = record.getMessage()
        if not line.isprintable() or len(line) > 5000 or record.exc_info:
            self.find("a log record is not one line", repr(line[:300]))

    def _check_aftermath(self):
        self.delivery = Delivery.GONE
        for _ in range(3):
            self.wait(1000)
        bystander, storage = self._bystander, self.bystanders_storage
        kept = bystander.download(storage, Layout.contiguous(dtypes.uint8, SECRET.shape))
        if not np.array_equal(kept, SECRET):
            self.find("the bystander's tensor changed", kept)
        while states := bystander.ask(p.ListNames("")).states:
            bystander.ask(p.DropVersion(states[0].name, states[0].commitments[0].version.id))
        found = [*self.folder.glob("*"), *self.folder.glob("state/*"), *self.folder.rglob("*.tmp")]
        expected = {"data", "state", "secret.npy", "lock", "format-1"}
        if strays := {path.name for path in found} - expected:
            self.find("files were left behind", strays)
        if not np.array_equal(np.load(self.folder / "secret.npy"), SECRET):
            self.find("a file outside the data dir changed", "")
        if (usage := bystander.ask(m.Memory(), freed=(storage,))).allocated != 0:
            self.find("the ledger did not return to zero", usage)


def _describe(request):
    with contextlib.suppress(AttributeError, ValueError):
        return f"{codec.unpack(request.signature)} on {request.inputs}"[:2000]
    return repr(request)[:2000]


def _name(request):
    with contextlib.suppress(AttributeError, ValueError):
        return codec.decode_signature(request.signature).op
    return type(request).__name__


class Client:
    """Sends one message at a time, and lets the worker finish it."""

    def __init__(self, rig, key, first_id=100):
        self.rig, self.route, self.key = rig, key, key
        self.ids = itertools.count(first_id)
        self.payload = b""  # Of the latest answer.
        self.greet()

    def greet(self):
        hello = m.Hello(limits.VERSIONS, self.key, None, 2**62, 60.0)
        answers = self.send(codec.encode(hello))
        self.seq = next((each.received for each in answers if isinstance(each, m.Welcome)), None)

    def send(self, frame):
        """Returns the answers."""
        self.rig.receive(self.route, frame)
        self.rig.work()
        answers = self.rig.inboxes.pop(self.route, [])
        self.payload = answers[-1][1] if answers else b""
        return [message for message, _ in answers if not isinstance(message, m.Progress)]

    def command(self, request, freed=()):
        self.seq += 1
        return m.Command(self.seq, self.seq - 1, True, freed, request)

    def ask(self, request, payload=b"", freed=()):
        (reply,) = self.send(codec.encode(self.command(request, freed)) + payload)
        return reply.result

    def call(self, op, layouts, attrs, inputs, target=None):
        """`target` is a layout and a storage. New results get new ids."""
        count = 1
        with contextlib.suppress(LookupError, TypeError, ValueError):
            count = len(TABLE[op].infer([Spec.of(each) for each in layouts], attrs))
        self.outputs = (target[1],) if target else tuple(itertools.islice(self.ids, count))
        signature = m.Signature(op, tuple(layouts), target and target[0], attrs)
        return self.ask(m.Call(codec.pack(signature), tuple(inputs), self.outputs, 0))

    def upload(self, array):
        self.call("zeros", [], {"shape": array.shape, "dtype": array.dtype}, [])
        (storage,) = self.outputs
        self.ask(m.Write(storage, Layout.contiguous(array.dtype, array.shape)), array.tobytes())
        return storage

    def download(self, storage, layout):
        assert self.ask(m.Read(storage, layout)) == m.Data(layout.dtype)
        return codec.decode_array(self.payload, layout.dtype, layout.shape)
