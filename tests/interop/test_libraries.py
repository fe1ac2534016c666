"""xarray and einops keep a tensor on its workers."""

import numpy as np
import pytest

import teletensor as tt
from tests.interop.calls import each
from tests.support.leaks import leaving_nothing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

XARRAY = """
a.pad(t=(3, 1), x=(0, 2), mode="linear_ramp", end_values=-7); a.differentiate("t")
a.where(a > 1); a.where(a.t > 3, -1); a.where(a.t > 3, drop=True); xr.where(a > 1, a, 0)
a.fillna(0); a.quantile(0.3); a.quantile([0.1, 0.9], "t"); a.quantile(0.5, ["t", "x"], skipna=False)
a.rolling(t=3).mean(); a.rolling(t=4, center=True, min_periods=1).max(); a.rolling(x=2).std()
a.rolling(t=2, x=2).sum(); a.rolling(t=3).construct("w"); a.rolling(t=3).count(); a.pad(t=2)
a.pad(x=(1, 0), constant_values=7); a.pad(t=(2, 30), mode="reflect"); a.pad(t=1, mode="wrap")
a.pad(t=2, mode="edge"); a.pad(x=1, mode="symmetric"); a.pad(t=1, mode="mean", stat_length=2)
a.groupby("kind").mean(); a.groupby("kind").sum(); a.groupby("kind").max()
a.groupby("kind").quantile(0.5); a.groupby("kind") - a.groupby("kind").mean()
a.groupby_bins("t", 3).std(); a.sum(); a.mean("t"); a.std("x", ddof=1); a.var(); a.min("t"); a.max()
a.median("t"); a.prod("x"); a.mean(skipna=False); a.std("t", skipna=False); a.median(skipna=False)
a.count("t"); (a > 1).any("x"); a.argmax("t"); a.argmin("x"); a.cumsum("t")
a.cumprod("x", skipna=False); a.sum("t", min_count=12); a.shift(t=1); a.diff("t"); a.roll(t=2); a.T
a.isel(t=[3, 1]); a.sel(t=slice(2, 5)); a * a.t; a.clip(1, 3)
a.drop_vars("kind").coarsen(t=3).mean(); a.weighted(a.t).mean("t"); xr.concat([a, a], "t")
a.stack(z=["t", "x"]); a.round(); a.isnull(); a.dot(a); a.astype("f4"); a.sortby(-a.t)
a.expand_dims(y=2); a.isin([1, 2])
"""
EINOPS = """
rearrange(x, "(a b) c -> b (c a)", a=3); rearrange([x, x], "n a b -> a (n b)")
reduce(x, "(a 2) b -> a", "max"); reduce(x, "a b -> b", "mean"); reduce(x, "a b ->", "prod")
repeat(x, "a b -> a n (b 2)", n=3); einsum(x, x, "a b, a c -> b c"); pack([x, x[:, 0]], "a *")[0]
"""


@pytest.fixture(scope="module")
def pair(backend):
    with tt.local(2, backend=backend) as cluster:
        yield cluster


@pytest.fixture(params=["second worker", "sharded"])
def place(request, pair, monkeypatch):
    """Nothing may be downloaded but what the test reads."""
    monkeypatch.setattr(tt.Tensor, "__array__", lambda *_, **__: pytest.fail("it was downloaded"))
    with leaving_nothing(pair):
        yield pair.sharded() if request.param == "sharded" else pair.devices[1]


def compare(calls, ours, theirs, data_of):
    faults = []
    for call in each(calls):
        try:
            found, expected = data_of(eval(call, ours)), data_of(eval(call, theirs))
            assert isinstance(found, tt.Tensor)
            np.testing.assert_allclose(found.numpy(), expected, 1e-6, 1e-9, strict=True)
        except (Exception, pytest.fail.Exception) as error:
            faults.append(f"{call}: {error!r}"[:300])
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_xarray(place, dtype):
    import xarray as xr

    values = np.random.default_rng(0).integers(0, 5, (12, 4)).astype(dtype)
    if dtype == "float64":
        values[2, 1] = values[7, 3] = np.nan
    coords = {"t": np.arange(12), "kind": ("t", list("abc") * 4)}
    ours, theirs = (
        {"xr": xr, "a": xr.DataArray(data, coords, ("t", "x"))}
        for data in (tt.tensor(values, device=place), values)
    )
    compare(XARRAY, ours, theirs, lambda result: result.data)
    products = "a.dot(a); a.dot(a.t); xr.dot(a, a.rename(x='y'), a.rename(x='z'), dim='t')"
    for is_used in (False, True):
        with xr.set_options(use_opt_einsum=is_used):
            compare(products, ours, theirs, lambda result: result.data)


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "int64"])
def test_xarray_keeps_every_digit_of_a_python_number(place, dtype):
    import xarray as xr

    values = np.array([2**40 + 1, 0, 3, 0 if dtype == "int64" else np.nan], dtype)
    ours, theirs = (xr.DataArray(data) for data in (tt.tensor(values, device=place), values))
    for call in (
        lambda a: a.fillna(0.1),
        lambda a: a.where(a != 0, 0.1),
        lambda a: xr.where(a == 0, 0.1, 0.7),
        lambda a: a.astype("complex128").where(a != 0, 0.1j),
    ):
        np.testing.assert_array_equal(call(ours).data.numpy(), call(theirs).data, strict=True)
    assert tt.array_api.asarray(0.1).dtype == tt.float32


def test_einops(place):
    import einops

    values = np.random.default_rng(0).random((12, 4))
    ours = vars(einops) | {"x": tt.tensor(values, device=place)}
    compare(EINOPS, ours, vars(einops) | {"x": values}, lambda result: result)
