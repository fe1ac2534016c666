"""Which signatures the worker plans only once."""

from teletensor_protocol import codec, dtypes, limits
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.executor.plan import Planner


def cat_of(count):
    parts = (Layout.contiguous(dtypes.bfloat16, (8, 32, 2048, 128)),) * count
    return codec.pack(m.Signature("cat", parts, None, {"dim": 0}))


def test_a_cat_of_any_number_of_parts_is_planned_once():
    planner = Planner(NumpyBackend())
    for count in (2, 64, limits.MAX_OPERANDS):
        assert planner.plan(cat_of(count)) is planner.plan(cat_of(count))


def test_few_long_plans_are_kept_and_they_push_out_no_short_one():
    planner = Planner(NumpyBackend())
    short, long = planner.plan(cat_of(2)), planner.plan(cat_of(64))
    for count in range(65, 100):
        planner.plan(cat_of(count))
    assert planner.plan(cat_of(2)) is short
    assert planner.plan(cat_of(64)) is not long
