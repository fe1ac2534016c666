"""Checks, compiles and runs programs. In order: definition, values, placement, schedule, replay."""

from teletensor_worker.executor.programs.compiler import Compiler
from teletensor_worker.executor.programs.service import Programs

__all__ = ["Compiler", "Programs"]
