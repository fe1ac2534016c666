"""Checks the rows and the keys of a change against a table's columns, before anything changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from teletensor._base import host
from teletensor._core.tensor import Tensor
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout

if TYPE_CHECKING:
    from teletensor._core.device import Device

Values: TypeAlias = "Tensor | HostArray"  # In the column's dtype.


class Columns:
    """A table's columns by key. A tensor that was published alone has its name as its key."""

    def __init__(self, call: str, name: str, layouts: Mapping[str | None, Layout]) -> None:
        self._call, self._name = call, name
        self._is_alone = None in layouts
        self.layouts = {name if key is None else key: each for key, each in layouts.items()}
        if not is_table(list(layouts.values())):
            shapes = {key: layout.shape for key, layout in self.layouts.items()}
            raise ValueError(
                f"{call}: {name!r} is no table, since its tensors do not share a leading "
                f"dimension: {_short(shapes)}"
            )

    def rows(self, devices: Sequence[Device], rows: object) -> list[Values]:
        """In the order of the columns."""
        call = self._call
        if self._is_alone and not isinstance(rows, Mapping):
            rows = {self._name: rows}
        if not isinstance(rows, Mapping):
            raise TypeError(
                f"{call}: rows must be a dict with the columns {_short(list(self.layouts))}, "
                f"not {type(rows).__name__}"
            )
        if missing := [key for key in self.layouts if key not in rows]:
            raise ValueError(f"{call}: the rows are missing the columns {_short(missing)}")
        if extra := [key for key in rows if key not in self.layouts]:
            raise ValueError(f"{call}: {self._name!r} has no columns {_short(extra)}")
        values = {key: self._values(devices, key, rows[key]) for key in self.layouts}
        lengths = {key: len(each) for key, each in values.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"{call}: the columns have unequal lengths: {_short(lengths)}")
        return list(values.values())

    def key_column(self, key: object) -> int:
        if not isinstance(key, str):
            raise TypeError(f"{self._call}: key must be a column's name, not {type(key).__name__}")
        if key not in self.layouts:
            raise ValueError(
                f"{self._call}: {self._name!r} has no column {key!r} to be the key; it has "
                f"{_short(list(self.layouts))}"
            )
        dtype, _, shape, _ = self.layouts[key]
        if dtype not in dtypes.INTEGER:
            raise TypeError(f"{self._call}: the key column {key!r} has {dtype}, not integers")
        if len(shape) != 1:
            raise ValueError(f"{self._call}: the key column {key!r} has shape {shape}, not (rows,)")
        return list(self.layouts).index(key)

    def keys(self, key: str, keys: object) -> HostArray:
        """One key, or any collection of them."""
        if isinstance(keys, Tensor):
            keys = keys.numpy()
        elif (
            isinstance(keys, Iterable) and not isinstance(keys, str) and not hasattr(keys, "dtype")
        ):
            keys = list(keys)
        if getattr(keys, "dtype", None) == dtypes.bool_:
            raise TypeError(f"{self._call}: expected the keys themselves, not a mask of bools")
        array = np.atleast_1d(self._array(key, keys))
        if array.ndim != 1:
            raise ValueError(f"{self._call}: the keys must be a vector, not of shape {array.shape}")
        rising = np.sort(array)
        if (repeated := rising[1:][rising[1:] == rising[:-1]]).size:
            raise ValueError(f"{self._call}: the key {repeated[0]} is repeated")
        return array

    def _values(self, devices: Sequence[Device], key: str, given: object) -> Values:
        dtype, _, shape, _ = self.layouts[key]
        values: Values
        if not isinstance(given, Tensor):
            values = self._array(key, given)
            values = values.reshape(0, *shape[1:]) if values.shape == (0,) else values
        elif given.is_sparse:
            raise TypeError(f"{self._call}: the rows of {key!r} are sparse; call to_dense() first")
        elif any(part.device not in devices for part in given._data.parts):
            raise ValueError(
                f"{self._call}: the rows of {key!r} are of another cluster; move them with .to()"
            )
        elif given.dtype == dtype or (dtype in dtypes.INEXACT and not given.is_complex()):
            values = given.to(dtype)
        else:
            values = self._array(key, given.numpy())
        if values.shape[1:] != shape[1:] or not values.shape:
            wanted = f"rows, {', '.join(map(str, shape[1:]))}".strip()
            raise ValueError(
                f"{self._call}: the rows of {key!r} must have shape ({wanted}), not {values.shape}"
            )
        return values

    def _array(self, key: str, given: object) -> HostArray:
        dtype, where = self.layouts[key].dtype, f"{self._call}: the column {key!r} has"
        is_exact = dtype not in dtypes.INEXACT
        try:
            is_mixed = isinstance(given, np.ndarray) and given.dtype == object
            if is_exact and (is_mixed or isinstance(given, list | tuple | int)):
                array = np.array(given, dtype=object)  # NumPy would round some mixtures of them.
            else:
                array, _ = host.as_array(given, None if hasattr(given, "dtype") else dtype)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{where} {dtype}, and {error}") from None
        if array.dtype.kind == "c" and dtype not in dtypes.COMPLEX:
            raise TypeError(f"{where} {dtype}, which cannot hold complex numbers")
        if is_exact and array.dtype != dtype:
            for value in _misfits(array, dtype):
                raise ValueError(f"{where} {dtype}, which cannot hold {value!r} exactly")
            return array.astype(dtype)
        return host.convert(array, dtype)


def is_table(layouts: Sequence[Layout]) -> bool:
    lengths = {layout.shape[:1] for layout in layouts}
    return len(lengths) == 1 and lengths != {()}


def _misfits(array: HostArray, dtype: DType) -> list[object]:
    """The first value that an integer or boolean dtype cannot hold, if there is one."""
    low, high = (0, 1) if dtype == dtypes.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.dtype == object:
        suspects = [each.item() if _is_number(each) else each for each in array.flat]
    elif array.size == 0:
        return []
    elif array.dtype.kind in "biu":
        suspects = [array.min().item(), array.max().item()]
    else:
        wide = array.astype(np.float64)
        suspects = [
            *wide[wide != np.trunc(wide)][:1].tolist(),
            wide.min().item(),
            wide.max().item(),
        ]
    # Python compares an int with a float exactly.
    return [
        each
        for each in suspects
        if not (isinstance(each, int | float) and low <= each <= high and each == int(each))
    ][:1]


def _is_number(value: object) -> bool:
    return isinstance(value, np.generic | np.ndarray) and value.ndim == 0


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
