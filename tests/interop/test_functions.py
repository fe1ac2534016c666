"""NumPy's functions and pickle, on tensors."""

import pickle
import pickletools

import numpy as np
import pytest

import teletensor as tt
from teletensor._interop import downloads, numpy_dispatch, numpy_ufuncs
from tests.interop import calls

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_like(found, expected, kind, call):
    if isinstance(expected, tuple | list):
        assert type(found) is type(expected), call
        for pair in zip(found, expected, strict=True):
            assert_like(*pair, kind, call)
    elif isinstance(expected, np.dtype):
        assert found == expected, call
    else:
        assert type(found) is (kind or type(expected)), call
        found = found.numpy() if kind else found
        np.testing.assert_allclose(found, expected, 2e-5, 1e-5, err_msg=call, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
@pytest.mark.parametrize("group", ["STAYING", "COMPUTED", "LINALG", "DOWNLOADED"])
def test_numpys_meaning(device, monkeypatch, dtype, group):
    arrays = calls.operands(dtype)
    tensors = {name: tt.tensor(array, device=device) for name, array in arrays.items()}
    downloaded = []

    def download(x, asker):
        downloaded.extend(name for name, each in tensors.items() if each is x)
        return downloads.download(x, asker)

    for module in (numpy_dispatch, numpy_ufuncs):
        monkeypatch.setattr(module, "download", download)
    for call in calls.each(getattr(calls, group)):
        kind = tt.Tensor if group == "STAYING" else None
        assert_like(calls.run(call, tensors), calls.run(call, arrays), kind, call)
        assert group == "DOWNLOADED" or not downloaded, call
    tensors.clear()  # The patch outlives the check for leaks.


def test_what_a_worker_cannot_do_still_gives_a_tensor(device):
    x = tt.arange(6, device=device)
    assert np.sum(x, where=x > 2, initial=1).tolist() == 13
    assert np.sum(x, out=(out := np.zeros(()))) is out
    assert out == 15
    assert np.arange(3, like=x).tolist() == [0, 1, 2]
    assert isinstance(np.ones(2, like=x), tt.Tensor)


def test_functions_that_write_reach_the_tensor(device):
    x, out = tt.zeros(2, 2, device=device), tt.zeros(2, 2, device=device)
    np.fill_diagonal(x, 2)
    np.put(x, [1], [np.nan])
    assert np.nan_to_num(x, copy=False, nan=3) is x
    assert np.dot(x, x, out) is out
    assert (x.tolist(), out.tolist()) == ([[2, 3], [0, 2]], [[4, 12], [0, 4]])


def test_errors_are_numpys(device):
    x = tt.zeros(2, 2, device=device)
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(x)
    with pytest.raises(np.exceptions.AxisError):
        np.median(x, axis=2)
    with pytest.raises(IndexError, match="axis 2"):
        np.mean(x, axis=2)


def test_a_large_silent_download_warns_once(device, monkeypatch, recwarn):
    monkeypatch.setattr(downloads, "_QUIET_BYTES", 100)
    monkeypatch.setattr(downloads, "_has_warned", False)
    x = tt.ones(99, device=device)
    x.numpy(), np.median(x), np.asarray(x[:9])
    assert not recwarn
    np.ravel(x), np.asarray(x)
    (warning,) = recwarn
    assert (warning.category, warning.filename) == (tt.DownloadWarning, __file__)
    assert "np.ravel downloads 396" in str(warning.message)


def test_a_tensor_pickles_by_value(cluster):
    dense = tt.arange(6, dtype=tt.bfloat16).reshape(2, 3).T
    for x in (dense, dense[0, 0], dense.float().to_sparse()):
        data = pickle.dumps(x)
        assert not any("teletensor." in str(value) for _, value, _ in pickletools.genops(data))
        loaded = pickle.loads(data)
        assert (loaded.dtype, loaded.shape, loaded.is_sparse) == (x.dtype, x.shape, x.is_sparse)
        assert loaded.to_dense().tolist() == x.to_dense().tolist()
