"""Interrupts teletensor at random moments: `interrupted.py local|connect COUNT`.

Every interrupt must come out as KeyboardInterrupt, and the call that it cut short must have had
all of its effect or none.
"""

import gc
import random
import signal
import sys
import time

import numpy as np

import teletensor as tt

rng = random.Random(0)
cluster = tt.local(1, backend="numpy") if sys.argv[1] == "local" else tt.connect()
fired = 0


def interrupt(*_):
    global fired
    fired += 1
    raise KeyboardInterrupt


def cut_short(call, seconds):
    """Runs `call` with an interrupt due in `seconds`. Returns whether that came."""
    before = fired
    try:
        signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
        call()
        signal.setitimer(signal.ITIMER_REAL, 0)
        time.sleep(0)  # Lets an interrupt that is on its way arrive here.
    except KeyboardInterrupt:
        return True
    assert fired == before, "an interrupt was swallowed"
    return False


class Ops:
    def __init__(self):
        self.x, self.sure = tt.zeros(2, dtype=tt.int64), 0

    def call(self):
        for _ in range(5):
            self.x.add_((self.x * 0) + 1)
            self.sure += 1

    def check(self):
        first, second = self.x.tolist()
        assert first == second
        assert first in (self.sure, self.sure + 1)
        self.sure = first


class Upload:
    SIZE = 300_000  # Three chunks.

    def __init__(self):
        self.data = np.zeros(self.SIZE, np.int64)
        self.x = tt.tensor(self.data)

    def call(self):
        self.x.copy_(self.data)

    def check(self):
        assert self.x.min().item() == self.x.max().item() <= self.data[0]
        self.data += 1


class LongUpload(Upload):
    """Long enough to be sent from a thread of its own, or through several slots."""

    SIZE = 1_200_000


class Download:
    def __init__(self):
        self.data = np.arange(300_000)
        self.x = tt.tensor(self.data)

    def call(self):
        self.x.numpy()

    def check(self):
        assert np.array_equal(self.x.numpy(), self.data)


class Resize:
    def __init__(self):
        self.x = tt.arange(5)

    def call(self):
        for size in (100, 1000):
            self.x.resize_(size)

    def check(self):
        assert self.x.numel() in (5, 100, 1000)
        assert self.x.tolist() == [0, 1, 2, 3, 4] + [0] * (self.x.numel() - 5)
        self.x = tt.arange(5)


class Nonzero:
    def __init__(self):
        self.x = tt.tensor([0, 3, 0, 4])

    def call(self):
        assert self.x.nonzero().tolist() == [[1], [3]]

    check = call


def exercise(case, count):
    """Aims anywhere in the call, whose length it learns as it goes."""
    seconds, hits = 1e-3, 0
    while hits < count:
        hit = cut_short(case.call, rng.uniform(0, seconds))
        seconds *= 1.03 if hit else 0.8
        hits += hit
        case.check()
    print(type(case).__name__, hits)


signal.signal(signal.SIGALRM, interrupt)
for kind, share in [(Ops, 4), (Upload, 1), (Download, 1), (Resize, 4), (Nonzero, 4)]:
    exercise(kind(), share * int(sys.argv[2]))
exercise(LongUpload(), 10)
gc.collect()
cluster.synchronize()
print("left", cluster.devices[0].memory().allocated)
