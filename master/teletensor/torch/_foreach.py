"""The `_foreach_` ops, which optimizers are made of: one program for all the tensors of a list."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

import teletensor as tt
from teletensor._core.device import Device
from teletensor.torch import _lowering, _private, _programs
from teletensor.torch._private import Kernel, Operator
from teletensor.torch._programs import Args, Body, Kwargs, Prepare


class SingleTensorOp(NamedTuple):
    """An op on one tensor."""

    prepare: Prepare
    numbers: tuple[str, ...]


def kernel_for(form: Operator, singles: Mapping[Operator, SingleTensorOp]) -> Kernel | None:
    """None leaves it to PyTorch, which makes one call for each tensor."""
    own = _private.parameters(form)
    if any(each.is_out or (each.name, each.type) == ("scalars", "Tensor") for each in own):
        return None
    wanted = [each.type.removeprefix("List[").removesuffix("]") for each in own]
    packet = _private.name_of(form).partition(".")[0].removeprefix("_foreach_")
    for op in _private.overloads(packet):
        if op in singles and [each.type for each in _private.parameters(op)][: len(own)] == wanted:
            return _kernel(form, op, singles[op])
    return None


def _calls(form: Operator, op: Operator, args: Args, kwargs: Kwargs) -> list[tuple[Args, Kwargs]]:
    """The arguments of `op` for each place in the lists."""
    values = _lowering.by_name(form, args, kwargs).values()
    lengths = {len(value) for value in values if isinstance(value, list)}
    if len(lengths) > 1:
        raise RuntimeError(f"{form.name()}: the lists must have the same length")
    columns = [value if isinstance(value, list) else [value] * max(lengths) for value in values]
    keywords = [each.name for each in _private.parameters(op) if each.is_keyword]
    split = len(_private.parameters(op)) - len(keywords)
    return [
        (row[:split], dict(zip(keywords, row[split:], strict=False)))
        for row in zip(*columns, strict=True)
    ]


def _kernel(form: Operator, op: Operator, single: SingleTensorOp) -> Kernel:
    own = _private.parameters(form)
    is_in_place = own[0].is_written

    def prepare(args: Args, kwargs: Kwargs, device: Device) -> Body:
        bodies = [single.prepare(*each, device) for each in _calls(form, op, args, kwargs)]

        def body(args: Args, kwargs: Kwargs) -> list[tt.Tensor] | None:
            calls = zip(bodies, _calls(form, op, args, kwargs), strict=True)
            results = [run(*each) for run, each in calls]
            return None if is_in_place else results

        return body

    theirs = _private.parameters(op)
    varying = [at for at in range(len(own)) if theirs[at].name in single.numbers]
    together = _programs.cached(prepare, {*varying, *(own[at].name for at in varying)})

    def kernel(*args: object, **kwargs: object) -> object:
        lists = [each for each in args if isinstance(each, list) and torch.is_tensor(each[0])]
        if len({tensor.device for tensors in lists for tensor in tensors}) == 1:
            return together(*args, **kwargs)
        results = [op(*row, **keywords) for row, keywords in _calls(form, op, args, kwargs)]
        return None if is_in_place else results

    return kernel
