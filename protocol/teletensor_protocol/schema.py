"""Turns a type annotation into a function that checks and types a value fresh from msgpack."""

import functools
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np

from teletensor_protocol import dtypes

Parser: TypeAlias = Callable[[Any], Any]


class MalformedError(ValueError):
    """A peer sent something that is not in the protocol."""


# A peer's value is quoted in logs and in answers, so it must come out short and on one line.
_QUOTER = reprlib.Repr()
_QUOTER.maxlevel = 2


def refuse(value: object, expected: str) -> NoReturn:
    raise MalformedError(f"expected {expected}, not {_QUOTER.repr(value)[:200]}")


def tag(message_type: type) -> str:
    return message_type.__name__.lower()


def _is_record(annotation: object) -> bool:
    return hasattr(annotation, "_fields")


def is_tagged(annotation: object) -> bool:
    """A union of records is told apart by a name in front of the fields."""
    members = typing.get_args(annotation)
    return isinstance(annotation, types.UnionType) and all(map(_is_record, members))


@functools.cache
def parser(annotation: object) -> Parser:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is float:
        return lambda value: float(value) if type(value) in (int, float) else refuse(value, "float")
    if annotation in (int, bool, str, bytes, types.NoneType):
        return _exactly(annotation)
    if origin is dict:
        return _exactly(dict)
    if origin is np.dtype:
        return _dtype
    if origin is Literal:
        return lambda value: value if value in args else refuse(value, f"one of {args}")
    if origin is tuple:
        return _sequence(args[0]) if args[-1] is Ellipsis else _fixed(args)
    if _is_record(annotation):
        return _record(annotation, 0)
    if is_tagged(annotation):
        return _tagged(args)
    if origin in (types.UnionType, typing.Union):
        return _first_of(args)
    raise TypeError(f"{annotation} has no form on the wire")


def _exactly(kind: type) -> Parser:
    return lambda value: value if type(value) is kind else refuse(value, kind.__name__)


def _dtype(value: object) -> dtypes.DType:
    if type(value) is not str or value not in dtypes.BY_NAME:
        refuse(value, "the name of a dtype")
    return dtypes.BY_NAME[value]


def _sequence(item: object) -> Parser:
    parse = parser(item)
    plain = set(typing.get_args(item) or [item]) & {int, str, bytes}

    def sequence(value: object) -> tuple[object, ...]:
        if type(value) is not tuple:
            refuse(value, "an array")
        return value if plain.issuperset(map(type, value)) else tuple(map(parse, value))

    return sequence


def _fixed(items: tuple[object, ...]) -> Parser:
    parsers = [parser(item) for item in items]

    def fixed(value: object) -> tuple[object, ...]:
        if type(value) is not tuple or len(value) != len(parsers):
            refuse(value, f"an array of {len(parsers)}")
        return tuple([parse(item) for parse, item in zip(parsers, value, strict=True)])

    return fixed


def _record(record: Any, skip: int) -> Parser:
    """Extra fields are ignored and those with defaults may be missing, so fields can be added."""
    kinds = list(typing.get_type_hints(record).values())
    fields = [(skip + at, kind, parser(kind)) for at, kind in enumerate(kinds)]
    length = skip + len(fields)
    defaults = tuple(record._field_defaults.values())

    def parse_record(value: Any) -> Any:
        if type(value) is not tuple or len(value) < length:
            if type(value) is not tuple or len(value) < length - len(defaults):
                refuse(value, f"{tag(record)}({', '.join(record._fields)})")
            value += defaults[len(value) - length :]
        items = [value[i] if type(value[i]) is kind else f(value[i]) for i, kind, f in fields]
        return tuple.__new__(record, items)

    return parse_record


def _tagged(records: tuple[Any, ...]) -> Parser:
    by_tag = {tag(record): record for record in records}
    parser_of = functools.cache(lambda name: _record(by_tag[name], 1))  # Few are ever needed.

    def tagged(value: Any) -> Any:
        try:
            parse = parser_of(value[0])
        except (LookupError, TypeError):
            refuse(value, f"one of {', '.join(by_tag)}")
        return parse(value)

    return tagged


def _first_of(choices: tuple[object, ...]) -> Parser:
    parsers = [parser(choice) for choice in choices]

    def first_of(value: object) -> object:
        problems = []
        for parse in parsers:
            try:
                return parse(value)
            except MalformedError as error:
                problems.append(str(error))
        raise MalformedError(", or ".join(problems))

    return first_of
