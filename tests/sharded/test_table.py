"""Every sample of the op table gives the same results on any number of workers as on one."""

import contextlib
import inspect
import itertools

import numpy as np
import pytest

import teletensor as tt
from teletensor._client import transfers
from teletensor_protocol import dtypes
from tests.ops import harness
from tests.ops.cases import CASES
from tests.support.arrays import Maker

WORKER_COUNTS = (1, 2, 3, 5)

# Not rows of the table, but views that may need one storage. Then they must say what to do.
ONE_STORAGE = {"as_strided", "empty_strided"}


def scatter(args, workers, turn):
    """Shards the arrays, each on another dimension than the last. `turn` says where to start."""
    dims = itertools.count(turn)

    def place(array):
        return tt.tensor(array, device=workers.sharded(next(dims) % max(array.ndim, 1)))

    return harness.map_arrays(place, args)


class Trial:
    """One sample on one group of workers."""

    def __init__(self, case, one, wanted, workers, turn):
        self.case, self.one, self.wanted = case, one, wanted
        self.workers, self.turn = workers, turn
        self.args, self.kwargs = scatter(one.args, workers, turn), dict(one.kwargs)
        has_tensors = any(isinstance(arg, np.ndarray | list) for arg in one.args)
        if not has_tensors and "device" in inspect.signature(case.function()).parameters:
            self.kwargs["device"] = workers.sharded()

    def fits_in_place(self):
        first, result = self.args[0], self.wanted[0]
        is_tensor = isinstance(first, tt.Tensor)
        return is_tensor and (first.shape, first.dtype) == (result.shape, result.dtype)

    @contextlib.contextmanager
    def blamed(self):
        try:
            yield
        except Exception as error:
            if not (self.case.name in ONE_STORAGE and ".to(cluster.devices[0])" in str(error)):
                count = len(self.workers.devices)
                error.add_note(f"on {count} workers, turn {self.turn}: {self.one}")
                raise


def check_trials(function, trials):
    """Issues every call before it reads anything, and so waits once."""
    outcomes, reads = [], []
    for trial in trials:
        with trial.blamed():
            results = list(harness.as_tuple(function(*trial.args, **trial.kwargs)))
            for at, result in enumerate(results):
                if isinstance(result, tt.Tensor):
                    assert result.device == trial.workers.sharded()
                    results[at] = np.empty(result.shape, result.dtype)
                    reads += result._data.destinations(results[at])
            outcomes.append((trial, results))
    if reads:
        transfers.download(reads)
    for trial, results in outcomes:
        with trial.blamed():
            harness.check(trial.case, results, trial.wanted)


def check_case(case, group, dtype=None):
    """`group` makes a cluster of so many workers."""
    if dtype is None:
        dtype = dtypes.float32 if dtypes.float32 in case.dtypes else case.dtypes[-1]
    samples = [(one, harness.expected(case, dtype, one)) for one in case.samples(Maker(dtype))]
    trials = [
        Trial(case, one, wanted, group(count), max(turn - 1, 0))
        for turn, count in enumerate(WORKER_COUNTS)
        for one, wanted in samples
    ]
    check_trials(case.function(), trials)
    if in_place := getattr(tt.Tensor, f"{case.name}_", None):
        check_trials(in_place, filter(Trial.fits_in_place, trials))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_samples(case, group):
    check_case(case, group)
