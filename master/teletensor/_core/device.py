"""One worker, as users and tensors see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from teletensor._client.worker import RemoteWorker
from teletensor._core import dense
from teletensor._core.backing import Backing, Placement
from teletensor_protocol import messages as m
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType
from teletensor_protocol.ops import Attrs, Op


class Memory(NamedTuple):
    """Bytes of tensors on a worker, over all of its clients."""

    allocated: int
    limit: int


class Device(RemoteWorker, Placement):
    """One worker of a cluster. Get it from `cluster.devices` or `x.device`."""

    @property
    def backend(self) -> str:
        """Either "cupy" or "numpy"."""
        return self._welcome.backend

    @property
    def hardware(self) -> str:
        """What the worker runs on, such as the name of its GPU."""
        return self._welcome.hardware

    def memory(self) -> Memory:
        """Asks the worker, once our earlier calls have run."""
        return Memory(*self._ask(self._link.live_session(), m.Memory(), m.Usage))

    def __repr__(self) -> str:
        return f"Device({self.address!r}, backend={self.backend!r})"

    def __reduce__(self) -> str:
        raise TypeError("a Device belongs to its connection and cannot be pickled")

    def __copy__(self) -> Device:
        return self

    def __deepcopy__(self, memo: object) -> Device:
        return self

    def _create(self, op: Op, scalars: Sequence[np.generic], attrs: Attrs) -> list[Backing]:
        return dense.run(self, op, scalars, attrs, None)

    def _upload(self, data: HostArray, dtype: DType) -> Backing:
        return dense.upload([(self, data)], dtype)[0]

    def _adopt(self, source: Backing) -> Backing:
        """Returns at once, except the first time between two workers, or if it must relay."""
        if isinstance(source, dense.Dense) and (way := self._exchange.way(source, self)):
            result = dense.blank(self, source.layout.shape, source.layout.dtype)
            self._exchange.fill(result, source, way)
            return result
        return dense.relay(self, source)
