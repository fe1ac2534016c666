"""Changes a table from several clients through random faults, and checks every version read.

`python -m tests.published --faults 1000 --seed 1` runs it for longer than the tests do.
"""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import math
import random
import re
import threading
import time

import teletensor as tt
from teletensor._published import reading
from teletensor._published.workers import Workers
from teletensor_protocol.messages import published as p
from tests.published.fleet import TIMEOUT
from tests.published.model import Model, as_rows, every_copy, rows_of
from tests.support.workers import eventually

WORKERS, CLIENTS, KEYS = 4, 3, 400
WIDTH = 1024  # So that the log is used, and folded every few changes.
EXPECTED = (tt.WorkerLostError, tt.VersionConflict, OSError)
MOMENTS = (p.BorrowVersion, p.StageChange, p.ClaimName, *[p.CommitVersion, p.SettleVersion] * 2)


class History:
    """What the clients were told, and whether one sequence of versions explains it all."""

    def __init__(self, first):
        self.first = first
        self.acknowledged = {}  # By version: a function from one model to the next.
        self.unknown = collections.defaultdict(list)
        self.reads = collections.defaultdict(set)
        self.conditions = []  # Pairs of `if_version` and the version that was made.
        self.latest = 1
        self._lock = threading.Lock()

    def write(self, call, effect, if_version=None):
        """Returns whether it was acknowledged."""
        try:
            version = call()
        except EXPECTED as error:
            if found := re.search(r"outcome is unknown.*Version (\d+) ", str(error), re.S):
                self.unknown[int(found[1])].append(effect)
            return False
        with self._lock:
            assert self.acknowledged.setdefault(version, effect) is effect
            self.latest = max(self.latest, version)
        if if_version is not None:
            self.conditions.append((if_version, version))
        return True

    def read(self, cluster):
        floor, devices = self.latest, tuple(cluster.devices)
        held = reading.hold(Workers("get", devices, all_needed=False), "t")  # As `get`, with more.
        version, items = held.committed.version.number, held.contents.items
        assert version >= floor, f"version {version} was read after {floor} was acknowledged"
        table = {item.key: held.tensor(devices, at) for at, item in enumerate(items)}
        rows = as_rows(table)
        self.reads[version].add(hash(tuple(sorted(rows))))
        with contextlib.suppress(tt.WorkerLostError):
            assert all(copy == rows for copy in every_copy(table)), f"replicas of {version} differ"
        return version, table, rows

    def check(self):
        models, seen = [self.first], sorted({*self.acknowledged, *self.reads})
        for version in range(1, seen[-1] + 1):
            if effect := self.acknowledged.get(version):
                models = [effect(model) for model in models]
            else:
                maybe = [effect(model) for effect in self.unknown[version] for model in models]
                models = maybe + ([] if version in self.reads and version > 1 else models)
            for digest in self.reads.get(version, ()):
                models = [model for model in models if hash(tuple(model.rows)) == digest]
            assert models, f"no history explains version {version}"
            models = list({tuple(model.rows): model for model in models}.values())
        for wanted, version in self.conditions:
            assert seen[seen.index(version) - 1] == wanted, f"{version} did not follow {wanted}"


def change(cluster, history, rng, stamp, if_version):
    keys = rng.sample(range(KEYS), rng.choice([0, 1, 1, 3, 12]))
    rows, options = rows_of(keys, stamp, WIDTH), {"if_version": if_version}
    kind = rng.choices(["append", "upsert", "delete", "rebalance"], [3, 10, 6, 0.3])[0]
    call, effect = {
        "append": (lambda: cluster.append("t", rows, **options), lambda m: m.append(rows)),
        "upsert": (
            lambda: cluster.upsert("t", rows, key="id", **options),
            lambda m: m.upsert(rows),
        ),
        "delete": (
            lambda: cluster.delete("t", keys, key="id", **options),
            lambda m: m.delete(keys),
        ),
        "rebalance": (lambda: cluster.rebalance("t"), lambda model: model),
    }[kind]
    history.write(call, effect, None if kind == "rebalance" else if_version)


def client(cluster, history, rng, stamps, stop):
    held = collections.deque(maxlen=3)
    while not stop.wait(rng.uniform(0, 0.05)):
        with contextlib.suppress(tt.WorkerLostError):
            held.append(history.read(cluster))
            _, table, rows = held[0]
            assert as_rows(table) == rows, "a version changed while it was held"
        if_version = held[-1][0] if held and rng.random() < 0.3 else None
        change(cluster, history, rng, next(stamps), if_version)


def rebalance(members, history):
    for _ in range(20):
        with tt.connect(*(each.address for each in members), insecure=True) as cluster:
            if history.write(lambda: cluster.rebalance("t"), lambda model: model):
                return
    raise AssertionError("healthy workers could not be rebalanced")


class Trap:
    """Springs a fault just before a client sends a certain request, so that many hit commits."""

    def __init__(self, clusters):
        self._armed, self._sprung = {}, threading.Event()
        for device in (device for cluster in clusters for device in cluster.devices):
            device._send = functools.partial(self._send, device)

    def _send(self, device, session, request):
        if begin := self._armed.pop(type(request), None):
            begin()
            self._sprung.set()
        return tt.Device._send(device, session, request)

    def spring(self, kind, begin):
        self._sprung.clear()
        self._armed[kind] = begin
        if not self._sprung.wait(5) and self._armed.pop(kind, None):
            return begin()
        self._sprung.wait()


def fault(fleet, history, trap, rng):
    """Everything is well again when it returns."""
    victim = rng.choice(fleet.members)
    others = [each for each in fleet.members if each is not victim]
    pause = rng.choice([0.02, 0.1, TIMEOUT + 0.8])
    kind = rng.choice(
        ["kill", "freeze", "full disk", "killed and left", "frozen and left"] * 3 + ["all"]
    )
    begin, end = {
        "kill": (victim.kill, victim.start),
        "freeze": (victim.freeze, victim.thaw),
        "full disk": (lambda: victim.limit_files(rng.choice([0, 100, 9000])), victim.limit_files),
        "killed and left": (victim.kill, victim.start),
        "frozen and left": (victim.freeze, victim.thaw),
        "all": tuple(
            lambda step=step: [getattr(each, step)() for each in fleet.members]
            for step in ("kill", "start")
        ),
    }[kind]
    trap.spring(rng.choice(MOMENTS), begin)
    if kind.endswith("left"):
        rebalance(others, history)
    time.sleep(min(pause, 0.2) if kind == "full disk" else pause)
    end()
    if kind.endswith("left") and rng.random() < 0.7:
        rebalance(fleet.members, history)
    return kind


def run(fleet, seed, faults, seconds=math.inf):
    """Ends at whichever limit comes first. Returns how often each thing happened."""
    deadline = time.monotonic() + seconds
    rng, stop, stamps = random.Random(seed), threading.Event(), itertools.count(1)
    fleet.start(WORKERS)
    judge, first = fleet.connect(), rows_of(range(KEYS // 2), 0, WIDTH)
    places = {"id": judge.devices[0], "x": judge.sharded(), "flag": judge.sharded()}
    judge.publish("t", {k: tt.tensor(v, device=places[k]) for k, v in first.items()}, replicas=2)
    history, counts = History(Model.of(first)), collections.Counter()
    clusters = [
        fleet.connect(*rng.sample(fleet.members, WORKERS), timeout=TIMEOUT) for _ in range(CLIENTS)
    ]
    trap = Trap(clusters)
    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        clients = [
            pool.submit(client, cluster, history, random.Random(rng.random()), stamps, stop)
            for cluster in clusters
        ]
        try:
            while counts.total() < faults and time.monotonic() < deadline:
                if any(each.done() for each in clients):
                    break
                # Each fault is to meet writes in full flow.
                after = history.latest
                eventually(lambda a=after: history.latest > a or any(c.done() for c in clients), 60)
                counts[fault(fleet, history, trap, rng)] += 1
        finally:
            stop.set()
    for each in clients:
        each.result()
    for cluster in (*clusters, judge):
        cluster.close()
    judge = fleet.connect()
    history.read(judge)
    history.check()
    assert judge.published()["t"].copies == 2
    judge.unpublish("t")
    eventually(lambda: not any(device.memory().allocated for device in judge.devices))
    for member in fleet.members:
        assert sum(member.files().values()) < 1000, member.files()
        assert not [life.log() for life in member.lives if "Traceback" in life.log()]
    return counts + collections.Counter(
        acknowledged=len(history.acknowledged),
        unknown=sum(map(len, history.unknown.values())),
        read=len(history.reads),
    )
