"""The op table's samples against real PyTorch."""

import numpy as np
import pytest

import teletensor as tt
from teletensor_protocol import dtypes
from tests.ops import harness
from tests.ops.cases import CASES

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

# PyTorch has hardly any ops for these.
BARELY_THERE = (dtypes.uint16, dtypes.uint32, dtypes.uint64)

# These take `dtype=` here, as every reduction does, but not in PyTorch.
NO_DTYPE = ("var", "std", "var_mean", "std_mean")


def to_torch(value):
    if isinstance(value, np.dtype):
        return getattr(torch, value.name)
    if value.dtype == dtypes.bfloat16:
        return torch.tensor(value.copy().view(np.int16)).view(torch.bfloat16)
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
    """We take more dtypes than PyTorch, so it may refuse a sample in some, but not in all."""
    compared, refused, problems = set(), {}, []
    for dtype, position, one in harness.all_samples(case):
        if one.differs or dtype in BARELY_THERE:
            continue
        if case.name in NO_DTYPE and "dtype" in one.kwargs:
            continue
        try:
            wanted = in_pytorch(case, one)
        except (RuntimeError, TypeError) as error:
            refused[position] = f"for {dtype}, {one} is refused in every dtype: {error}"
            continue
        compared.add(position)
        try:
            results = case.function()(*harness.map_arrays(tt.tensor, one.args), **one.kwargs)
            harness.check(case, results, wanted)
        except AssertionError as error:
            problems.append(f"for {dtype}, {one} disagrees: {error}")
    results = None  # Or a failure's traceback would keep them, and they would count as leaked.
    problems += [message for position, message in refused.items() if position not in compared]
    if problems:
        advice = "if that is meant, wrap the sample in harness.differing(heading, sample)"
        pytest.fail(f"{len(problems)} samples; {advice}\n" + "\n".join(problems[:4]), False)
    assert compared


def test_whatever_is_a_method_or_has_an_in_place_form_in_pytorch_does_here():
    names = {case.name + suffix for case in CASES for suffix in ("", "_")}
    assert not {x for x in names if hasattr(torch.Tensor, x) and not hasattr(tt.Tensor, x)}
