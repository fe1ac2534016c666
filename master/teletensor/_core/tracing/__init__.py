"""Turns a Python function over tensors into programs, which can then run without it."""

from teletensor._core.tracing.tracer import trace
from teletensor._core.tracing.traces import Result, Trace

__all__ = ["Result", "Trace", "trace"]
