"""Host arrays into and out of DLPack capsules.

NumPy does the work, and owns the memory. It has no bfloat16, so such data passes through it as
uint16, and the type code is changed in the capsule's struct, which is the consumer's to read.
"""

import ctypes
from typing import Any

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray

CPU = (1, 0)  # kDLCPU, and its only device.

_UINT, _BFLOAT = 1, 4
_IS_COPIED = 1 << 1

# Prototypes of our own, since those on `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Head(ctypes.Structure):
    """A DLTensor, as far as its dtype. A capsule from before DLPack 1.0 starts with one."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned, of major version 1."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("head", _Head),
    )


def _structs(capsule: object) -> tuple[_Head, _Versioned | None]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Head.from_address(address), None
    if name != b"dltensor_versioned" or _Versioned.from_address(address).version[0] != 1:
        raise BufferError("expected an unused capsule, of DLPack 1 or earlier")
    versioned = _Versioned.from_address(address)
    return versioned.head, versioned


def export(copy: HostArray, max_version: tuple[int, int] | None) -> object:
    """A capsule that takes over an array which nobody else holds."""
    disguised = copy.dtype == dtypes.bfloat16
    capsule = (copy.view(np.uint16) if disguised else copy).__dlpack__(max_version=max_version)
    head, versioned = _structs(capsule)
    if disguised:
        head.code = _BFLOAT
    if versioned:
        versioned.flags |= _IS_COPIED
    return capsule


class _Producer:
    """Hands NumPy a capsule that was made already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> Any:
        return self._capsule


def as_array(producer: Any) -> HostArray:
    """A view of another library's array, or the copy that it makes here if it is on a GPU."""
    if hasattr(producer, "resolve_neg"):  # A capsule has no place for PyTorch's lazy signs.
        producer = producer.detach().resolve_conj().resolve_neg()
    elsewhere = {} if producer.__dlpack_device__()[0] == CPU[0] else {"dl_device": CPU}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **elsewhere)
    except TypeError:  # It is older than those arguments.
        capsule = producer.__dlpack__()
    head, _ = _structs(capsule)
    if (head.code, head.bits) != (_BFLOAT, 16):
        return np.from_dlpack(_Producer(capsule))
    head.code = _UINT
    array = np.from_dlpack(_Producer(capsule))
    head.code = _BFLOAT  # The producer may look at it when it frees the memory.
    return array.view(dtypes.bfloat16)
