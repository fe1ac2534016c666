"""Reads the arguments of public functions, and words their errors."""

import functools
import inspect
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

from teletensor._base import missing, sites
from teletensor._base.errors import Error
from teletensor._base.symbolic import is_open_float
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Shape

P = ParamSpec("P")
R = TypeVar("R")

Dims: TypeAlias = int | Sequence[int] | None
Size: TypeAlias = int | Sequence[int]

_MAX_SHAPES_SHOWN = 6


class Shaped:
    """An argument whose dtype and shape an error message gives. Tensor is one."""

    __slots__ = ()
    shape: Shape
    dtype: DType


def _plainly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


run_with_out = _plainly  # `_core/outputs.py` puts its own in this place.


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Makes errors start with the op that the user called, and end with its tensors' shapes.

    So the code underneath says only what is wrong. As in PyTorch, a parameter such as `*size` may
    also be given by name.
    """
    name = function.__name__.removeprefix("__").removesuffix("__")
    takes_many = function.__code__.co_flags & inspect.CO_VARARGS
    run = _with_named_varargs(function) if takes_many else function
    code = inspect.unwrap(function).__code__  # `inspect.signature` would slow down the import.
    if "device" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        run = _with_idle_options(run)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            if kwargs and kwargs.get("out") is not None:
                result: R = run_with_out(run, args, kwargs)
                return result
            return run(*args, **kwargs)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            if isinstance(error, Error):
                raise
            reason = vars(error).setdefault("_reason", str(error))
            error.args = (f"{name}: {reason}{_shapes([*args, *kwargs.values()])}",)
            if isinstance(error, OverflowError):
                raise ValueError(*error.args) from None
            raise
        except AttributeError as error:
            given = any(error.obj is each for each in _flat([*args, *kwargs.values()]))
            if error.name != "_data" and (isinstance(error.obj, Shaped) or not given):
                raise
            kind = type(error.obj).__name__
            raise TypeError(f"{name}: expected a Tensor, not {kind}; see tt.tensor()") from None

    return sites.named(name, wrapper)


def _with_named_varargs(function: Callable[..., R]) -> Callable[..., R]:
    """Turns `reshape(x, shape=(2, 3))` into `reshape(x, (2, 3))`."""
    spec = inspect.getfullargspec(function)
    leading, varargs = spec.args, spec.varargs

    def run(*args: Any, **kwargs: Any) -> R:
        if varargs in kwargs:
            names = [*leading[len(args) :], varargs]
            if len(args) > len(leading) or not kwargs.keys() >= set(names):
                raise TypeError(f"give each of {', '.join([*leading, varargs])} once")
            args += tuple(map(kwargs.pop, names))
        return function(*args, **kwargs)

    return run


def _with_idle_options(function: Callable[..., R]) -> Callable[..., R]:
    """PyTorch's functions that make a tensor have these. They may be given, if they are off."""

    def run(*args: Any, requires_grad: bool = False, pin_memory: bool = False, **kwargs: Any) -> R:
        if requires_grad or pin_memory:
            raise ValueError(f"there is no autograd and no pinned memory here{missing.ADVICE}")
        return function(*args, **kwargs)

    return run


def _flat(args: list[Any]) -> list[Any]:
    return [x for arg in args for x in ([arg, *arg] if isinstance(arg, list | tuple) else [arg])]


def _shapes(args: list[Any]) -> str:
    flat = _flat(args)
    shown = [f"{x.dtype} {x.shape}" for x in flat if isinstance(x, Shaped)]
    if len(shown) > _MAX_SHAPES_SHOWN:
        shown[_MAX_SHAPES_SHOWN:] = ["..."]
    return f" [got {', '.join(shown)}]" if shown else ""


def as_int(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    return operator.index(value)


def as_float(value: Any, what: str) -> float:
    if not isinstance(value, float | int | numbers.Real):
        raise TypeError(f"{what} must be a real number, not {type(value).__name__}")
    return value if is_open_float(value) else float(value)


def as_bool(value: Any, what: str) -> bool:
    if value is True or value is False:
        return value
    if not isinstance(value, int) and getattr(value, "dtype", None) != dtypes.bool_:
        raise TypeError(f"{what} must be True or False, not {type(value).__name__}")
    return bool(value)


def as_ints(values: Any, what: str) -> Shape:
    """Takes `2`, `(2, 3)` or `((2, 3),)`, the last being what `*size` makes of a tuple."""
    if isinstance(values, tuple) and len(values) == 1:
        values = values[0]
    if isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) == 1:
        return tuple([as_int(value, what) for value in values])
    return (as_int(values, what),)


def as_dim(dim: Any, rank: int) -> int:
    """Counted from the front. As in PyTorch, rank 0 has a dim 0 and a dim -1."""
    number, count = as_int(dim, "dim"), max(rank, 1)
    if not -count <= number < count:
        raise IndexError(f"dim must be from {-count} to {count - 1}, not {number}")
    return number % count


def as_distinct_dims(dims: Size, rank: int) -> Shape:
    """Counted from the front, in the order given."""
    found = tuple([as_dim(dim, rank) for dim in as_ints(dims, "dim")])
    if len(set(found)) < len(found):
        raise ValueError(f"a dim is repeated in {dims}")
    return found


def as_dims(dims: Dims, rank: int) -> Shape:
    """The dims to reduce, in order. As in PyTorch, None and () both mean all of them."""
    found = () if dims is None else as_distinct_dims(dims, rank)
    return tuple(sorted(found)) if found and rank else tuple(range(rank))
