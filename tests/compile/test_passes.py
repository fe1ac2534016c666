"""The worker's passes, with no device and no connection."""

import random

import pytest

from teletensor_protocol import codec, dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import Signature
from teletensor_protocol.messages import programs as m
from teletensor_worker.executor.programs.arena import Life, pack
from teletensor_worker.executor.programs.arrangement import Shift, arrange
from teletensor_worker.executor.programs.definition import Definition
from teletensor_worker.executor.programs.placement import place
from teletensor_worker.executor.programs.values import to_values

ROW = Layout.contiguous(dtypes.int32, (256,))
HEAD, TAIL = (ROW._replace(offset=start, shape=(255,)) for start in (0, 1))


def step(op, *views, into=None, **attrs):
    """Each view is a value's number, or that with a layout."""
    *views, target = [(x, ROW) if type(x) is int else x for x in (*views, into)]
    signature = Signature(op, tuple(layout for _, layout in views), target and target[1], attrs)
    return m.Step(codec.pack(signature), tuple(at for at, _ in views), target and target[0], 0)


def defined(steps, outputs=(), inputs=1):
    sizes = (ROW.nbytes,) * inputs
    return Definition(m.DefineProgram(1, sizes, (), 0, outputs, len(steps), tuple(steps)))


def placed(steps, outputs=()):
    values = to_values(defined(steps, outputs), ())
    return place(values, values.graph.nodes)


def names(placement):
    return [task.op.name for task in placement.tasks]


def test_dead_steps_go_unless_they_can_fail():
    steps = [step("neg", 0), step("abs", 0), step("floor_divide", 1, 0), step("square", 0)]
    assert names(placed(steps, (4,))) == ["neg", "floor_divide", "square"]


def test_a_write_that_is_overwritten_is_dead():
    assert names(placed([step("neg", 0), step("abs", 0, into=1)], (1,))) == ["abs"]


def test_a_chain_runs_in_its_result():
    placement = placed([step("neg", value) for value in range(100)], (100,))
    assert (placement.arena, len(placement.tasks)) == (0, 100)


def test_writes_to_an_input_stay_in_place():
    placement = placed([step("neg", 0, into=0), step("abs", (0, HEAD), into=(0, HEAD))])
    assert (placement.arena, names(placement)) == (0, ["neg", "abs"])


def test_a_result_never_takes_the_place_of_a_mask():
    """`masked_fill` copies its first operand there before it looks at the mask."""
    flags = ROW._replace(dtype=dtypes.bool_)
    fill = step("masked_fill", (0, flags), (1, flags), (0, flags._replace(shape=(), strides=())))
    placement = placed([step("isnan", 0), fill], (2,))
    assert placement.places[1] != placement.places[2]


def test_only_the_view_that_a_write_would_trample_is_copied():
    placement = placed([step("neg", (0, HEAD), into=(0, TAIL))])
    assert (placement.arena, names(placement)) == (ROW.nbytes, ["copy", "neg"])


@pytest.mark.parametrize(("count", "unit"), [(300, 256), (300, 1 << 16), (2500, 1 << 16)])
def test_temporaries_that_live_together_never_share_bytes(count, unit):
    rng = random.Random(0)
    lives = [
        Life(at // 2, at // 2 + rng.randrange(9), unit * rng.choice([1, 1, 2, 5, 16, 64]))
        for at in range(count)
    ]
    offsets, nbytes = pack(lives)
    live, most = [], 0
    for life, start in zip(lives, offsets, strict=True):
        live = [(last, span) for last, span in live if last >= life.first]
        span = range(start, start + life.nbytes)
        assert all(span.stop <= old.start or old.stop <= span.start for _, old in live)
        assert span.stop <= nbytes
        live.append((life.last, span))
        most = max(most, sum(len(span) for _, span in live))
    assert nbytes <= (1.5 if unit == 256 else 1.1) * most


def test_inputs_join_only_if_they_overlap_and_one_is_written():
    reading, writing = (defined([step("add", 0, 1, into=into)], inputs=2) for into in (None, 0))
    assert arrange(reading, (7, 7), (0, 16)) == ((), [0, 16])
    assert arrange(writing, (7, 7), (0, 1024)) == ((), [0, 1024])
    assert arrange(writing, (7, 7), (48, 32))[0] == (Shift(0, 1, 16), Shift(1, 1, 0))
    assert arrange(reading, (7, 8), (0, 20)) == ((Shift(1, 1, 4),), [0, 16])
