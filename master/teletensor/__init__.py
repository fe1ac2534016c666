"""Tensors that live on GPUs elsewhere, used as if they were local.

Everything public is in this namespace. Modules that start with an underscore are private.
"""

# ruff: noqa: F403

from teletensor_protocol import startup as _startup

_startup.exit_on_interrupt({"teletensor": 130})

with _startup.collector_paused():
    from typing import TYPE_CHECKING as _TYPE_CHECKING

    from teletensor._base.errors import AuthenticationError as AuthenticationError
    from teletensor._base.errors import ConnectError as ConnectError
    from teletensor._base.errors import DownloadWarning as DownloadWarning
    from teletensor._base.errors import Error as Error
    from teletensor._base.errors import OutOfMemoryError as OutOfMemoryError
    from teletensor._base.errors import ProtocolError as ProtocolError
    from teletensor._base.errors import RemoteError as RemoteError
    from teletensor._base.errors import VersionConflict as VersionConflict
    from teletensor._base.errors import WorkerLostError as WorkerLostError
    from teletensor._base.missing import deferring as _deferring
    from teletensor._cluster.cluster import Cluster as Cluster
    from teletensor._cluster.connect import connect as connect
    from teletensor._cluster.default import open_default as _open_default
    from teletensor._cluster.local import local as local
    from teletensor._core.attach import set_op_importer as _set_op_importer
    from teletensor._core.backing import Placement as Placement
    from teletensor._core.defaults import set_opener as _set_opener
    from teletensor._core.device import Device as Device
    from teletensor._core.fetch import fetch as fetch
    from teletensor._core.fetch import fetch_async as fetch_async
    from teletensor._sharded.joining import from_shards as from_shards
    from teletensor_protocol import imports as _imports

if _TYPE_CHECKING:
    from teletensor import array_api as array_api
    from teletensor import fft as fft
    from teletensor import linalg as linalg
    from teletensor import nn as nn
    from teletensor import special as special
    from teletensor._everyday import *
    from teletensor._later import *

__version__ = "0.2.0"

_set_opener(_open_default)
_set_op_importer(lambda: _imports.load("teletensor._everyday"))
_deferring(globals(), ("array_api", "fft", "linalg", "nn", "special"), ("_everyday", "_later"))
