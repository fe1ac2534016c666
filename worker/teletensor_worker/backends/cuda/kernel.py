"""How a kernel is named, by its source and one function in it, and how its arguments are given."""

from typing import Any, NamedTuple, Protocol

from teletensor_protocol.dtypes import NAMES, DType

VECTOR_BYTES = 16  # The widest load or store.

_C_TYPES = {
    "bool": "bool",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "float",
    "float64": "double",
    "complex64": "c64",
    "complex128": "c128",
}


class Kernel(NamedTuple):
    source: str  # a file in kernels/, such as "topk.cu"
    entry: str  # a C++ name, such as "select_rows<float, i32>"
    text: str = ""  # generated source, for which `source` is only a label


class Launch(Protocol):
    """Kernels that are prepared, and want only this call's addresses and numbers.

    How many there are of each depends on the op, so a type checker cannot count them.
    """

    def __call__(self, *addresses_and_numbers: Any, **never: Any) -> None: ...


class Late(NamedTuple):
    """Stands for an argument of a prepared launch that each call supplies."""

    code: str  # its format in the `struct` module, such as "f" for a float or "q" for an i64


ADDRESS = Late("Q")
WATCH = Late("32s")  # The `Watch` of watch.cuh. Pass `gpu.watch`.
NO_WATCH = bytes(32)


def c_type(dtype: DType) -> str:
    """The name that `common.cuh` gives to a real dtype, or `complex.cuh` to a complex one."""
    return _C_TYPES[NAMES[dtype]]


def word_type(nbytes: int) -> str:
    """A C++ type that moves so many bytes as one."""
    return "Vector<u32, 4>" if nbytes == VECTOR_BYTES else f"u{8 * nbytes}"
