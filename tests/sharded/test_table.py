"""Every sample of the op table gives the same results on any number of workers as on one."""

import inspect
import itertools

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.ops import harness
from tests.ops.cases import CASES
from tests.support.arrays import Maker

WORKER_COUNTS = (1, 2, 3, 5)

# Not rows of the table, but views that may need one storage. Then they must say what to do.
ONE_STORAGE = {"as_strided", "empty_strided", "unfold"}


def scatter(args, workers, turn):
    """Shards the arrays, each on another dimension than the last. `turn` says where to start."""
    dims = itertools.count(turn)

    def place(array):
        return tt.tensor(array, device=workers.sharded(next(dims) % max(array.ndim, 1)))

    return harness.map_arrays(place, args)


def check_case(case, workers, turn):
    usual = dtypes.float32 if dtypes.float32 in case.dtypes else case.dtypes[-1]
    function = case.function()
    for one in case.samples(Maker(usual)):
        args, kwargs = scatter(one.args, workers, turn), dict(one.kwargs)
        has_tensors = any(isinstance(arg, np.ndarray | list) for arg in one.args)
        if not has_tensors and "device" in inspect.signature(function).parameters:
            kwargs["device"] = workers.sharded()
        wanted = harness.expected(case, usual, one)
        try:
            results = function(*args, **kwargs)
            harness.check(case, results, wanted)
            for result in harness.as_tuple(results):
                assert not isinstance(result, tt.Tensor) or result.device == workers.sharded()
            in_place = getattr(tt.Tensor, f"{case.name}_", None)
            first = args[0] if in_place and isinstance(args[0], tt.Tensor) else None
            if first is not None and (first.shape, first.dtype) == (
                wanted[0].shape,
                wanted[0].dtype,
            ):
                harness.check(case, in_place(*args, **kwargs), wanted)
        except Exception as error:
            if case.name in ONE_STORAGE and ".to(cluster.devices[0])" in str(error):
                continue
            error.add_note(f"on {len(workers.devices)} workers, turn {turn}: {one}")
            raise


@pytest.mark.parametrize("case", CASES, ids=str)
def test_samples(case, group):
    for turn, count in enumerate(WORKER_COUNTS):
        check_case(case, group(count), turn - 1 if turn else 0)
