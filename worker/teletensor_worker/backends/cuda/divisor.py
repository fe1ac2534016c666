"""The host's half of `divisor.cuh`, and the packing of structs that hold such divisors."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt


def divisor(value: int, bits: int) -> tuple[int, int, int]:
    """The fields of a `Divisor` of this width, for 0 < value < 2^(bits - 1).

    The reciprocal 2^(bits + shift) / value, rounded up, is one bit too long for a register. Its
    leading one is left out here, and the kernel makes up for it by adding the dividend.
    """
    shift = (value - 1).bit_length()
    return value, (1 << bits + shift) // value + 1 - (1 << bits), shift


def struct(fields: Sequence[int], bits: int, length: int = 0) -> npt.NDArray[np.void]:
    """A by-value kernel argument of integers of one width, filled up with zeros to `length`."""
    words = [field % (1 << bits) for field in fields] + [0] * (length - len(fields))
    # As plain bytes, since CuPy takes 7 µs a launch to read a dtype with fields.
    return np.array(words, f"u{bits // 8}").view(f"V{len(words) * bits // 8}")
