"""One `Case` says how to test one public function on one row of the op table.

The reference is NumPy on double-precision copies. A float that it returns is expected in the
precision of the case's dtype (float32 for integers), or as the sample's `dtype=` says. Integers and
bools are expected as they come.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same, wide


class Sample(NamedTuple):
    args: tuple
    kwargs: dict

    differs = ""  # As for a Case; see `differing`.

    def __str__(self):
        with np.printoptions(threshold=20, edgeitems=2):
            return repr(self)


def sample(*args, **kwargs):
    """Arrays among `args`, also inside a list, become tensors."""
    return Sample(args, kwargs)


def differing(heading, one):
    """A sample that PyTorch refuses or answers otherwise, as told under `heading`."""
    return type("Sample", (Sample,), {"differs": heading})(*one)


@dataclass(frozen=True)
class Case:
    name: str  # As in `tt.<name>`, or else a Tensor method.
    row: str | None  # The row that it must run, or None for a composition of others.
    dtypes: tuple
    samples: Callable  # From a Maker to Samples.
    reference: Callable
    ulps: float = 0  # The error allowed in floats: relative, or at the size of `scale`.
    scale: float = 0
    refuses: tuple = ()  # The dtypes that are a TypeError.
    bad: Callable = field(default=lambda make: ())  # From a Maker to (error, Sample) pairs.
    # For results that are not unique, such as signs in a factorisation: takes the results as NumPy
    # arrays and returns arrays that are. It is applied to ours and to the reference's alike.
    canonical: Callable = field(default=lambda *results: results)
    pytorch: Callable | None = None  # Takes torch first. Only if torch.<name> is not the same call.
    differs: str = ""  # The heading in docs/differences.md that says why PyTorch is no oracle.
    zero_signs: bool = False  # Whether 0.0 and -0.0 are told apart.

    def __str__(self):
        return self.name

    def function(self, library=tt):
        found = library
        for part in self.name.split("."):
            found = getattr(found, part, None) or getattr(library.Tensor, part)
        return found


def others(allowed):
    return tuple(dtype for dtype in dtypes.ALL if dtype not in allowed)


def map_arrays(function, args):
    def convert(arg):
        if isinstance(arg, list):
            return [convert(each) for each in arg]
        return function(arg) if isinstance(arg, np.ndarray) else arg

    return [convert(arg) for arg in args]


def all_samples(case):
    """Every sample in every dtype, with that dtype and its position among the case's samples."""
    for dtype in case.dtypes:
        for position, one in enumerate(case.samples(Maker(dtype))):
            yield dtype, position, one


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def expected(case, dtype, one):
    with np.errstate(all="ignore"):
        results = case.reference(*map_arrays(wide, one.args), **one.kwargs)
        precision = np.dtype(one.kwargs.get("dtype", dtype))
        real = dtypes.real_part(precision) if precision in dtypes.INEXACT else dtypes.float32
        narrow = {dtypes.float64: real, dtypes.complex128: dtypes.promote(real, dtypes.complex64)}
        arrays = map(np.asarray, as_tuple(results))
        return tuple(array.astype(narrow.get(array.dtype, array.dtype)) for array in arrays)


def check(case, results, wanted):
    arrays = [np.asarray(result) for result in as_tuple(results)]
    for result, array in zip(as_tuple(results), arrays, strict=True):
        if isinstance(result, tt.Tensor):
            assert (result.shape, result.dtype) == (array.shape, array.dtype), "wrongly inferred"
    assert [(x.shape, x.dtype) for x in arrays] == [(x.shape, x.dtype) for x in wanted]
    for ours, theirs in zip(case.canonical(*arrays), case.canonical(*wanted), strict=True):
        assert_same(np.asarray(ours), theirs, ulps=case.ulps, scale=case.scale)
        if case.zero_signs and theirs.dtype in dtypes.FLOATING:
            zeros = theirs == 0
            assert_same(np.signbit(ours) & zeros, np.signbit(theirs) & zeros)
