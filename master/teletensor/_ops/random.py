"""Random tensors. Each call draws its own seed here, so no two calls or workers share a stream."""

from __future__ import annotations

import os
import random
from typing import TYPE_CHECKING, Self

from numpy.typing import DTypeLike

from teletensor._args import Size, as_int, public
from teletensor._backing import Placement
from teletensor._dispatch import call
from teletensor._ops.creation import new
from teletensor_protocol.ops import creation

if TYPE_CHECKING:
    from teletensor._tensor import Tensor

__all__ = ["Generator", "manual_seed", "rand", "randn"]


class Generator:
    """A source of random tensors. With the same seed, calls and backend, the results repeat."""

    def __init__(self) -> None:
        self._seeded = False
        self._seeds = random.Random()

    def manual_seed(self, seed: int) -> Self:
        self._seeds.seed(as_int(seed, "the seed") % 2**64)
        self._seeded = True
        return self


_default = Generator()


def _reseed_after_fork() -> None:
    if not _default._seeded:
        _default._seeds.seed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed_after_fork)


def next_seed(generator: Generator | None) -> int:
    if not isinstance(generator, Generator | None):
        raise TypeError(f"generator must be a tt.Generator, not {type(generator).__name__}")
    return (generator or _default)._seeds.getrandbits(63)


def manual_seed(seed: int) -> Generator:
    """Seeds the default generator, and returns it."""
    return _default.manual_seed(seed)


@public
def rand(
    *size: Size,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Draws uniformly from [0, 1)."""
    return call(creation.rand, [next_seed(generator)], new(size, dtype), device=device)[0]


@public
def randn(
    *size: Size,
    generator: Generator | None = None,
    dtype: DTypeLike | None = None,
    device: Placement | None = None,
) -> Tensor:
    """Draws from the standard normal distribution."""
    return call(creation.randn, [next_seed(generator)], new(size, dtype), device=device)[0]


class Methods:
    __slots__ = ()
