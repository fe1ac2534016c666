"""The formulas of the special functions, which need no SciPy.

Those that CUDA's library has run only on a CPU. The others are also traced into kernels, so they
never branch on a value: they compute each of their forms, and pick one with `where`.
"""

from teletensor_worker.ops.special import bessel, error, gamma

__all__ = ["bessel", "error", "gamma"]
