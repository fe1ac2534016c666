"""The inspection API. Every worker has every dtype, so `device` never changes an answer."""

from teletensor._core import defaults
from teletensor._core.backing import Placement
from teletensor._core.device import Device
from teletensor.array_api._data_types import Kinds, isdtype
from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_protocol.limits import MAX_RANK


class Info:
    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return self.devices()[0]

    def devices(self) -> tuple[Device, ...]:
        """The workers of the default cluster, which this starts if none is open."""
        return tuple(defaults.default_cluster().devices)

    def default_dtypes(self, *, device: Placement | None = None) -> dict[str, DType]:
        return {
            "real floating": dtypes.float32,
            "complex floating": dtypes.complex64,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(
        self, *, device: Placement | None = None, kind: Kinds | None = None
    ) -> dict[str, DType]:
        """Those that the standard names, which the half-precision ones are not."""
        named = {name: dtype for name, dtype in dtypes.BY_NAME.items() if dtype not in dtypes.HALF}
        return {name: each for name, each in named.items() if kind is None or isdtype(each, kind)}


def __array_namespace_info__() -> Info:
    """What this namespace can do, and on which devices and dtypes."""
    return Info()
