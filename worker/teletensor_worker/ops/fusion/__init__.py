"""Turns the calls of a program into few kernels, by rules that name no op.

    sharing    calls that repeat another, and copies that change nothing, are dropped
    (lowering) each call that has a formula becomes loops
    inlining   a value is computed where it is read, if that moves fewer bytes
    grouping   loops that visit the same elements join, and pass values in registers
    crossing   sums down columns ride along with a kernel that goes over the same rows

Each takes time in proportion to the number of calls. A plain call is a program of one.
"""

from teletensor_worker.ops.fusion.program import fuse
from teletensor_worker.ops.fusion.single import launcher

__all__ = ["fuse", "launcher"]
