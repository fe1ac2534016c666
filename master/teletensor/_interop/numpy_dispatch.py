"""`__array_function__`: where a NumPy function runs, and what kind of result it gives.

NumPy has always given arrays for most calls on a Tensor, by downloading it, and programs rely on
that. So those still give arrays, and only the functions in `_GIVING_TENSORS` give tensors.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import numpy as np

from teletensor import array_api as xp
from teletensor._base.errors import ProtocolError
from teletensor._core.tensor import Tensor
from teletensor._interop import numpy_functions as ours
from teletensor._interop.downloads import download
from teletensor._ops.creation import tensor

Function: TypeAlias = Callable[..., object]
Options: TypeAlias = Mapping[str, object]

# What a worker cannot do, or not with this data, NumPy does or refuses in its own words.
FALLBACK_ERRORS = (
    TypeError,
    ValueError,
    IndexError,
    NotImplementedError,
    MemoryError,
    ProtocolError,
)


def _table(theirs: object, own: object, names: str) -> dict[Function, Function]:
    return {getattr(theirs, name): getattr(own, name) for name in names.split()}


_GIVING_TENSORS: dict[Function, Function] = {
    **_table(np, xp, "all any max min mean prod std sum var nonzero unstack"),
    **_table(np, ours, "astype clip imag isreal moveaxis squeeze"),
    np.amax: xp.max,
    np.amin: xp.min,
}
# NumPy's own code for these only indexes a tensor or calls its methods.
_DUCK_TYPED = {np.around, np.round, np.flip, np.real, np.rollaxis, np.trim_zeros}
_COMPUTED = {
    **_table(np, xp, "argmax argmin count_nonzero cumprod cumsum median quantile"),
    **_table(np, xp, "nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin"),
    **_table(np, xp, "nanprod nanquantile nanstd nansum nanvar"),
    **_table(np, ours, "allclose argsort argwhere array_equal average bincount corrcoef cov diag"),
    **_table(np, ours, "diagonal dot einsum flatnonzero histogram inner isin nanpercentile ptp"),
    **_table(np, ours, "percentile searchsorted sort take tensordot trace unique vdot where"),
    **_table(np.linalg, ours, "norm solve svd"),
    **{
        function: ours.of_floats(own)
        for table in (
            _table(np.linalg, xp.linalg, "cholesky det eigh eigvalsh inv qr slogdet svdvals"),
            _table(np.linalg, xp.linalg, "matrix_norm vector_norm"),
            _table(np.fft, xp.fft, "fft ifft rfft irfft fftn ifftn rfftn irfftn"),
        )
        for function, own in table.items()
    },
}
# They look at the first argument's shape and dtype alone.
_SHAPE_ONLY = {
    *(np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, np.can_cast, np.result_type),
    *(np.empty_like, np.zeros_like, np.ones_like, np.full_like),
}
_WRITING = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}


def array_function(
    self: Tensor,
    function: Function,
    types: Collection[type],
    args: tuple[object, ...],
    options: Options,
) -> object:
    if not all(issubclass(kind, Tensor | np.ndarray) for kind in types):
        return NotImplemented
    given = _by_name(function, args, options)
    first = next(iter((*args, *options.values())), None)
    if function in _SHAPE_ONLY and args and isinstance(first, Tensor):
        return function(
            np.broadcast_to(np.zeros((), first.dtype), first.shape), *args[1:], **options
        )
    if function is np.diff and given[1].get("n") == 0:
        return first
    if function in _DUCK_TYPED and isinstance(first, Tensor):
        return inspect.unwrap(function)(*args, **options)
    is_plain = all(kind in (Tensor, np.ndarray) for kind in types)
    if function in _GIVING_TENSORS and isinstance(first, Tensor):
        with contextlib.suppress(TypeError):
            return _GIVING_TENSORS[function](*given[0], **given[1])
        found = _on_master(function, args, options, self)
        return found if "out" in given[1] else tensor(np.asarray(found), device=first.device)
    if function in _COMPUTED and is_plain:
        with contextlib.suppress(*FALLBACK_ERRORS, AttributeError):
            return as_numpy(_COMPUTED[function](*given[0], **given[1]), function.__name__)
    return _on_master(function, args, options, self)


@functools.cache
def _signature(function: Function) -> inspect.Signature | None:
    """None for those that are written in C or take any number of arrays."""
    is_python = inspect.isfunction(inspect.unwrap(function)) and function is not np.einsum
    return inspect.signature(function) if is_python else None


def _by_name(
    function: Function, args: tuple[object, ...], options: Options
) -> tuple[tuple[object, ...], Options]:
    """The first argument, and by name the others that do not have their defaults."""
    if (signature := _signature(function)) is None:
        return args, options
    bound = signature.bind(*args, **options).arguments
    first, *others = [*bound.items()] or [("", None)]
    defaults = signature.parameters
    return (first[1],), {name: x for name, x in others if x is not defaults[name].default}


def as_numpy(result: object, name: str) -> object:
    """Rank 0 becomes a scalar, wherever it does in NumPy."""
    if isinstance(result, Tensor):
        array = download(result, f"np.{name}")
        return array if name == "tensordot" else array[()]
    if not isinstance(result, tuple):
        return result
    items = [as_numpy(each, name) for each in result]
    if name in ("eigh", "qr", "slogdet", "svd"):  # NumPy keeps these named tuples' types private.
        return type(getattr(np.linalg, name)(np.ones((1, 1))))(*items)
    return tuple(items)


def _on_master(
    function: Function, args: tuple[object, ...], options: Options, self: Tensor
) -> object:
    """Runs NumPy's own function on downloads, and writes back to a tensor that it has filled."""
    pairs: list[tuple[Tensor, object]] = []

    def as_array(value: object) -> object:
        if isinstance(value, Tensor):
            pairs.append((value, download(value, f"np.{function.__name__}")))
            return pairs[-1][1]
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(as_array, value))
        return value

    arrays = [as_array(each) for each in args]
    named = {name: as_array(each) for name, each in options.items()}
    result = inspect.unwrap(function)(*arrays, **named)
    if not pairs and isinstance(result, np.ndarray) and not hasattr(function, "__wrapped__"):
        return tensor(result, device=self.device)  # The tensor was given as `like=`.
    first = next(iter((*arrays, *named.values())), None)
    writes_first = function in _WRITING or (function is np.nan_to_num and result is first)
    for original, array in pairs:
        if writes_first if array is first else array is result:  # The latter was given as `out`.
            original.copy_(tensor(array, device=original.device))
            return original if array is result else result
    return result
