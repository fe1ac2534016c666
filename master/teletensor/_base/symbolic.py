"""Numbers that may change from one run of a trace to the next.

A `Symbol` has a value, and acts as that value does. Arithmetic on it is written to a `Tape`, to be
done again for each run. Whatever else learns something of the value leaves a guard there.
"""

from __future__ import annotations

import math
import operator
import secrets
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from teletensor_protocol.messages.programs import derived_seed

Real: TypeAlias = int | float
Draw: TypeAlias = Callable[[], int]

FLOATS = (float, np.float64)

# So many seeds are the very ones that the plain function would draw. The rest follow from one more,
# which keeps a run's message short.
_EXACT_DRAWS = 32


def exactly(value: object) -> Hashable:
    """A key under which 1, 1.0 and True differ, as 0.0 and -0.0 do, and NaN equals itself."""
    kind = type(value)
    return kind, (repr(value) if isinstance(value, float | complex | np.inexact) else value)


class _Formula(NamedTuple):
    place: int
    function: Callable[..., Any]
    operands: tuple[int, ...]


class Tape:
    """How all of a trace's numbers follow from the given ones. Each has a place in `values`."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.is_open = True
        self.draws_seeds = True  # Or makes them up.
        self.is_repeatable = True  # False if a seed was looked at.
        self.derived: dict[int, int] = {}  # For seeds that the worker can work out, which each is.
        self.seed_place: int | None = None  # Of the seed that those follow from.
        self._given = 0
        self._formulas: list[_Formula] = []
        self._guards: dict[int, Hashable] = {}
        self._draws: list[_Formula] = []  # And what is computed from them, after all guards.
        self._random: set[int] = set()
        self._known: dict[Hashable, int] = {}
        self._deriving: Draw | None = None
        self._drawn = 0

    @property
    def has_guards(self) -> bool:
        return bool(self._guards)

    @property
    def is_bare(self) -> bool:
        """Whether it has nothing to replay."""
        return len(self.values) == self._given and not self._guards

    def given(self, values: Sequence[Real]) -> list[Any]:
        self.values, self._given = list(values), len(values)
        return [Symbol(self, place) for place in range(len(values))]

    def draw(self, source: Draw) -> Any:
        """A seed, which each run draws anew."""
        if self._drawn >= _EXACT_DRAWS and self._deriving is None:
            self._deriving, self.seed_place = source, self._draw(source)
        if source != self._deriving:
            return Symbol(self, self._draw(source))
        assert self.seed_place is not None
        place = self.apply(derived_seed, Symbol(self, self.seed_place), len(self.derived))
        self.derived[place] = len(self.derived)
        return Symbol(self, place)

    def _draw(self, source: Draw) -> int:
        place = len(self.values)
        self.values.append(source() if self.draws_seeds else secrets.randbits(63))
        self._draws.append(_Formula(place, source, ()))
        self._random.add(place)
        self._drawn += 1
        return place

    def apply(self, function: Callable[..., Any], *operands: Any) -> int:
        """Returns the place of the result."""
        places = tuple(map(self._place, operands))
        if (place := self._known.get((function, places))) is None:
            self.values.append(function(*[self.values[each] for each in places]))
            place = self._known[function, places] = len(self.values) - 1
            is_random = not self._random.isdisjoint(places)
            (self._draws if is_random else self._formulas).append(_Formula(place, function, places))
            if is_random:
                self._random.add(place)
        return place

    def _place(self, operand: Any) -> int:
        if type(operand) is Symbol:
            if operand.tape is self:
                return operand.place
            operand = operand.pin()
        if (place := self._known.get(key := exactly(operand))) is None:
            place = self._known[key] = len(self.values)
            self.values.append(operand)
        return place

    def guard(self, place: int) -> Any:
        """The value there, which every run must now have too."""
        value = self.values[place]
        if self.is_open:
            self.is_repeatable &= place not in self._random
            self._guards[place] = exactly(value)
        return value

    def replay(self, given: Sequence[Real]) -> list[Any] | None:
        """All values but the seeds, or None if the function would have gone another way."""
        values = self.values.copy()
        values[: self._given] = given
        try:
            for place, function, operands in self._formulas:
                value = function(*[values[each] for each in operands])
                if type(value) is not type(values[place]):
                    return None
                values[place] = value
        except (ArithmeticError, ValueError, TypeError):
            return None
        for place, wanted in self._guards.items():
            if exactly(values[place]) != wanted:
                return None
        return values

    def draw_again(self, values: list[Any]) -> None:
        for place, function, operands in self._draws:
            values[place] = function(*[values[each] for each in operands])


class _Float64(np.float64):
    """A symbol as an op's scalar."""

    symbol: Symbol

    def item(self) -> Any:  # type: ignore[override]
        return self.symbol


class _Int64(np.int64):
    symbol: Symbol

    def item(self) -> Any:  # type: ignore[override]
        return self.symbol


class Symbol:
    """No subclass of float, whose value C code such as `math.exp` would read unnoticed."""

    __slots__ = ("place", "tape")

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape = tape
        self.place = place

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `isinstance`.
        return type(self.tape.values[self.place])

    @property
    def real(self) -> Symbol:
        return self

    def pin(self) -> Any:
        """The value. A run with another one traces again."""
        return self.tape.guard(self.place)

    def as_scalar(self) -> np.generic | None:
        """None if it is to be a constant."""
        value = self.tape.values[self.place]
        if not self.tape.is_open or (type(value) is int and not -(2**63) <= value < 2**63):
            return None
        scalar = _Int64(value) if type(value) is int else _Float64(value)
        scalar.symbol = self
        return scalar

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)  # Asking for what numbers lack tells nothing of the value.
        return getattr(self.pin(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pin(), dtype)

    # NumPy would take it for an array of float64, which widens the arrays that it meets.
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            return _computed(ufunc, *inputs)
        return getattr(ufunc, method)(*_all_settled(inputs), **_all_settled(options))

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        return function(*_all_settled(args), **_all_settled(options))

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__class__, (self.pin(),)


def _computed(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of numbers, of which at least one is a symbol."""
    tapes = [each.tape for each in operands if type(each) is Symbol and each.tape.is_open]
    if not tapes or any(type(each) not in (Symbol, int, bool, *FLOATS) for each in operands):
        if any(hasattr(each, "_data") for each in operands):
            return NotImplemented  # A tensor takes the symbol as it is.
        return function(*map(settled, operands))
    place = tapes[0].apply(function, *operands)
    is_real = type(tapes[0].values[place]) in (int, *FLOATS)
    return Symbol(tapes[0], place) if is_real else tapes[0].guard(place)


def is_open_float(value: object) -> TypeGuard[float]:
    """Whether it is a float of a trace under way, which `float()` would pin."""
    return type(value) is Symbol and value.tape.is_open and issubclass(value.__class__, float)


def settled(value: Any) -> Any:
    """`value`, with a symbol pinned."""
    return value.pin() if type(value) is Symbol else value


def _all_settled(value: Any) -> Any:
    if type(value) is dict:
        return {key: _all_settled(item) for key, item in value.items()}
    return type(value)(map(_all_settled, value)) if type(value) in (list, tuple) else settled(value)


def _add_operators() -> None:
    def add(name: str, method: Callable[..., Any]) -> None:
        setattr(Symbol, f"__{name}__", method)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        function = getattr(operator, name)
        add(name, lambda self, other, f=function: _computed(f, self, other))
        add(f"r{name}", lambda self, other, f=function: _computed(f, other, self))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs"):
        function = getattr(operator, name)
        add(name, lambda *operands, f=function: _computed(f, *operands))
    for name in ("and", "or", "xor", "lshift", "rshift"):
        function = getattr(operator, f"__{name}__")
        add(name, lambda self, other, f=function: f(self.pin(), settled(other)))
        add(f"r{name}", lambda self, other, f=function: f(other, self.pin()))
    for function in (bool, int, math.trunc, math.floor, math.ceil):  # These tell only their result.
        add(function.__name__, lambda self, f=function: settled(_computed(f, self)))
    pinning: tuple[Callable[..., Any], ...] = (float, complex, hash, repr, str, format, round)
    for function in (*pinning, divmod, operator.index, operator.invert):
        add(function.__name__, lambda *operands, f=function: f(*map(settled, operands)))
    add("rdivmod", lambda self, other: divmod(other, self.pin()))


_add_operators()
