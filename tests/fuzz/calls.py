"""Finds calls that an op's rule accepts, from the rule's signature alone. A new row needs nothing.

Guessing rarely satisfies a rule with many conditions. But each refusal that is worded in a new way
shows that a guess has passed one more of them, so the search goes on from there.
"""

import functools
import inspect
import random
import re
from typing import NamedTuple

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.ops import Spec
from tests.fuzz.values import EDGES, value_of

SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 5]
LIKELY = [dtypes.float32, dtypes.float64, dtypes.int64, dtypes.bool_]
SPATIAL = {"sizes", "kernel", "stride", "padding", "dilation"}  # For the dims after the channels.


class Guess(NamedTuple):
    specs: tuple
    attrs: dict


@functools.cache
def _parameters(op):
    """The annotations of the attributes, the numbers of operands, and the words worth trying."""
    parameters = inspect.signature(op.rule).parameters.values()
    annotations = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    least = sum(p.default is p.empty and p.kind is not p.VAR_POSITIONAL for p in positional)
    most = len(positional) + 3 * any(p.kind is p.VAR_POSITIONAL for p in positional)
    constants = op.rule.__code__.co_consts if inspect.isfunction(op.rule) else ()
    flat = [word for each in constants for word in (each if type(each) is tuple else [each])]
    words = [word for word in flat if isinstance(word, str) and word.isidentifier()]
    return annotations, range(least, most + 1), words or [""]


def _shape(rng):
    return tuple(rng.choices(SIZES, k=rng.choice([0, 1, 1, 2, 2, 3, 4])))


def _dtype(rng):
    return rng.choice(rng.choice([LIKELY, dtypes.ALL]))


def _attribute(op, name, shape, rng):
    annotations, _, words = _parameters(op)
    if annotations[name] == tuple[int, ...] and name in SPATIAL and rng.random() < 0.8:
        return rng.choice([shape[2:], (rng.randrange(3),) * len(shape[2:])])
    if annotations[name] == tuple[int, ...] and rng.random() < 0.6:
        return rng.choice([shape, tuple(dim for dim in range(len(shape)) if rng.random() < 0.5)])
    if annotations[name] == tuple[int, int] and rng.random() < 0.6:
        return (rng.randrange(3),) * 2
    return value_of(annotations[name], rng, words)


def _fresh(op, rng):
    annotations, counts, _ = _parameters(op)
    shape, dtype = _shape(rng), _dtype(rng)
    specs = tuple(
        Spec((), dtype, True) if at in op.scalars and rng.random() < 0.3 else Spec(shape, dtype)
        for at in range(rng.choice(counts))
    )
    return Guess(specs, {name: _attribute(op, name, shape, rng) for name in annotations})


def _replaced(value, old, new):
    """Changes a size or a dtype wherever it appears, which keeps operands in agreement."""
    if isinstance(value, tuple):
        return tuple(_replaced(item, old, new) for item in value)
    return new if type(value) is type(old) and value == old else value


def _everywhere(guess, old, new):
    specs = tuple(Spec(*_replaced(spec, old, new)) for spec in guess.specs)
    return Guess(specs, {name: _replaced(each, old, new) for name, each in guess.attrs.items()})


def _changed(op, guess, rng):
    specs, attrs = guess
    shape = rng.choice(specs).shape if specs else _shape(rng)
    move = rng.random()
    if move < 0.4 and attrs:
        name = rng.choice(list(attrs))
        return Guess(specs, attrs | {name: _attribute(op, name, shape, rng)})
    if move > 0.95 or not specs:
        return _fresh(op, rng)
    at = rng.randrange(len(specs))
    spec = specs[at]
    if move > 0.85:
        return _everywhere(guess, spec.dtype, _dtype(rng))
    if move > 0.75 and shape:
        return _everywhere(guess, rng.choice(shape), rng.choice([*SIZES, 9, 40]))
    shapes = [_shape(rng), shape, shape[1:], shape[:-1], (*shape, 1), (*shape[:-1], 1)]
    options = [
        spec._replace(dtype=_dtype(rng)),
        Spec(rng.choice(shapes), spec.dtype),
        Spec((), _dtype(rng), at in op.scalars),
    ]
    return Guess((*specs[:at], rng.choices(options, [3, 3, 1])[0], *specs[at + 1 :]), attrs)


def _objection(op, guess):
    """How the rule refuses, without the particulars, or None. The worker will judge any error."""
    try:
        op.infer(*guess)
    except Exception as error:
        return re.sub(r"\(.*?\)|-?\d+|not .*", "", str(error))
    return None


def _roomier(op, guess):
    """Sizes of 0 and 1 satisfy many rules, but leave little for an index to point at."""
    for size in (0, 1):
        if _objection(op, wider := _everywhere(guess, size, 3)) is None:
            guess = wider
    return guess


@functools.cache
def first_accepted(op):
    rng = random.Random(op.name)
    for _ in range(50):
        furthest = {}
        for _ in range(400):
            recent = list(furthest.values())[-rng.choice([1, 1, 3]) :]
            guess = _changed(op, rng.choice(recent), rng) if recent else _fresh(op, rng)
            if (objection := _objection(op, guess)) is None:
                return _roomier(op, guess)
            furthest[objection] = guess
    raise AssertionError(f"found no call that the rule of {op.name} accepts")


def accepted(op, rng):
    """A random walk among the calls that the rule accepts."""
    guess = _fresh(op, rng)
    if _objection(op, guess) is not None:
        guess = first_accepted(op)
    for _ in range(rng.choice([1, 4, 10])):
        step = _changed(op, guess, rng)
        if _objection(op, step) is None:
            guess = step
    return guess


def inflated(guess, rng):
    """With one size made huge. Strides of 0, or another size of 0, let a tiny storage hold it."""
    sizes = [size for spec in guess.specs for size in spec.shape]
    return _everywhere(guess, rng.choice(sizes or [1]), abs(rng.choice(EDGES)) % 2**63)


def contents(dtype, flavour, count, rng):
    """Valid indices, small numbers, extremes, or any bits at all."""
    generator = np.random.default_rng(rng.getrandbits(32))
    if flavour == 0:
        return generator.integers(0, 2, count).astype(dtype)
    if flavour == 1:
        return (generator.standard_normal(count) * 3).astype(dtype)
    if flavour == 2:
        extremes = [0, 1, -1, 2**31, -(2**63), 1e10, 1e300, np.inf, -np.inf, np.nan]
        return generator.choice(extremes, count).astype(dtype)
    return np.frombuffer(generator.bytes(count * dtype.itemsize), dtype)
