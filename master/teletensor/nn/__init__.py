"""The layers of neural networks, as functions. There are no modules here, and no autograd."""

from teletensor.nn import functional, grad

__all__ = ["functional", "grad"]
