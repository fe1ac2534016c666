"""Messages, sharding, threads, limits and lost workers."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import limits
from teletensor_protocol.messages.programs import RunProgram
from tests.support.leaks import leaving_nothing
from tests.support.workers import TOKEN, eventually


def chain(x, count, scale=1.0):
    for _ in range(count):
        x = x * scale + 1
    return x


def requests_of(monkeypatch, device):
    sent, submit = [], device._link.submit

    def noting(session, request, *args, **kwargs):
        sent.append(type(request))
        submit(session, request, *args, **kwargs)

    monkeypatch.setattr(device._link, "submit", noting)
    return sent


def test_a_call_of_a_thousand_ops_is_short_and_does_not_wait(cluster):
    @tt.compile
    def noisy(x, scale):
        for _ in range(250):
            x = x * scale + tt.rand_like(x).floor() + 1
        return x

    x = tt.zeros(8)
    noisy(x, 0.5)
    cluster.synchronize()
    before = cluster.stats()
    y = noisy(x, 1.0)
    assert cluster.stats().round_trips == before.round_trips
    assert y.tolist() == [250] * 8
    assert cluster.stats().bytes_sent - before.bytes_sent < 1024


def test_sharded_tensors_take_one_message_for_each_worker(three, monkeypatch):
    def step(x, y, lr):
        x -= lr * (x * y).clamp_min(0)
        return x.sum(1), x[2:]

    compiled, values = tt.compile(step), np.arange(-12.0, 12).reshape(8, 3)
    with leaving_nothing(three):
        x, y, plain = (tt.tensor(values, device=three.sharded()) for _ in range(3))
        compiled(x, y, 0.0)
        sent = [requests_of(monkeypatch, device) for device in three.devices]
        sums, tail = compiled(x, y, 0.5)
        assert sent == [[RunProgram]] * 3
        assert (sums.tolist(), sums.sharded_dim) == (step(plain, y, 0.5)[0].tolist(), 0)
        tail.zero_()
        assert x.tolist() == plain[:2].tolist() + [[0] * 3] * 6
        del x, y, plain, sums, tail


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x - x.mean(0)) / x.std(0),
        lambda x, w: x.T @ (x @ w).sigmoid() * 0.5,
        lambda x, w: x.topk(2, 0)[0] + x.cumsum(0)[-1],
        lambda x, w: x[1:].add_(x[:-1]).to(w.device),
        lambda x, w: x.reshape(4, -1) + (tt.rand_like(x) >= 0).sum(),
    ],
)
def test_sharded_tensors_with_exchanges(three, counted, function):
    compiled, rng = counted(function), np.random.default_rng(0)
    for _ in range(3):
        values, w = rng.standard_normal((12, 3)), tt.randn(3, device=three.devices[0]).double()
        ours, plain = (tt.tensor(values, device=three.sharded()) for _ in range(2))
        np.testing.assert_allclose(compiled(ours, w), function(plain, w), atol=1e-12)
        np.testing.assert_allclose(ours, plain, atol=1e-12)
    assert len(compiled.traces) == 1
    assert "from worker to worker" in compiled.explain(ours, w)


def test_compiled_functions_nest(device, counted, monkeypatch):
    inner = counted(lambda x, scale: x * scale)
    outer = tt.compile(lambda x, scale: inner(x, scale) + inner(x, scale * 2))
    x = tt.ones(1, device=device)
    assert (inner(x, 5.0).item(), outer(x, 1.0).item()) == (5, 3)
    sent = requests_of(monkeypatch, device)
    y = outer(x, 2.0)
    assert sent == [RunProgram]
    assert (y.item(), len(inner.traces)) == (6, 3)


def test_threads_trace_and_run_side_by_side(device):
    meeting = threading.Barrier(4, timeout=10)
    first = threading.local()

    @tt.compile
    def work(x, scale):
        y = x * scale
        if not vars(first).setdefault("has_met", False):
            first.has_met = True
            meeting.wait()
        return y + 1

    def calls(n):
        x = tt.full((2,), float(n), device=device)
        return [work(x, float(scale)).sum().item() for scale in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for n, results in enumerate(pool.map(calls, range(4))):
            assert results == [2 * (n * scale + 1) for scale in range(20)]


def test_a_function_past_the_limit_is_split(device, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROGRAM_STEPS", 16)
    monkeypatch.setattr(limits, "MAX_CLIENT_STEPS", 128)  # So its parts push each other out, too.
    compiled, x = tt.compile(chain), tt.zeros(2, device=device)
    assert [compiled(x, 36).tolist() for _ in range(2)] == [[36, 36]] * 2
    assert "5 programs" in compiled.explain(x, 36)


@pytest.mark.slow
def test_a_new_cluster_and_a_restarted_worker(workers):
    ones = tt.compile(lambda: chain(tt.zeros(2), 2))
    worker = workers.start()
    for _ in range(2):
        with worker.connect() as cluster:
            assert ones().device is cluster.devices[0]
            assert ones().tolist() == [2, 2]
    with worker.connect() as cluster:
        ones().tolist()
        gc.collect()
        cluster.synchronize()
        session = cluster.devices[0]._link.channel.session
        worker.kill()
        workers.start(bind=worker.address.removeprefix("tcp://"))
        eventually(lambda: session.lost)
        assert ones().tolist() == ones().tolist() == [2, 2]


@pytest.mark.slow
def test_a_replicated_tensor_is_used_where_it_is_in_reach(workers):
    started = [workers.start() for _ in range(2)]
    with tt.connect(*(worker.address for worker in started), token=TOKEN, timeout=1) as cluster:
        cluster.publish("table", tt.arange(4.0), replicas=2)
        table = cluster.get("table")
        passed, captured = tt.compile(lambda t, x: t * x + 1), tt.compile(lambda: table.sum() * 2)
        for device in cluster.devices * 2:
            assert passed(table, tt.ones(1, device=device)).tolist() == [1, 2, 3, 4]
        used = captured().device
        started[cluster.devices.index(used)].kill()
        eventually(lambda: not used._is_in_reach())
        assert captured().item() == captured().item() == 12


def test_running_out_of_memory_leaves_the_inputs_whole(workers, backend):
    @tt.compile
    def greedy(x, rows):
        x.add_(1)
        return (x * tt.ones(rows, 1)).sort(0)[0][0].clone()

    with workers.start("--memory-limit", "8MiB", backend=backend).connect() as cluster:
        x = tt.zeros(1024)
        for _ in range(2):
            with pytest.raises(tt.OutOfMemoryError):
                greedy(x, 4096).numpy()
            assert not x.numpy().any()
        assert greedy(x, 4).tolist() == [1] * 1024
        gc.collect()
        assert cluster.devices[0].memory().allocated == x.nbytes

        long = tt.compile(lambda x: chain(x, 50).sum())  # Its 100 temporaries have 2 MiB each.
        assert long(tt.zeros(1 << 19)).item() == 50 << 19
