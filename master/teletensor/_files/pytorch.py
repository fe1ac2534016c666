"""PyTorch's own files. They are pickles, so only the master loads them, and only the weights."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping

import numpy as np

from teletensor._base import host
from teletensor_protocol.formats import common
from teletensor_protocol.formats.common import Container, FormatError, NotNumericError, Tiles

_LIBRARY = common.Library("a .pt file", "torch", "torch")


class PyTorchFile(Container):
    """Nested dicts and lists give names with dots, as modules do."""

    def __init__(self, path: str) -> None:
        self._torch = _LIBRARY.load()
        options = {"map_location": "cpu", "mmap": zipfile.is_zipfile(path)}
        with common.parsing("it is truncated, or not from torch.save"):
            try:
                entries = list(_flattened(self._torch.load(path, weights_only=True, **options)))
            except pickle.UnpicklingError:
                raise FormatError(
                    "it is damaged, or holds objects other than tensors and plain containers, and "
                    "those are never unpickled; save the state_dict()"
                ) from None
        self._entries = dict(entries)
        if len(self._entries) < len(entries):
            raise FormatError("two of its entries would have the same name")
        self.names = list(self._entries)

    def locate(self, name: str) -> Tiles:
        value = self._entries[name]
        if not isinstance(value, self._torch.Tensor):
            raise NotNumericError(f"it is {type(value).__name__}, not a tensor")
        with common.parsing(f"it is a {value.dtype} tensor that cannot be loaded"):
            array, dtype = host.as_array(value.detach(), None)
        return Tiles(dtype, array.shape, (), lambda block: np.asarray(array[block]))


def _flattened(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(value, Mapping | list | tuple):
        yield name, value
        return
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _flattened(inner, f"{name}.{key}" if name else str(key))
