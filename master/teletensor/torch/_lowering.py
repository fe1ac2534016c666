"""Turns a rule and a call into the body of a program, with PyTorch's checks, dtypes and strides."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import teletensor as tt
from teletensor._core.device import Device
from teletensor.torch import _errors, _generators, _layouts, _private, _tensors
from teletensor.torch._layouts import Result
from teletensor.torch._private import Operator
from teletensor.torch._programs import Args, Body, Kwargs
from teletensor.torch._rules import Rule
from teletensor_protocol.layout import contiguous_strides

_META = torch.device("meta")
_MAX_NESTING = 3  # A decomposition may call its own op with simpler arguments, but not for ever.


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.ops: list[Operator] = []


_decomposing = _Decomposing()


def by_name(op: Operator, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The dispatcher leaves out arguments that have their default values."""
    parameters = _private.parameters(op)
    given = {each.name: value for each, value in zip(parameters, args, strict=False)}
    return {each.name: each.default for each in parameters} | given | dict(kwargs)


def _as_meta(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_META)
    if isinstance(value, torch.device):
        return _META
    return None if isinstance(value, torch.Generator) else value


def _expected(op: Operator, args: Args, kwargs: Kwargs, device: Device) -> Any:
    """What PyTorch gives for these arguments, or None if it cannot say. It raises for bad ones."""
    metas, keywords = tree_map(_as_meta, (list(args), dict(kwargs)))
    for at, (each, value) in enumerate(zip(_private.parameters(op), metas, strict=False)):
        if each.type == "Tensor" and isinstance(value, int | float | complex):
            beside = next(x for x in metas if isinstance(x, torch.Tensor))
            metas[at] = torch.empty((), dtype=torch.result_type(beside, value), device=_META)
    try:
        results = op(*metas, **keywords)
    except NotImplementedError:
        return None
    except AssertionError as error:  # Meta kernels written in Python refuse some arguments so.
        raise RuntimeError(f"{op.name()}: {error}") from None
    return tree_map_only(torch.Tensor, lambda x: Result.like(x, device), results)


def _for_lowering(value: object) -> object:
    if isinstance(value, torch.dtype):
        return _tensors.as_dtype(value)
    return _generators.draw_from(value) if isinstance(value, torch.Generator) else value


def _lower(op: Operator, rule: Rule, values: dict[str, Any], expected: object) -> Any:
    values = {name: _for_lowering(value) for name, value in values.items()}
    values["generator"] = values.get("generator") or _generators.default
    args, kwargs = rule.bind(op, values | {"result": expected, "results": expected})
    try:
        return rule.function(*args, **kwargs)
    except (ValueError, TypeError) as error:
        if isinstance(error, tt.Error):
            raise
        raise RuntimeError(f"{op.name()}: {error}") from error


def _decompose(op: Operator, rule: Rule, args: Args, kwargs: Kwargs) -> Any:
    if _decomposing.ops.count(op) >= _MAX_NESTING:
        raise _errors.missing(op.name())
    args, kwargs = tree_map_only(tt.Tensor, _tensors.wrap, (args, kwargs))
    if rule.function is not _private.decompositions.get(op):
        args, kwargs = rule.bind(op, by_name(op, args, kwargs))
    depth = len(_decomposing.ops)
    try:
        _decomposing.ops.append(op)
        results = rule.function(*args, **kwargs)
    finally:
        del _decomposing.ops[depth:]
    if results is NotImplemented:
        raise _errors.missing(op.name(), "for these arguments")
    return tree_map_only(torch.Tensor, _tensors.unwrap, results)


def _compute(op: Operator, rule: Rule, args: Args, kwargs: Kwargs, expected: object) -> Any:
    if rule.is_lowering:
        return _lower(op, rule, by_name(op, args, kwargs), expected)
    return _decompose(op, rule, args, kwargs)


def _conformed(value: Any, expected: Any, taken: set[object], lays_out: bool) -> Any:
    """Each result gets a storage that is not `taken` by an argument, or by another result."""
    if isinstance(value, list | tuple):
        wanted = expected or [None] * len(value)
        return [_conformed(*pair, taken, lays_out) for pair in zip(value, wanted, strict=True)]
    if not isinstance(value, tt.Tensor):
        return value
    dense = _tensors.backing(value)
    if expected is None or expected.shape != value.shape:
        dtype = value.dtype if expected is None else expected.dtype
        expected = Result(value.shape, dtype, contiguous_strides(value.shape), dense.device)
    if lays_out:
        expected = expected._replace(strides=_layouts.packed_strides(value.shape, value.stride()))
    result = _layouts.conform(value, expected, copy=dense.storage in taken)
    taken.add(_tensors.backing(result).storage)
    return result


def _refuse_writes_to_cpu(op: Operator, args: Args, kwargs: Kwargs) -> None:
    values = by_name(op, args, kwargs)
    written = tree_leaves(
        [values[each.name] for each in _private.parameters(op) if each.is_written]
    )
    if any(isinstance(each, torch.Tensor) and each.is_cpu for each in written):
        raise _errors.mixed_devices(_private.NAME, "cpu")


def _storages(values: Iterable[object]) -> set[object]:
    tensors = [each for each in tree_leaves(list(values)) if isinstance(each, tt.Tensor)]
    return {_tensors.backing(each).storage for each in tensors}


def prepare(op: Operator, rule: Rule, args: Args, kwargs: Kwargs, device: Device) -> Body:
    """For an op that has this rule of its own."""
    _refuse_writes_to_cpu(op, args, kwargs)
    returned = _private.returned_arguments(op)
    is_checked = returned and not (rule.reads or rule.unchecked)
    expected = _expected(op, args, kwargs, device) if is_checked else None

    def body(args: Args, kwargs: Kwargs) -> Any:
        value = _compute(op, rule, args, kwargs, expected)
        if any(returned):
            values = by_name(op, args, kwargs)
            value = [values[name] for name in returned if name]
        elif returned:
            value = _conformed(value, expected, _storages([*args, *kwargs.values()]), rule.lays_out)
            value = [value] if len(returned) == 1 else value
        return None if not returned else value[0] if len(returned) == 1 else tuple(value)

    return body


def check_fits(result: Result | torch.Tensor, target: torch.Tensor) -> None:
    dtype = _tensors.TORCH_DTYPES[result.dtype] if isinstance(result, Result) else result.dtype
    if not torch.can_cast(dtype, target.dtype):
        raise RuntimeError(
            f"result type {dtype} can't be cast to the desired output type {target.dtype}"
        )


def prepare_in_place(op: Operator, rule: Rule, args: Args, kwargs: Kwargs, device: Device) -> Body:
    """For the in-place form of `op`, which writes its result over its first argument."""
    if args[0].is_cpu:
        raise _errors.mixed_devices(_private.NAME, "cpu")
    if args[0].is_conj():
        raise _errors.missing(f"{op.name()} in place", "for a conjugated view")
    if (expected := _expected(op, args, kwargs, device)) is not None:
        check_fits(expected, args[0])
        if expected.shape != args[0].shape:
            raise RuntimeError(
                f"output with shape {list(args[0].shape)} doesn't match the broadcast shape "
                f"{list(expected.shape)}"
            )

    def body(args: Args, kwargs: Kwargs) -> Any:
        return _layouts.overwrite(args[0], _compute(op, rule, args, kwargs, expected))

    return body
