"""teletensor's exceptions, as programs written for PyTorch catch them."""

from __future__ import annotations

import functools

import torch

from teletensor._base import errors
from teletensor.torch._private import NAME, Kernel


class OutOfMemoryError(errors.OutOfMemoryError, torch.OutOfMemoryError):
    __module__ = "teletensor.torch"


def missing(name: str, detail: str = "") -> NotImplementedError:
    return NotImplementedError(
        f'{name} is not implemented on the "{NAME}" device{detail and " " + detail}. Nothing '
        "falls back to this machine by itself: to run it here, move its operands with .cpu()"
    )


def mixed_devices(first: object, second: object) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, "
        f"{first} and {second}!"
    )


def translating(kernel: Kernel) -> Kernel:
    @functools.wraps(kernel)
    def run(*args: object, **kwargs: object) -> object:
        try:
            return kernel(*args, **kwargs)
        except errors.OutOfMemoryError as error:
            raise OutOfMemoryError(*error.args) from None

    return run
