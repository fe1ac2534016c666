"""Random values that fit an annotation, and random damage to values and to bytes."""

import math
import types
import typing

import msgpack
import numpy as np

from teletensor_protocol import dtypes, limits
from teletensor_protocol.schema import is_tagged, tag

EDGES = [
    sign * 2**bits + step for bits in (7, 15, 31, 32, 62) for sign in (1, -1) for step in (0, -1)
]
EDGES += [2**63 - 1, -(2**63), 2**63, 2**64 - 1, 1000, 30_000, 10**6]
FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, 3.5, 1e-320, 1e308, -1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", "float32", "object", "sum", "a\nERROR b", "\x1b[2J\r\u2028", "%s%n{0}", "\0" * 5000]


def value_of(annotation, rng, words=TEXTS):
    """In the form that it has on the wire, except that dtypes stay dtypes."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        items = args[:1] * rng.randrange(4) if args[-1] is Ellipsis else args
        return tuple(value_of(item, rng, words) for item in items)
    if origin in (types.UnionType, typing.Union):
        chosen = rng.choice(args)
        value = value_of(chosen, rng, words)
        return (tag(chosen), *value) if is_tagged(annotation) else value
    if hasattr(annotation, "_fields"):
        return tuple(value_of(each, rng, words) for each in annotation.__annotations__.values())
    if annotation is bytes:
        return rng.randbytes(rng.choice([0, 1, 4, 8, 16]))
    choices = {
        int: [0, 0, 0, 1, 1, 1, 2, 2, 3, 4, -1],
        bool: [False, True],
        float: FLOATS,
        str: words,
        types.NoneType: [None],
        np.dtype: dtypes.ALL,
        typing.Literal: args,
        dict: [{}, {"dim": 0}],
    }
    return rng.choice(choices[origin or annotation])


def junk(rng):
    kind = rng.randrange(12)
    if kind == 0:  # Small to build, since the levels are shared, and large to quote.
        value = rng.choice([b"\xff" * 9, "x", 0])
        width, depth = rng.choice([(6, 3), (6, 3), (6, 6), (1, 400)])
        for _ in range(depth):
            value = (value,) * width
        return value
    if kind == 1:
        return (rng.choice([0, 1, 2**62]),) * rng.choice([33, 33, 1025, limits.MAX_LIST_LENGTH + 1])
    if kind == 2:
        return bytes(rng.choice([15, 256, 256, limits.MAX_HEADER_BYTES - rng.randrange(100)]))
    others = [None, True, (), {}, {"a": ()}, {1: 2}, msgpack.ExtType(1, b""), msgpack.Timestamp(1)]
    return rng.choice(rng.choice([EDGES, FLOATS, TEXTS, others]))


def damaged(value, rng):
    """A copy with one change, at any depth. Most changes keep the type, and so get further."""
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        return value | {key: damaged(value[key], rng)}
    if isinstance(value, tuple) and value and rng.random() < 0.97:
        # Longer items hold more fields, so they are chosen more often.
        weights = [1 + 2 * len(item) if isinstance(item, tuple | dict) else 1 for item in value]
        (at,) = rng.choices(range(len(value)), weights)
        kept = rng.choice([(), (value[at],) * 2]) if rng.random() < 0.05 else None
        return (
            *value[:at],
            *((damaged(value[at], rng),) if kept is None else kept),
            *value[at + 1 :],
        )
    if rng.random() < 0.15:
        return junk(rng)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        changed = rng.choice([value + 1, value - 1, -value, 0, rng.randrange(8), rng.choice(EDGES)])
        return max(-(2**63), min(changed, 2**64 - 1))
    if isinstance(value, np.dtype):
        return rng.choice(dtypes.ALL)
    if isinstance(value, bytes):
        return garbled(value, rng)
    return rng.choice(FLOATS if isinstance(value, float) else TEXTS)


def garbled(data, rng):
    at = rng.randrange(len(data) + 1)
    # The second and third are msgpack's marks for long arrays, maps, bytes and text.
    new = rng.choice(
        [rng.randbytes(1), b"\xdc\xff\xff", rng.choice([b"\xdf", b"\xc6", b"\xdb"]), b""]
    )
    return data[:at] + new + rng.choice([data[at + len(new) :], data[at + 1 :], data[at:], b""])
