"""Runs the samples of the release's op table, whole and sharded. `tests` is the release's."""

import teletensor as tt
from teletensor_protocol import dtypes
from tests.ops import harness
from tests.ops.cases import CASES
from tests.support.arrays import Maker

ONE_STORAGE = {"as_strided", "empty_strided", "unfold"}


def check(case, dtype, device):
    for one in case.samples(Maker(dtype)):
        args = harness.map_arrays(lambda array: tt.tensor(array, device=device), one.args)
        try:
            results = case.function()(*args, **one.kwargs)
            harness.check(case, results, harness.expected(case, dtype, one))
        except Exception as error:
            error.add_note(f"in {case}, for {dtype} on {device}: {one}")
            raise


with tt.connect() as cluster:
    # The release makes a case of each elementwise row, which includes rows that are newer than it.
    cases = [case for case in CASES if case.row in (None, *cluster.devices[0]._welcome.ops)]
    for case in cases:
        usual = dtypes.float32 if dtypes.float32 in case.dtypes else case.dtypes[-1]
        for dtype in {usual, case.dtypes[0]}:
            check(case, dtype, cluster.devices[0])
        if case.name not in ONE_STORAGE:
            check(case, usual, cluster.sharded())
print(len(cases))
