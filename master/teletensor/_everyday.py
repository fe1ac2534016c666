"""The part of the top-level namespace that every program needs once it has a worker."""

# ruff: noqa: F403

from teletensor_protocol import startup as _startup

with _startup.collector_paused():
    from teletensor._core.tensor import Tensor as Tensor
    from teletensor._core.tensor import add_methods as _add_methods
    from teletensor._methods import Methods as _Methods
    from teletensor._ops.functions import *

_add_methods(_Methods)
