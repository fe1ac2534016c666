"""Every public function, compiled, gives on its samples what it gives plainly."""

import pytest

import teletensor as tt
from tests.ops import harness
from tests.ops.cases import CASES
from tests.ops.test_table import usual_dtype
from tests.support.arrays import Maker

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*traced again")]

ONE_STORAGE = {"as_strided", "empty_strided"}


def on_temporaries(function):
    """So that the result may be given the place of an operand."""

    def copied(value):
        if isinstance(value, list):
            return [*map(copied, value)]
        return value.clone() if isinstance(value, tt.Tensor) else value

    return lambda *args, **kwargs: function(*map(copied, args), **kwargs)


def check(case, dtype, place, most):
    for one in list(case.samples(Maker(dtype)))[:most]:
        compiled = tt.compile(on_temporaries(case.function()))
        for _ in range(2):
            try:
                results = compiled(*harness.map_arrays(place, one.args), **one.kwargs)
                harness.check(case, results, harness.expected(case, dtype, one))
            except Exception as error:
                error.add_note(f"for {one}")
                raise


@pytest.mark.parametrize("case", CASES, ids=str)
def test_on_one_worker(device, case):
    check(case, usual_dtype(case), tt.tensor, 4)
    check(case, case.dtypes[0], tt.tensor, 2)


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in ONE_STORAGE], ids=str)
def test_sharded(three, case):
    check(case, usual_dtype(case), lambda array: tt.tensor(array, device=three.sharded()), 1)
