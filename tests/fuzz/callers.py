"""Commands of several callers, among takes from workers that are slow or away."""

import random

import numpy as np

from teletensor_protocol import codec, dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.schema import tag
from tests.fuzz.episodes import MESSAGES, Report
from tests.fuzz.rig import Client, Rig, frame_of
from tests.fuzz.values import value_of

TICK = 0.25
PATIENCE = 3.0
VECTOR = Layout.contiguous(dtypes.int64, (4,))
ZEROS = codec.pack(m.Signature("zeros", (), None, {"shape": VECTOR.shape, "dtype": VECTOR.dtype}))
ADD = codec.pack(m.Signature("add", (VECTOR, VECTOR), None, {}))
ADD_IN_PLACE = codec.pack(m.Signature("add", (VECTOR, VECTOR), VECTOR, {}))


class Peer:
    """Another worker, as an inlet sees it."""

    is_refused = False

    def __init__(self, name):
        self.source = m.Source(name, name, b"", b"", name.encode(), name.encode(), PATIENCE, False)
        self.is_frozen = False
        self.chunks = {}
        self._wanted = []

    def send(self, frame):
        self._wanted = list(codec.decode_to_worker(frame)[0].wanted)

    def receive(self):
        if self.is_frozen or not self._wanted:
            return None
        number = self._wanted.pop(0).number
        return codec.encode(m.Chunk(number, m.Data(VECTOR.dtype))) + self.chunks[number]

    def is_lost(self, silent_seconds):
        return self.is_frozen and silent_seconds > PATIENCE

    def close(self):
        pass


def fuzz_callers(seed):
    """Each read gives what it would in order, or says that a source is lost. None waits long."""
    peers = {name: Peer(name) for name in "abc"}
    with Rig(lambda source: peers.get(source.name)) as rig:
        crowd = Crowd(rig, random.Random(seed), list(peers.values()))
        while rig.counts["messages"] < MESSAGES:
            crowd.act()
        crowd.finish()
    return Report(rig.findings, rig.counts, rig.ran)


class Crowd:
    """A client that never waits for a reply before its next command."""

    def __init__(self, rig, rng, peers):
        self.rig, self.rng, self.peers = rig, rng, peers
        self.client = Client(rig, rng.randbytes(16))
        self.values = {}  # What each storage would hold in order.
        self.expected = {}  # By seq: a read's bytes, or None for any other reply.
        self.garbage, self.batch, self.early = [], [], []
        self.slots = [0] * 8  # The last command that used each part of the shared memory.
        self.done = 0
        for _ in range(8):
            self.new()

    def act(self):
        actions = [self.switch, self.new, self.add, self.write, self.take, self.read, self.free]
        actions += [self.any_request, self.toggle, self.pause, self.reconnect, self.outwait]
        self.rng.choices(actions, [20, 4, 14, 8, 10, 12, 22, 8, 4, 10, 1, 1])[0]()

    def switch(self):
        self.send(m.Caller(self.rng.randrange(-1, 5)))

    def new(self):
        number = next(self.client.ids)
        self.values[number] = np.zeros(4, np.int64)
        self.send(m.Call(ZEROS, (), (number,), 0))
        return number

    def add(self):
        x, y = self.storage(), self.storage()
        out = self.rng.choice([x, next(self.client.ids)])
        self.values[out] = self.values[x] + self.values[y]
        self.send(m.Call(ADD_IN_PLACE if out == x else ADD, (x, y), (out,), 0))

    def write(self):
        data = self.overwrite(number := self.storage())
        slot = self.rng.randrange(len(self.slots))
        if self.slots[slot] > self.done:
            return self.send(m.Write(number, VECTOR), data)
        self.rig.shared[slot * len(data) : (slot + 1) * len(data)] = data
        self.send(m.SharedWrite(number, VECTOR, slot * len(data)))
        self.slots[slot] = self.client.seq

    def take(self, peer=None):
        """Into a new storage, as the master does it."""
        peer, number = peer or self.rng.choice(self.peers), self.new()
        ticket = m.Ticket(self.client.seq, b"")
        peer.chunks[ticket.number] = self.overwrite(number)
        self.send(m.Take(number, VECTOR, ticket, peer.source, 0))
        return number

    def read(self, number=None):
        number = number or self.storage()
        self.expected[self.client.seq + 1] = self.values[number].tobytes()
        self.send(m.Read(number, VECTOR))

    def free(self):
        if len(self.values) > 4:
            self.garbage.append(number := self.storage())
            del self.values[number]

    def any_request(self):
        """Its ids are none of ours."""
        request = value_of(m.Request, self.rng)
        if request[0] in ("take", "sharedread") or not is_well_formed(request):
            return
        if self.rng.random() < 0.3:
            self.expected[self.client.seq + 1] = None
        self.send(request)

    def toggle(self):
        peer = self.rng.choice(self.peers)
        peer.is_frozen = not peer.is_frozen

    def pause(self, ticks=None):
        self.flush()
        for _ in range(ticks or self.rng.randrange(4)):
            self.rig.core.receive_chunks()
            self.rig.wait(TICK)
            self.listen()

    def reconnect(self):
        """What was on its way to us is lost."""
        self.flush(listens=False)
        self.client.route = self.rng.randbytes(16)
        hello = m.Hello((1, 1), self.client.key, None, self.ack, 60.0)
        self.rig.receive(self.client.route, codec.encode(hello))

    def outwait(self):
        self.pause(int((PATIENCE + 2) / TICK))
        if self.expected:
            self.rig.find("a reply is overdue", list(self.expected))

    def finish(self):
        for peer in self.peers:
            peer.is_frozen = False
        self.pause(200)
        session = self.rig.core._by_key[self.client.key]
        if self.expected or not session.is_idle or self.rig.core._transfers[session]._blockers:
            self.rig.find("commands are left over", list(self.expected))

    @property
    def ack(self):
        return min(self.expected, default=self.client.seq + 1) - 1

    def storage(self):
        return self.rng.choice(list(self.values))

    def overwrite(self, number):
        self.values[number] = np.full(4, self.rng.randrange(2**20), np.int64)
        return self.values[number].tobytes()

    def send(self, request, payload=b""):
        if hasattr(request, "_fields"):
            request = (tag(type(request)), *request)
        if payload:
            self.flush()
        ack = min(self.ack, self.client.seq)
        seq = self.client.seq = self.client.seq + 1
        header = ("command", seq, ack, seq in self.expected, tuple(self.garbage), request)
        self.garbage = []
        if payload:
            return self.rig.receive(self.client.route, frame_of(header, payload))
        self.batch.append(header)
        if seq in self.expected or self.rng.random() < 0.4:
            self.flush()

    def flush(self, listens=True):
        if self.batch:
            self.rig.receive(self.client.route, frame_of(("batch", tuple(self.batch))))
            self.batch = []
        self.rig.work()
        if listens:
            self.listen()

    def listen(self):
        for message, payload in self.rig.inboxes.pop(self.client.route, []):
            if isinstance(message, m.Progress):
                self.done = max(self.done, message.done)
            elif isinstance(message, m.Closed):
                self.rig.find("the session ended", message.reason)
            elif isinstance(message, m.Reply) and message.seq in self.expected:
                self.check(message, bytes(payload))
        if self.early and self.rng.random() < 0.3:
            self.rig.receive(self.client.route, codec.encode(m.Ack(self.ack, tuple(self.early))))
            self.early = []

    def check(self, reply, payload):
        expected = self.expected.pop(reply.seq)
        self.done = max(self.done, reply.seq)
        if reply.seq > self.ack:
            self.early.append(reply.seq)
            self.rig.counts["overtook"] += 1
        if expected is None or getattr(reply.result, "kind", None) == "lost":
            return
        self.rig.counts["same"] += 1
        if payload != expected:
            self.rig.find("a read differs from the order of sending", reply)


def is_well_formed(request):
    try:
        codec.decode_to_worker(frame_of(("command", 1, 0, False, (), request)))
    except ValueError:
        return False
    return True
