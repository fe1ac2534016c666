"""Every public function, compiled, gives on its samples what it gives plainly."""

import pytest

import teletensor as tt
from tests.ops import harness
from tests.ops.cases import CASES
from tests.ops.test_table import usual_dtype
from tests.support.arrays import Maker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*traced again")]

ONE_STORAGE = {"as_strided", "empty_strided"}


def check(case, place, most):
    dtype = usual_dtype(case)
    for one in list(case.samples(Maker(dtype)))[:most]:
        compiled = tt.compile(case.function())
        for _ in range(2):
            try:
                results = compiled(*harness.map_arrays(place, one.args), **one.kwargs)
                harness.check(case, results, harness.expected(case, dtype, one))
            except Exception as error:
                error.add_note(f"for {one}")
                raise


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_one_worker(device, case):
    check(case, tt.tensor, 4)


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in ONE_STORAGE], ids=str)
def test_sharded(three, case):
    check(case, lambda array: tt.tensor(array, device=three.sharded()), 1)
