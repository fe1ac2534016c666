"""How a kernel is named: its source file and one instantiation of a template in it."""

from typing import Any, NamedTuple

import numpy as np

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
}


class Kernel(NamedTuple):
    source: str  # a file in kernels/, such as "topk.cu"
    entry: str  # a C++ name, such as "select_rows<float, i32>"


def c_type(dtype: np.dtype[Any]) -> str:
    """The name that `common.cuh` gives to a real dtype."""
    return _C_TYPES[dtype.name]
