"""One of the soak's clients. It checks every result against NumPy, until it is killed."""

import contextlib
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import teletensor as tt

TIMEOUT = 4.0
LEASE = 20.0


def table_of(mark):
    """What is published. A reader can tell from its first element whether it is whole."""
    return (np.arange(mark % 5000 + 3)[:, None] * np.arange(16) + mark).astype(np.int64)


class Client:
    def __init__(self, cluster, name, rng, checked):
        self._cluster, self._name, self._rng, self._checked = cluster, name, rng, checked
        self._home = cluster.devices[rng.integers(len(cluster.devices))]
        # They show any command that is lost or run twice.
        self._total, self._true_total = self._zeros(64), np.zeros(64, np.int64)
        self._history, self._true_history = self._zeros(0), []

    def round(self):
        rows = int(2 ** self._rng.uniform(3, 14))  # Up to 4 MiB, which takes several chunks.
        data = self._rng.integers(-3, 4, (rows, 64)).astype(np.float32)
        x = tt.tensor(data, device=self._home)
        with ThreadPoolExecutor(1) as thread:  # It overtakes the copies that a cut link holds up.
            computing = thread.submit(self._compute, x.clone(), data)
            self._move(x, data)
            computing.result()
        if self._rng.random() < 0.3:
            self._publish()
        if self._rng.random() < 0.1:
            self._fail(x)

    def _zeros(self, size):
        return tt.zeros(size, dtype=tt.int64, device=self._home)

    def _check(self, got, expected, rtol=0):
        values = got.numpy()
        assert values.shape == np.shape(expected), (values.shape, np.shape(expected))
        assert np.allclose(values, expected, rtol, 0) if rtol else np.array_equal(values, expected)
        self._checked.value += 1

    def _compute(self, x, data):
        for row in self._rng.integers(len(data), size=8).tolist():
            self._total.mul_(3).add_(x[row].long())  # It wraps round, and depends on the order.
            self._true_total = self._true_total * 3 + data[row].astype(np.int64)
        self._check(self._total, self._true_total)
        self._check((x[:512] > 2).nonzero(), np.argwhere(data[:512] > 2))
        self._check(x[:512].topk(5, dim=1).indices, np.argsort(-data[:512], kind="stable")[:, :5])
        self._true_history.append(len(data))
        self._history.resize_(len(self._true_history))[-1] = len(data)
        self._check(self._history, self._true_history)

    def _move(self, x, data):
        others = [device for device in self._cluster.devices if device is not self._home]
        moved = x.to(others[self._rng.integers(len(others))])
        spread = x.to(self._cluster.sharded())
        x.zero_()  # Neither copy may see this.
        with contextlib.suppress(tt.WorkerLostError):  # The copy must outlast a cut link.
            moved[:1].numpy()
        self._check(moved * 2, data * 2)
        self._check(spread.var(dim=0), data.astype(np.float64).var(0, ddof=1), rtol=1e-6)
        self._check(spread.to(self._cluster.sharded(1)).sum(1), data.sum(1))

    def _publish(self):
        table = table_of(int(self._rng.integers(2**40)))
        spread = tt.tensor(table, device=self._cluster.sharded())
        self._cluster.publish(self._name, spread, overwrite=True)
        spread.zero_()
        self._check(self._cluster.get(self._name), table)
        theirs = self._cluster.get(str(self._rng.choice(list(self._cluster.published()))))
        self._check(theirs.to(self._home), table_of(theirs[0, 0].item()))

    def _fail(self, x):
        bad = x.index_select(0, tt.tensor([len(x)], device=self._home))
        try:
            bad.to(self._cluster.sharded(1)).numpy()
        except IndexError:
            self._checked.value += 1
        else:
            raise AssertionError("a failed op went unreported")


def warm_up(addresses, token, rounds):
    """With no pauses and no faults. It leaves nothing behind."""
    rng, checked = np.random.default_rng(0), types.SimpleNamespace(value=0)
    with tt.connect(*addresses, token=token) as cluster:
        for _ in range(rounds // 10):
            client = Client(cluster, "warm-up", rng, checked)
            for _ in range(10):
                client.round()
        cluster.unpublish("warm-up")


def work(addresses, token, name, seed, pause, checked, losses, excused_until):
    """A worker may be reported lost only while a link has been cut for longer than the timeout."""
    warnings.filterwarnings("ignore", ".*goes through this process")
    rng, cluster, client = np.random.default_rng(seed), None, None
    while True:
        try:
            cluster = cluster or tt.connect(*addresses, token=token, timeout=TIMEOUT, lease=LEASE)
            client = client or Client(cluster, name, rng, checked)
            client.round()
        except (tt.WorkerLostError, tt.ConnectError):
            if time.monotonic() > excused_until.value:
                raise
            losses.value += 1
            client = None  # It cannot tell how much of its round has run.
        time.sleep(rng.exponential(pause))
