"""A merge hands each worker its short copies all at once, and nothing is lost by that."""

import contextlib
import itertools
import sys

import numpy as np
import pytest

import teletensor as tt
from teletensor._client.channel import BATCH_COMMANDS
from teletensor._client.session import ProgramId
from teletensor_protocol import messages as m
from tests.support.arrays import assert_same
from tests.support.proxy import Proxy
from tests.support.workers import TOKEN, eventually

POINTS = np.random.default_rng(0).permutation(600).reshape(200, 3).astype(np.float64)
QUERY = np.array([[1.0, -2.0, 3.0]])


def check_merges(x):
    assert_same(x.topk(3, 0).indices, np.argsort(-POINTS, 0)[:3])
    assert_same(tt.knn(QUERY, x, 3).indices, np.argsort(-QUERY @ POINTS.T, stable=True)[:, :3])


@pytest.mark.slow
def test_more_shards_than_fit_in_a_batch(group):
    devices = itertools.cycle(group(3).devices)
    check_merges(
        tt.from_shards([tt.tensor(x, device=next(devices)) for x in np.split(POINTS, 100)])
    )


@pytest.mark.parametrize(
    ("op", "commands"),
    [(lambda x: x.nonzero(), 3), (lambda x: x.var(0), 3), (lambda x: tt.knn(QUERY, x, 3), 5)],
)
def test_the_commands_that_a_further_worker_gets(group, op, commands):
    workers = group(3)
    x = tt.tensor(POINTS, device=workers.sharded())
    session = workers.devices[2]._link.channel.session
    counts = []
    for _ in range(3):  # An idle link may add one, to free tensors.
        before = session.latest
        op(x)
        counts.append(session.latest - before)
    assert min(counts) <= commands


def test_a_failure_in_a_shard_names_the_line_that_issued_it(group):
    x = tt.tensor(POINTS, device=group(3).sharded())
    bad = x.index_select(1, tt.tensor([7], device=x.shards[0].device))
    with pytest.raises(IndexError, match=r"issued at .*: bad = x.index_select"):
        bad.var(0).numpy()
    for shard in bad.shards[1:]:
        with pytest.raises(IndexError):
            shard.numpy()


@pytest.mark.slow
@pytest.mark.parametrize("full", [0, 2])
def test_a_window_with_no_room_for_all_the_copies(group, full, monkeypatch):
    workers = group(3)
    x = tt.tensor(POINTS, device=workers.sharded())
    monkeypatch.setattr(workers.devices[full]._link.channel.session, "window", 900)
    check_merges(x)


@pytest.mark.slow
def test_a_connection_that_drops_among_merges(workers):
    started = [workers.start() for _ in range(2)]
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(each.address)) for each in started]
        cluster = stack.enter_context(tt.connect(*(x.address for x in proxies), token=TOKEN))
        x = tt.tensor(POINTS, device=cluster.sharded())
        check_merges(x)
        for proxy in proxies:
            proxy.drop()
            check_merges(x)


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker_waiting_for_a_copy(group):
    x = tt.tensor(POINTS, device=group(3).sharded())
    check_merges(x)

    def interrupt(frame, event, _):
        nonlocal left
        if event in ("call", "return") and frame.f_code.co_name in steps:
            left -= 1
            if not left:
                raise KeyboardInterrupt

    steps = {"try_submit_all", "post_all", "append_all", "flush"}
    for count in itertools.count(1):
        left = count
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            tt.knn(QUERY, x, 3)
        sys.setprofile(None)
        check_merges(x)
        if left:
            break
    assert count > 20


def test_one_thread_sends_the_batches_that_nothing_follows(group, monkeypatch):
    links, woken = [device._link for device in group(3).devices], []
    courier = links[0].courier
    eventually(lambda: courier.link is None and not courier.due)
    for link in links:
        wake = link._background_waker.wake
        monkeypatch.setattr(link._background_waker, "wake", lambda w=wake: woken.append(w()))
    with links[0]._lock:  # So that the courier cannot finish before all have called it.
        for link in links:
            link.channel._batch_limit = BATCH_COMMANDS
            link.try_submit_all(link.channel.session, [m.Noop()])
    assert len(woken) <= 1
    eventually(lambda: not any(link.channel.batch for link in links) and courier.link is None)


def test_lengths_that_never_return_leave_few_programs():
    with tt.local(2, backend="numpy") as cluster:
        for rows in range(4, 60):
            assert tt.ones(rows, 3, device=cluster.sharded()).var(0).tolist() == [0] * 3
        watches = cluster.devices[0]._link.channel.session.watches.values()
        assert sum(type(watch()) is ProgramId for watch in watches) <= 8
