"""The op table's samples against real PyTorch, wherever it is installed."""

from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.ops import harness
from tests.ops.cases import CASES
from tests.support.arrays import Maker

torch = pytest.importorskip("torch")

DIFFERENCES = Path(__file__).parents[2] / "docs/differences.md"

# PyTorch has hardly any ops for these.
BARELY_THERE = (dtypes.uint16, dtypes.uint32, dtypes.uint64)


def to_torch(value):
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if value.dtype == dtypes.bfloat16:
        return torch.tensor(value.astype(np.float32)).bfloat16()
    return torch.tensor(value.copy())


def from_torch(result):
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    if result.dtype == torch.bfloat16:
        return result.float().numpy().astype(dtypes.bfloat16)
    return result.resolve_conj().resolve_neg().numpy()


def in_pytorch(case, one):
    args = harness.map_arrays(to_torch, one.args)
    kwargs = {k: to_torch(v) if isinstance(v, np.dtype) else v for k, v in one.kwargs.items()}
    function = case.function(torch) if case.pytorch is None else case.pytorch
    results = function(*([torch] if case.pytorch else []), *args, **kwargs)
    return tuple(map(from_torch, harness.as_tuple(results)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", [case for case in CASES if not case.differs], ids=str)
def test_results_agree(case, cluster):
    compared = refused = 0
    for dtype in (dtype for dtype in case.dtypes if dtype not in BARELY_THERE):
        for one in case.samples(Maker(dtype)):
            try:
                wanted = in_pytorch(case, one)
            except (RuntimeError, TypeError):  # We take more dtypes and forms than PyTorch.
                refused += 1
                continue
            try:
                results = case.function()(*harness.map_arrays(tt.tensor, one.args), **one.kwargs)
                harness.check(case, results, wanted)
            except Exception as error:
                error.add_note(f"for {dtype}: {one}")
                raise
            compared += 1
    assert compared > refused / 2


def test_every_difference_is_documented():
    headings = {line.lstrip("# ") for line in DIFFERENCES.read_text().splitlines()}
    assert {case.differs for case in CASES} - {""} <= headings
