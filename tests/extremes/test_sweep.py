"""No step of a function may overflow or underflow where its result can be represented."""

import inspect

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from teletensor_protocol import dtypes
from tests.extremes import sweep
from tests.extremes.cases import DEGREES
from tests.support.arrays import wide

# Around where exponentials, squares and sums leave the range of float32.
SIZES = [1e-44, 1e-39, 2e-38, 1e-30, 1e-20, 1e-10, 0.3, 1.5, 20, 50, 80, 88.5, 89.2, 91, 95, 100]
SIZES += [110, 127.5, 1e5, 1e10, 1.9e19, 1e20, 1e30, 1e36, 1.8e38, 3.3e38]
LADDER = np.array([*SIZES, *np.negative(SIZES)], np.float32)

# Random, or bound to differ in another dtype. A polynomial's second operand is its degree.
NOT_COMPARABLE = ("rand", "drop", "bernoulli", "normal", "gumbel", "fetch")
NOT_COMPARABLE += ("nextafter", "sinc", "polynomial")
QUICK = [call for call in DEGREES if call.startswith(("F.layer_n", "F.rms", "x.sum", "tt.corr"))]


@pytest.fixture(scope="module")
def pair(backend):
    with tt.local(2, backend=backend) as cluster:
        yield cluster


def misses(call, dtype, pair):
    first = pair.devices[0]
    ways = {
        "plain": (lambda f: f, first),
        "compiled": (tt.compile, first),
        "sharded": (lambda f: f, pair.sharded(1)),
    }
    return sweep.misses(call, dtype, first, ways)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", dtypes.INEXACT, ids=str)
@pytest.mark.parametrize("call", DEGREES)
def test_huge_and_tiny_data(pair, call, dtype):
    assert not misses(call, dtype, pair)


@pytest.mark.parametrize("call", QUICK)
def test_a_sample_of_that(cluster, device, call):
    assert not sweep.misses(call, dtypes.float32, device, {"plain": (lambda f: f, device)})


def functions_of_one_or_two_tensors():
    found = {}
    for module in (xp, tt.nn.functional, tt.special, tt):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            needed = [
                str(each.annotation)
                for each in inspect.signature(function).parameters.values()
                if each.default is each.empty
            ]
            takes_tensors = len(needed) in (1, 2) and all(
                any(kind in each for kind in ("Tensor", "Value", "Operand")) for each in needed
            )
            is_left_out = name.strip("_") != name or any(each in name for each in NOT_COMPARABLE)
            if takes_tensors and not is_left_out:
                found[function] = f"{module.__name__}.{name}", len(needed)
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_elementwise_function(cluster, device):
    checked, found = 0, []
    for function, (name, arity) in functions_of_one_or_two_tensors().items():
        operands = [each.ravel() for each in np.meshgrid(*[LADDER] * arity)]
        try:
            (ours,) = sweep.results(function, operands, device)
        except (TypeError, ValueError, IndexError, AttributeError):  # It is of another kind.
            continue
        if ours.shape == operands[0].shape:
            (right,) = sweep.results(function, map(wide, operands), device)
            bad = sweep.wrong(ours, right, dtypes.float32, by_element=True)
            checked += 1
            found += [(name, *(x[bad][0] for x in (*operands, ours, right)))] if bad.any() else []
    assert not found
    assert checked > 200
