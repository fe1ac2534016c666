"""Runs every row of the op table on its samples, against a real worker."""

import inspect
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor._core import dense
from teletensor_protocol import dtypes
from teletensor_protocol.ops import TABLE
from teletensor_worker.ops.registry import PREPARERS
from tests.nn.test_attention import ROWS as ATTENTION_ROWS
from tests.nn.test_layers import ROWS as LAYER_ROWS
from tests.ops import harness
from tests.ops.cases import CASES
from tests.ops.test_random import ROWS as RANDOM_ROWS
from tests.support.arrays import LAYOUTS, Maker, assert_same, place

DIFFERENCES = Path(__file__).parents[2] / "docs/differences.md"

# For sharded tensors alone. tests/sharded covers them.
SHARDED_ROWS = {"bracket", "scaled_sum", "scan_from"}

IN_PLACE = [case for case in CASES if hasattr(tt.Tensor, f"{case.name}_")]
WITH_OUT = [case for case in CASES if "out" in inspect.signature(case.function()).parameters]


@pytest.fixture
def rows_run(monkeypatch):
    names, run = set(), dense.issue

    def spy(device, session, op, *rest):
        names.add(op.name)
        return run(device, session, op, *rest)

    monkeypatch.setattr(dense, "issue", spy)
    return names


def usual_dtype(case):
    return dtypes.float32 if dtypes.float32 in case.dtypes else case.dtypes[-1]


def upload(args, layout="contiguous"):
    return harness.map_arrays(lambda array: place(array, layout), args)


def check_samples(case, dtype, layout):
    samples = list(case.samples(Maker(dtype)))
    assert samples
    for one in samples:
        try:
            results = case.function()(*upload(one.args, layout), **one.kwargs)
            harness.check(case, results, harness.expected(case, dtype, one))
        except Exception as error:
            error.add_note(f"for {dtype}, {layout}: {one}")
            raise


def test_every_row_has_samples_and_an_implementation():
    elsewhere = RANDOM_ROWS | SHARDED_ROWS | ATTENTION_ROWS | LAYER_ROWS
    assert {case.row for case in CASES} - {None} | elsewhere == set(TABLE)
    assert set(PREPARERS) == set(TABLE.values())


def test_every_difference_from_pytorch_is_documented():
    named = {case.differs for case in CASES}
    named |= {one.differs for case in CASES for _, _, one in harness.all_samples(case)}
    headings = {line.lstrip("# ") for line in DIFFERENCES.read_text().splitlines()}
    assert named - {""} <= headings


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_dtype(case, cluster, rows_run):
    for dtype in case.dtypes:
        check_samples(case, dtype, "contiguous")
    assert case.row in rows_run | {None}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_layout(case, cluster):
    for layout in LAYOUTS[1:]:
        check_samples(case, usual_dtype(case), layout)


@pytest.mark.parametrize("case", IN_PLACE, ids=str)
def test_in_place(case, cluster):
    dtype, checked = usual_dtype(case), 0
    for one in case.samples(Maker(dtype)):
        first, wanted = one.args[0], harness.expected(case, dtype, one)[0]
        if isinstance(first, np.ndarray) and first.shape == wanted.shape:
            target, *rest = upload(one.args, "sliced")
            assert getattr(target, f"{case.name}_")(*rest, **one.kwargs) is target
            assert_same(target, wanted.astype(first.dtype), ulps=case.ulps, scale=case.scale)
            checked += 1
    assert checked


@pytest.mark.slow
@pytest.mark.parametrize("case", WITH_OUT, ids=str)
def test_out(case, cluster):
    dtype = usual_dtype(case)
    for one in case.samples(Maker(dtype)):
        wanted = harness.expected(case, dtype, one)
        if one.kwargs.get("as_tuple") or (case.name.endswith("median") and len(wanted) == 1):
            continue  # These forms have no `out`.
        for _ in range(2):  # The second finds the trace.
            outs = [tt.ones(each.shape, dtype=each.dtype) for each in wanted]
            out = tuple(outs) if len(outs) > 1 else outs[0]
            case.function()(*upload(one.args), **one.kwargs, out=out)
            harness.check(case, outs, wanted)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_bad_arguments_raise_at_the_call_and_name_the_op_and_shapes(case, cluster):
    attempts = list(case.bad(Maker(usual_dtype(case))))
    attempts += [(TypeError, next(iter(case.samples(Maker(dtype))))) for dtype in case.refuses]
    for error, one in attempts:
        args = upload(one.args)
        round_trips = cluster.stats().round_trips
        with pytest.raises(error, match=f"^{case.name.split('.')[-1]}: ") as caught:
            case.function()(*args, **one.kwargs)
        assert cluster.stats().round_trips == round_trips
        assert all(str(x.shape) in str(caught.value) for x in args if isinstance(x, tt.Tensor))
