"""The part of the top-level namespace that is imported on first use, for a quicker start."""

# ruff: noqa: F403

from teletensor._cluster.dask import on_dask as on_dask
from teletensor._compile import CompiledFunction as CompiledFunction
from teletensor._compile import compile as compile
from teletensor._files.api import load as load
from teletensor._files.api import save as save
from teletensor._published import Published as Published
from teletensor.nn._top_level import *
