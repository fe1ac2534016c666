"""scikit-learn and SciPy, unchanged, on the digits."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy

from tests.array_api import libraries

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def process(backend):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SCIPY_ARRAY_API", "1")
            patch.delenv("TELETENSOR_WORKERS", raising=False)
            process.submit(int).result()  # Starts it.
        yield process
        process.submit(libraries.close, backend).result()


@pytest.fixture
def outcome(process, backend):
    return lambda name, **how: process.submit(libraries.outcome, name, backend, **how).result()


def assert_as_with_numpy(outcome):
    assert outcome.stayed
    for result, expected in zip(outcome.results, outcome.expected, strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", libraries.CALLS)
def test_on_a_worker_that_is_not_the_default_the_data_is_never_downloaded(name, outcome):
    found = outcome(name, sharded=False)
    assert_as_with_numpy(found)
    assert found.received < 0.005  # The labels alone would be 0.016.


@pytest.mark.parametrize("name", libraries.CALLS)
def test_sharded_by_rows_the_data_is_never_gathered(name, outcome):
    found = outcome(name, sharded=True)
    assert_as_with_numpy(found)
    assert found.received < 1 / 8


# From SciPy 1.18 on, its three arrays of ranks have the data's dtype, and not float32.
WIDER_RANKS = 13 if np.lib.NumpyVersion(scipy.__version__) >= "1.18.0" else 0


@pytest.mark.parametrize(
    ("columns", "dtype", "decimals", "method", "bytes_for_each"),
    [
        (1, np.float64, 2, "average", 47 + WIDER_RANKS),  # Under 48, no worker holds the data.
        (1, np.float64, 15, "ordinal", 42),
        (1, np.float64, 15, "average", 63 + WIDER_RANKS),  # SciPy's own arrays take 61, or 73.
        (1, np.float32, 15, "min", 67),
        (7, np.float32, 15, "average", 55),
    ],
)
def test_rankdata_needs_little_more_than_scipys_own_arrays(
    process, backend, columns, dtype, decimals, method, bytes_for_each
):
    array = np.random.default_rng(0).normal(size=(840_000 // columns, columns))
    arguments = array.round(decimals).astype(dtype).squeeze(), bytes_for_each, backend
    call = process.submit(libraries.ranks_within, *arguments, method=method, axis=0)
    found, expected, moved = call.result()
    np.testing.assert_array_equal(found, expected)
    assert moved < 8 << 20


def test_the_example_finds_the_components_that_numpy_does():
    example = Path(__file__).parents[2] / "examples/remote_pca.py"
    command = [sys.executable, example, "--rows", "3000", "--columns", "32"]
    *_, last = subprocess.check_output(command, text=True).splitlines()
    assert last.startswith("the components differ by at most ")
    assert float(last.split()[-1]) < 1e-3
