"""The Python Array API standard's spelling of our ops, on the same `Tensor`.

This is what `Tensor.__array_namespace__()` returns, so libraries that are written against the
standard run on the workers unchanged. Most modules here are one chapter of it.
"""

# ruff: noqa: F403

from teletensor.array_api import fft as fft
from teletensor.array_api import lib as lib
from teletensor.array_api import linalg as linalg
from teletensor.array_api._constants import *
from teletensor.array_api._creation import *
from teletensor.array_api._data_types import *
from teletensor.array_api._elementwise import *
from teletensor.array_api._indexing import *
from teletensor.array_api._inspection import __array_namespace_info__ as __array_namespace_info__
from teletensor.array_api._linear_algebra import *
from teletensor.array_api._manipulation import *
from teletensor.array_api._missing import *
from teletensor.array_api._quantiles import *
from teletensor.array_api._searching import *
from teletensor.array_api._sets import *
from teletensor.array_api._sorting import *
from teletensor.array_api._statistical import *
from teletensor.array_api._utility import *
from teletensor.array_api._windows import *

__array_api_version__ = "2025.12"
