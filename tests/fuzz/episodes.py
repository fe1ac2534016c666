"""The fuzzers. An episode depends on nothing but its seed and the op table."""

import contextlib
import random
import traceback
from collections import Counter
from dataclasses import dataclass, field

from teletensor_protocol import codec
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout, contiguous_strides
from teletensor_protocol.ops import TABLE
from teletensor_protocol.schema import MalformedError, tag
from teletensor_worker.server.core import Delivery
from tests.fuzz import calls
from tests.fuzz.rig import Client, Rig, TooSlow, frame_of
from tests.fuzz.values import damaged, garbled, value_of

MESSAGES = 500  # In each episode.
ELEMENTS = 256  # In each storage that operands are views of.


@dataclass
class Report:
    findings: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)
    ran: Counter = field(default_factory=Counter)

    def add(self, seed, other):
        for kind, details in other.findings.items():
            self.findings.setdefault(kind, f"seed {seed}: {details}")
        self.counts += other.counts
        self.ran += other.ran


def fuzz_decoder(seed):
    """A frame decodes to something that survives a round trip, or is refused in one short line."""
    rng, report = random.Random(seed), Report()
    for _ in range(MESSAGES):
        union, decode = rng.choice(
            [(m.ToWorker, codec.decode_to_worker), (m.ToMaster, codec.decode_to_master)]
        )
        header = value_of(union, rng)
        for _ in range(rng.randrange(3)):
            header = damaged(header, rng)
        frame = frame_of(header)
        if rng.random() < 0.3:
            frame = garbled(frame, rng)
        report.counts["messages"] += 1
        try:
            message, _ = decode(frame)
            assert repr(decode(codec.encode(message))[0]) == repr(message)
            report.counts["decoded"] += 1
        except MalformedError as error:
            if not str(error).isprintable() or len(str(error)) > 1000:
                report.findings["a refusal is not one short line"] = repr(str(error)[:300])
        except Exception as error:
            report.findings[f"{type(error).__name__} escaped decoding"] = traceback.format_exc()
    return report


def fuzz_core(seed):
    return episode(Vandal, seed)


def episode(kind, seed):
    with Rig() as rig, contextlib.suppress(TooSlow):
        vandal = kind(rig, random.Random(seed))
        while rig.counts["messages"] < MESSAGES:
            vandal.act()
    return Report(rig.findings, rig.counts, rig.ran)


class Vandal:
    """A client whose messages are mostly right, so that the wrong parts get far."""

    def __init__(self, rig, rng):
        self.rig, self.rng = rig, rng
        self.client = Client(rig, rng.randbytes(16))
        self.storages = {}  # By dtype and flavour of contents.
        self.garbage = []

    def act(self):
        actions = [self.call, self.transfer, self.any_request, self.any_message, self.misbehave]
        self.rng.choices(actions, [84, 6, 4, 4, 2])[0]()

    def call(self):
        rng = self.rng
        op = TABLE[rng.choice(sorted(TABLE))]
        guess = calls.accepted(op, rng)
        results = op.infer(*guess)
        if rng.random() < 0.1:
            guess = calls.inflated(guess, rng)
        flavour = rng.choice([0, 0, 1, 1, 2, 3])
        layouts, inputs = [], []
        for shape, dtype, scalar in guess.specs:
            flavour = flavour if rng.random() < 0.6 else rng.randrange(4)
            if scalar:
                layouts.append(dtype)
                inputs.append(calls.contents(dtype, flavour, 1, rng).tobytes())
            else:
                layouts.append(self.view(dtype, shape))
                inputs.append(self.storage(dtype, flavour))
        target = None
        if op.in_place and rng.random() < 0.3:
            shape, dtype, _ = results[0]
            target, outputs = self.view(dtype, shape), (self.storage(dtype, flavour),)
            if isinstance(layouts[0], Layout) and rng.random() < 0.5:
                target, outputs = layouts[0], (inputs[0],)
            # It may be spoiled now, and it no longer holds what its flavour says.
            self.storages = {key: at for key, at in self.storages.items() if at != outputs[0]}
        else:
            outputs = tuple(next(self.client.ids) for _ in results)
        signature = (op.name, tuple(layouts), target, guess.attrs)
        if rng.random() < 0.25:
            signature = damaged(signature, rng)
        self.request(m.Call(codec.pack(signature), tuple(inputs), outputs, 0), harm=0.05)
        self.garbage += outputs

    def transfer(self):
        rng = self.rng
        dtype = rng.choice(calls.LIKELY)
        layout = self.view(dtype, tuple(rng.choices(calls.SIZES, k=rng.randrange(4))))
        storage = rng.choice([self.storage(dtype, 3), self.rig.bystanders_storage, *self.garbage])
        if rng.random() < 0.5:
            self.request(m.Write(storage, layout), rng.randbytes(layout.nbytes), harm=0.5)
        else:
            shared = rng.choice([m.SharedRead, m.SharedWrite])(storage, layout, rng.randrange(1100))
            requests = [m.Read(storage, layout), m.Resize(storage, rng.randrange(9999)), shared]
            self.request(rng.choice(requests), harm=0.5)
        self.storages.pop((dtype, 3), None)

    def any_request(self):
        self.request(value_of(m.Request, self.rng), harm=0.3)

    def any_message(self):
        """On our connection or a new one. Hellos are well made before they are damaged."""
        rng = self.rng
        key = rng.choice([self.client.key, rng.randbytes(16)])
        hello = ("hello", (1, rng.randrange(3)), key, None, 0, 5.0)
        header = rng.choice([value_of(m.ToWorker, rng), hello])
        for _ in range(rng.randrange(3)):
            header = damaged(header, rng)
        route = rng.choice([self.client.route, rng.randbytes(16), rng.randbytes(3)])
        self.rig.receive(route, frame_of(header))
        self.recover()

    def misbehave(self):
        """Sends without waiting for the worker, while not reading or not connected."""
        rng, rig = self.rng, self.rig
        rig.delivery = rng.choice(list(Delivery))
        for _ in range(rng.randrange(6)):
            command = ("command", *self.client.command(None)[:2], rng.random() < 0.5, ())
            rig.receive(self.client.route, frame_of((*command, value_of(m.Request, rng))))
            if rng.random() < 0.5:
                rig.wait(rng.choice([0, 1, 100]))
        rig.delivery = Delivery.SENT
        self.client.route = rng.choice([self.client.route, rng.randbytes(16)])
        self.recover()

    def request(self, request, payload=b"", *, harm):
        rng = self.rng
        if hasattr(request, "_fields"):
            request = (tag(type(request)), *request)
        header = ("command", *self.client.command(request, tuple(self.garbage)))
        self.garbage = []
        if not payload and rng.random() < 0.2:
            header = ("batch", (header,) * rng.choice([1, 2]))
        elif not payload and rng.random() < 0.3:  # As a master sends it: with no reply of its own.
            last = ("command", *self.client.command(("noop",)))
            header = ("batch", ((*header[:3], False, *header[4:]), last))
        if rng.random() < harm:
            header = damaged(header, rng)
        frame = frame_of(header, payload)
        answers = self.client.send(garbled(frame, rng) if rng.random() < harm / 5 else frame)
        if not any(isinstance(answer, m.Reply) for answer in answers):
            self.recover()

    def recover(self):
        """Finds out where we stand, as a master does after a drop."""
        self.rig.inboxes.pop(self.client.route, None)
        self.client.greet()
        if self.client.seq is None:
            self.client = Client(self.rig, self.rng.randbytes(16))
        if self.client.seq == 0:
            self.storages = {}

    def storage(self, dtype, flavour):
        if (dtype, flavour) not in self.storages:
            contents = calls.contents(dtype, flavour, ELEMENTS, self.rng)
            self.storages[dtype, flavour] = self.client.upload(contents)
        return self.storages[dtype, flavour]

    def view(self, dtype, shape):
        """Permuted, stepped, reversed or expanded, and within a storage of ELEMENTS."""
        rng = self.rng
        strides = list(contiguous_strides(shape))
        if rng.random() < 0.6:
            step = 1
            for dim in rng.sample(range(len(shape)), len(shape)):
                strides[dim] = step * rng.choice([1, 1, 1, 2, -1, 0])
                step = max(step, abs(strides[dim]) * shape[dim])
        reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
        while (total := sum(map(abs, reaches))) >= ELEMENTS:
            dim = max(range(len(shape)), key=lambda dim: abs(reaches[dim]))
            strides[dim] = reaches[dim] = 0
        strides = [stride if abs(stride) < ELEMENTS else 0 for stride in strides]
        offset = rng.randrange(ELEMENTS - total) - sum(min(reach, 0) for reach in reaches)
        return Layout(dtype, offset, shape, tuple(strides))
