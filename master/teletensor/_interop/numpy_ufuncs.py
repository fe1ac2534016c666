"""`__array_ufunc__`: operators with an array on the left, and NumPy's ufuncs."""

import contextlib
from collections.abc import Callable

import numpy as np

from teletensor import array_api as xp
from teletensor._core.tensor import Tensor
from teletensor._interop.downloads import download
from teletensor._interop.numpy_dispatch import FALLBACK_ERRORS, as_numpy
from teletensor._ops.creation import tensor
from teletensor_protocol import dtypes

# NumPy turns `array + tensor` into a ufunc call. Python would have tried these methods.
_REFLECTED: dict[np.ufunc, str] = {
    np.add: "radd",
    np.subtract: "rsub",
    np.multiply: "rmul",
    np.divide: "rtruediv",
    np.floor_divide: "rfloordiv",
    np.remainder: "rmod",
    np.power: "rpow",
    np.matmul: "rmatmul",
    np.bitwise_and: "rand",
    np.bitwise_or: "ror",
    np.bitwise_xor: "rxor",
    np.left_shift: "rlshift",
    np.right_shift: "rrshift",
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "gt",
    np.less_equal: "ge",
    np.greater: "lt",
    np.greater_equal: "le",
}
_ANY_DTYPE: dict[np.ufunc, Callable[..., Tensor]] = {
    getattr(np, name): getattr(xp, name)
    for name in """
        abs add bitwise_and bitwise_invert bitwise_or bitwise_xor equal greater greater_equal
        isfinite isinf isnan less less_equal logical_and logical_not logical_or logical_xor matmul
        maximum minimum multiply negative not_equal square subtract vecdot
        """.split()  # noqa: SIM905 (a list would take 26 lines)
}
# For integers, NumPy and the workers treat a zero divisor and a negative power differently.
_FLOATS_ONLY: dict[np.ufunc, Callable[..., Tensor]] = {
    getattr(np, name): getattr(xp, name)
    for name in """
        acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh divide exp expm1 floor hypot
        log log10 log1p log2 logaddexp pow reciprocal sign signbit sin sinh sqrt tan tanh trunc
        """.split()  # noqa: SIM905
}
_REDUCTIONS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: xp.sum,
    np.multiply: xp.prod,
    np.maximum: xp.max,
    np.minimum: xp.min,
    np.logical_and: xp.all,
    np.logical_or: xp.any,
}


def array_ufunc(
    self: Tensor, ufunc: np.ufunc, method: str, *inputs: object, **options: object
) -> object:
    if method == "__call__" and not options and ufunc in _REFLECTED and inputs[0] is not self:
        return getattr(self, f"__{_REFLECTED[ufunc]}__")(inputs[0])
    if method == "at" and isinstance(inputs[0], Tensor):
        return NotImplemented
    outs = options.get("out", ())
    assert isinstance(outs, tuple)
    if any(isinstance(each, Tensor) for each in outs):
        return NotImplemented
    with contextlib.suppress(*FALLBACK_ERRORS):
        if method == "__call__" and not options:
            return as_numpy(_on_worker(ufunc, inputs, self), ufunc.__name__)
        if method == "reduce" and ufunc in _REDUCTIONS and inputs[0] is self:
            return as_numpy(_REDUCTIONS[ufunc](self, **{"axis": 0} | options), ufunc.__name__)
    asker = f"np.{ufunc.__name__}"
    if isinstance(mask := options.get("where"), Tensor):
        options["where"] = download(mask, asker)
    arrays = [download(x, asker) if isinstance(x, Tensor) else x for x in inputs]
    return getattr(ufunc, method)(*arrays, **options)


def _on_worker(ufunc: np.ufunc, inputs: tuple[object, ...], self: Tensor) -> Tensor:
    """In the dtypes that NumPy would have chosen."""
    kinds = []
    for each in inputs:
        if isinstance(each, Tensor | np.generic) or type(each) is np.ndarray:
            kinds.append(each.dtype)
        elif type(each) in (int, float, complex):
            kinds.append(type(each))
        else:
            raise TypeError("NumPy knows best what to make of it")
    *taken, given = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    run = _ANY_DTYPE.get(ufunc) or (
        _FLOATS_ONLY.get(ufunc) if taken[0] in dtypes.FLOATING else None
    )
    if run is None or len(set(taken)) > 1:
        raise TypeError("no op has NumPy's meaning here")
    operands = (
        x.to(taken[0])
        if isinstance(x, Tensor)
        else tensor(_exactly(x, taken[0]), device=self.device)
        for x in inputs
    )
    return run(*operands).to(given)


def _exactly(value: object, dtype: dtypes.DType) -> object:
    try:
        return np.asarray(value, dtype)
    except OverflowError as error:  # NumPy can still compare with such an integer.
        raise ValueError(str(error)) from None
