"""Frees the GIL in slow calls that would keep it, and so would stop all of the worker's threads."""

import ctypes
import os
import struct
import sys
from collections.abc import Mapping

# From elf.h.
_HEADER, _SEGMENT = struct.Struct("<16s2HI3QI6H"), struct.Struct("<2I6Q")
_SYMBOL, _ENTRY = struct.Struct("<I2BH2Q"), struct.Struct("<2Q")
_SHARED_OBJECT, _GLOBAL_FUNCTION, _ABSOLUTE, _READ_AND_WRITE = 3, 0x12, 0xFFF1, 6
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _NAMES, _SYMBOLS, _NAMES_BYTES, _SYMBOL_BYTES = 1, 4, 5, 6, 10, 11
_SEGMENTS, _ENTRIES = 3, 7
_LARGEST_PAGE = 1 << 16

_wrappers: list[object] = []  # A library that is loaded points to these for good.


def freeing(path: str, arguments: Mapping[str, int]) -> ctypes.CDLL:
    """A library like the one at `path`, in which some functions free their caller's GIL.

    It is for an extension that finds them with `dlsym`. `arguments` has how many each one takes.
    They must be integers or pointers, and it must return an int. Raises OSError except on Linux.
    """
    if sys.platform != "linux":
        raise OSError("only Linux can load a library from memory")
    library, addresses = ctypes.CDLL(path), {}
    for name, count in arguments.items():
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * count)
        _wrappers.append(wrapper := prototype(prototype((name, library))))
        addresses[name] = ctypes.cast(wrapper, ctypes.c_void_p).value or 0
    # It stays open, since the loader would take another file of the same number for this one.
    file = os.memfd_create("teletensor-symbols")
    os.write(file, _symbols_only(path, addresses))
    made = ctypes.CDLL(f"/proc/self/fd/{file}")
    if any(ctypes.cast(made[name], ctypes.c_void_p).value != at for name, at in addresses.items()):
        raise OSError("the loader does not keep absolute symbols in place")
    return made


def _symbols_only(path: str, addresses: Mapping[str, int]) -> bytes:
    """An ELF library with no code. It has these symbols, and depends on `path` for all others."""
    with open(path, "rb") as file:
        identity, _, machine, *_ = _HEADER.unpack(file.read(_HEADER.size))
    names, symbols = b"\0" + os.fsencode(path) + b"\0", bytes(_SYMBOL.size)
    for name, address in addresses.items():
        symbols += _SYMBOL.pack(len(names), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        names += name.encode() + b"\0"
    count = len(addresses) + 1
    one_chain = struct.pack(f"<{count + 3}I", 1, count, 1, 0, *range(2, count), 0)

    entries_at, entries_bytes = _HEADER.size + _SEGMENTS * _SEGMENT.size, _ENTRIES * _ENTRY.size
    symbols_at = entries_at + entries_bytes
    chain_at = symbols_at + len(symbols)
    names_at = chain_at + len(one_chain)
    entries = [
        *((_NEEDED, 1), (_HASH, chain_at), (_NAMES, names_at), (_NAMES_BYTES, len(names))),
        *((_SYMBOLS, symbols_at), (_SYMBOL_BYTES, _SYMBOL.size), (0, 0)),
    ]
    segments = [
        (_LOAD, 0, names_at + len(names), _LARGEST_PAGE),
        (_DYNAMIC, entries_at, entries_bytes, 8),
        (_STACK, 0, 0, 16),  # Without it, the loader would make stacks executable.
    ]
    sizes = _HEADER.size, _SEGMENT.size, _SEGMENTS, 0, 0, 0
    parts = [_HEADER.pack(identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, 0, *sizes)]
    for kind, at, nbytes, alignment in segments:
        parts.append(_SEGMENT.pack(kind, _READ_AND_WRITE, at, at, at, nbytes, nbytes, alignment))
    return b"".join([*parts, *(_ENTRY.pack(*each) for each in entries), symbols, one_chain, names])
