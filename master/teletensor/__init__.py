"""Tensors that live on GPUs elsewhere, used as if they were local.

Everything public is in this namespace. Modules that start with an underscore are private.
"""

# ruff: noqa: F403

# Tensor's methods are the ops, and the ops return Tensors. That cycle must be entered here.
from teletensor._tensor import Tensor as Tensor

# isort: split
from teletensor import fft as fft
from teletensor import linalg as linalg
from teletensor._backing import Placement as Placement
from teletensor._cluster import Cluster as Cluster
from teletensor._connect import connect as connect
from teletensor._dask import on_dask as on_dask
from teletensor._device import Device as Device
from teletensor._errors import AuthenticationError as AuthenticationError
from teletensor._errors import ConnectError as ConnectError
from teletensor._errors import Error as Error
from teletensor._errors import OutOfMemoryError as OutOfMemoryError
from teletensor._errors import ProtocolError as ProtocolError
from teletensor._errors import RemoteError as RemoteError
from teletensor._errors import WorkerLostError as WorkerLostError
from teletensor._fetch import fetch as fetch
from teletensor._fetch import fetch_async as fetch_async
from teletensor._files.api import load as load
from teletensor._files.api import save as save
from teletensor._local import local as local
from teletensor._ops.arithmetic import *
from teletensor._ops.comparison import *
from teletensor._ops.creation import *
from teletensor._ops.indexing import *
from teletensor._ops.lapack import *
from teletensor._ops.linalg import *
from teletensor._ops.memory import *
from teletensor._ops.neighbours import *
from teletensor._ops.order import *
from teletensor._ops.pooling import *
from teletensor._ops.random import *
from teletensor._ops.reduction import *
from teletensor._ops.scan import *
from teletensor._ops.scatter import *
from teletensor._ops.shaping import *
from teletensor._ops.sparse import *
from teletensor._ops.statistics import *
from teletensor._ops.subscript import *
from teletensor._ops.unary import *
from teletensor._ops.views import *
from teletensor._published import Published as Published
from teletensor._sharded.joining import from_shards as from_shards
from teletensor._types import *

# isort: split
# It is spelt with all of the above.
from teletensor import array_api as array_api

__version__ = "0.1.0"
