"""Signal handlers and finalizers that use tensors in the middle of a trace."""

import contextlib
import functools
import gc
import inspect
import itertools
import signal
import sys

import pytest

import teletensor as tt
from teletensor._client import recording


class Counter:
    def __init__(self):
        self.tensor, self.served, self.refused = tt.zeros(1), 0, 0

    def count(self):
        try:
            self.tensor.add_(1)
            self.served += 1
        except RuntimeError as error:
            assert "a signal handler or a finalizer" in str(error)
            self.refused += 1

    def plain(self, number, frame):
        self.count()

    def forgetful(self, number, frame):
        del number, frame
        self.count()

    def once(self, *_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        self.count()

    __call__ = forgetful


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    "handler_of",
    [
        lambda counter: counter.plain,
        lambda counter: counter.once,
        lambda counter: functools.partial(Counter.forgetful, counter),
        lambda counter: counter,
    ],
)
def test_a_handlers_op_is_not_recorded(cluster, counted, handler_of):
    @counted
    def step(x):
        y = x + 1
        signal.raise_signal(signal.SIGUSR1)
        return y * 2

    counter = Counter()
    with handling(handler_of(counter)):
        assert [step(tt.ones(1)).item() for _ in range(5)] == [4] * 5
    assert (counter.tensor.item(), counter.refused, len(step.traces)) == (0, 1, 1)


def test_a_handler_is_served_once_the_trace_has_broken(cluster):
    @tt.compile
    def step(x):
        (x + 1).item()
        signal.raise_signal(signal.SIGUSR1)

    counter = Counter()
    with handling(counter):
        step(tt.ones(1))
    assert counter.tensor.item() == counter.served == 1


def test_a_function_may_call_a_handler_and_look_at_frames(cluster):
    def debug(frame, x):
        return x + 1

    @tt.compile
    def step(x):
        counter.plain(0, None)
        return debug(inspect.currentframe(), x)

    counter = Counter()
    with handling(counter.plain):
        assert [step(tt.ones(1)).item() for _ in range(3)] == [2] * 3
    assert (counter.tensor.item(), counter.refused) == (3, 0)


def test_a_collected_objects_op_is_not_recorded(cluster):
    class Cycle:
        def __del__(self):
            counter.count()

    @tt.compile
    def step(x):
        cycle = Cycle()
        cycle.itself = cycle
        del cycle
        gc.collect(1)
        return x + 1

    counter, callbacks = Counter(), list(gc.callbacks)
    gc.collect(1)
    assert [step(tt.ones(1)).item() for _ in range(5)] == [2] * 5
    assert (counter.tensor.item(), counter.refused) == (0, 1)
    assert gc.callbacks == callbacks and not recording.active


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_a_handler_at_any_call_of_a_trace_is_served_or_refused(cluster, breaks):
    def step(x):
        seen.append(x + tt.tensor([1.0]))
        counter.tensor.add_(10)
        return seen[-1] * (int(x.item()) + 1 if breaks else 2)

    def handler(*_):
        counter.count()
        with contextlib.suppress(RuntimeError):
            values.extend((each + 0).item() for each in seen)

    def interrupt(frame, event, _):
        if event == "call" and next(calls) == at:
            signal.raise_signal(signal.SIGUSR1)

    for at in itertools.count():  # noqa: B007
        counter, seen, values, calls = Counter(), [], [], itertools.count()
        compiled, x = tt.compile(step), tt.ones(1)
        with handling(handler):
            sys.setprofile(interrupt)
            try:
                first = compiled(x)
            finally:
                sys.setprofile(None)
        assert first.item() == compiled(x).item() == 4
        assert counter.tensor.item() == 20 + counter.served
        assert set(values) <= {2}
        if not counter.served + counter.refused:
            break
