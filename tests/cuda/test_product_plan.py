"""The steps of a product, carried out by NumPy."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.cuda import product_plan
from teletensor_worker.backends.cuda.product_plan import Copy, Gemm
from tests.cuda.product_cases import cases
from tests.support.layouts import layout_of, storage_of, view_of

rng = np.random.default_rng(0)
CASES = cases(lambda *shape: np.array(rng.integers(-1, 2, shape), np.float16))


def carry_out(plan, operands):
    def view(place):
        if place.slot == product_plan.SCRATCH:
            return view_of(scratch, place.layout)
        whole = operands[place.slot]
        offset = layout_of(whole).offset + place.layout.offset
        return view_of(storage_of(whole), place.layout._replace(offset=offset))

    scratch = np.full(plan.scratch_bytes, 255, np.uint8)
    for step in plan.steps:
        if isinstance(step, Copy):
            view(step.target)[...] = view(step.source) + (view(step.target) if step.adds else 0)
            continue
        assert all(product_plan.runs(x.layout) for x in (step.a, step.b))
        assert all(product_plan.row_pitch(x.layout) for x in (step.out, step.addend) if x)
        total = view(step.a).astype("f4") @ view(step.b).astype("f4")
        total += view(step.addend) if step.addend else 0
        total += view(step.bias).flat[: total.shape[-1]] if step.bias else 0
        view(step.out)[...] = np.maximum(total, 0) if step.is_last else total


@pytest.mark.parametrize("name", CASES)
def test_the_steps_make_the_product_within_any_budget(name, monkeypatch):
    monkeypatch.setattr(product_plan, "REALIGNED_WORK", 1)
    a, b, *addends = CASES[name]
    wanted = np.maximum(a.astype("f4") @ b.astype("f4") + sum(addends), 0)
    for budget in (product_plan.SCRATCH_BYTES, 1500 + 40 * wanted.size // 64):
        sliced = np.full((*wanted.shape, 2), np.nan, np.float16)[..., 1]
        for out in (sliced.copy(), sliced.copy(order="F"), sliced):
            operands = [out, a, b, *addends]
            layouts = [layout_of(x) for x in operands]
            plan = product_plan.plan(*layouts[:3], layouts[3:], dtypes.float16, budget)
            assert plan.scratch_bytes <= 2 * budget
            carry_out(plan, operands)
            np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("transposed", (1, 24, 16)),
        ("inner blocks", (1, 24, 16)),
        ("matrix and vector", (1, 1, 24)),
        ("batch", (5, 24, 16)),
        ("linear", (1, 144, 16)),
        ("last tokens", (1, 6, 16)),
        ("shared left, columns", (1, 5, 24)),
    ],
)
def test_usual_layouts_are_one_call(name, shape):
    a, b, *addends = map(layout_of, CASES[name])
    out = Layout.contiguous(dtypes.float16, (CASES[name][0] @ CASES[name][1]).shape)
    (step,) = product_plan.plan(out, a, b, addends, dtypes.float16).steps
    assert step.out.layout.shape == shape
    assert bool(step.bias) == bool(addends)


def test_large_products_of_halves_get_aligned_rows_in_bounded_scratch():
    out, a, b = (
        Layout.contiguous(dtypes.bfloat16, shape)
        for shape in [(16384, 50257), (16384, 768), (768, 50257)]
    )
    plan = product_plan.plan(out, a, b, [], dtypes.bfloat16)
    assert 0 < plan.scratch_bytes <= product_plan.SCRATCH_BYTES
    *calls, last_column = (step for step in plan.steps if isinstance(step, Gemm))
    factors = [x.layout for step in calls for x in step[:3]]
    assert all(x.start % 16 == x.strides[1] % 8 == x.shape[2] % 8 == 0 for x in factors)
    assert sorted(last_column.out.layout.shape) == [1, 1, 16384]
