"""The layers of neural networks, as functions. There are no modules here, and no autograd."""

from teletensor._base.missing import refusing_others
from teletensor.nn import functional, grad

__all__ = ["functional", "grad"]

refusing_others(globals())
del refusing_others
