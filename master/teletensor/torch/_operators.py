"""Gives PyTorch's dispatcher a kernel for each ATen op that has a rule, and for its other forms."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from teletensor.torch import _errors, _foreach, _lowering, _private, _programs
from teletensor.torch._private import Kernel, Operator, Parameter
from teletensor.torch._programs import Prepare
from teletensor.torch._rules import Rule, is_primitive, kernels, rules

# PyTorch defines these in C++ by ops that we have, and its decompositions of them would not do.
_LEFT_TO_PYTORCH = """
    empty_like full_like ones_like zeros_like new_empty new_empty_strided new_full new_ones
    new_zeros hann_window linspace randn is_same_size lift resize_as
    _unsafe_index _unsafe_index_put _unsafe_view unsafe_split unsafe_split_with_sizes
    as_strided_copy as_strided_scatter view_copy
""".split()  # noqa: SIM905 (a list would take 24 lines)
# PyTorch defines these by other ops too, but leaves their `out=` forms to each device.
_WITH_OUT_KERNELS = (
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "conj_physical",
    "linalg_eigvals",
)
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory"}
# PyTorch makes all other views from these.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")


def _adopt_decompositions() -> None:
    for op, function in _private.decompositions.items():
        if getattr(op, "namespace", None) != "aten":
            continue
        if op in rules or op in kernels or op.is_view or not is_primitive(op):
            continue
        if _private.name_of(op).partition(".")[0] in _LEFT_TO_PYTORCH:
            continue
        if not any(_private.returned_arguments(op)) and _private.returned_arguments(op):
            rules[op] = Rule(function, is_lowering=False)


def _kernel(op: Operator, rule: Rule, prepare: Prepare) -> Kernel:
    if rule.reads:
        kernel = _programs.plain(prepare)
    else:
        names = [each.name for each in _private.parameters(op)]
        varying: set[int | str] = {
            *rule.numbers,
            *(at for at, name in enumerate(names) if name in rule.numbers),
        }
        kernel = _programs.cached(prepare, varying, rule.settings)
    return rule.around(kernel) if rule.around else kernel


def _types(parameters: tuple[Parameter, ...]) -> list[str]:
    return [each.type for each in parameters if not each.is_out]


def _in_place_forms(op: Operator) -> list[Operator]:
    packet = _private.name_of(op).partition(".")[0]
    packet = f"__i{packet[2:]}" if packet.startswith("__") else f"{packet}_"
    wanted = _types(_private.parameters(op))
    return [
        each for each in _private.overloads(packet) if _types(_private.parameters(each)) == wanted
    ]


def _out_forms(op: Operator) -> list[Operator]:
    """The `out=` form of a factory takes its dtype and device from there."""
    own = _private.parameters(op)
    wanted = [_types(own), _types(tuple(each for each in own if each.name not in _FACTORY_OPTIONS))]
    return [
        each
        for each in _private.overloads(_private.name_of(op).partition(".")[0])
        if any(parameter.is_out for parameter in _private.parameters(each))
        and _types(_private.parameters(each)) in wanted
    ]


def _out_kernel(op: Operator, form: Operator) -> Kernel:
    names = [each.name for each in _private.parameters(form) if each.is_out]
    options = {each.name for each in _private.parameters(op) if each.is_keyword}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        if "device" in options:
            kwargs |= {"dtype": outs[0].dtype, "device": outs[0].device}
        elif (
            "dtype" in options
            and len(outs) == 1
            and outs[0].dtype.is_complex == args[0].is_complex()
        ):
            kwargs.setdefault("dtype", outs[0].dtype)
        results = op(*args, **kwargs)
        if isinstance(outs[0], list):  # Such forms return nothing.
            for out, result in zip(outs[0], results, strict=True):
                _deliver(result, out)
            return None
        for out, result in zip(outs, results if len(outs) > 1 else [results], strict=True):
            _deliver(result, out)
        return tuple(outs) if len(outs) > 1 else outs[0]

    return kernel


def _deliver(result: torch.Tensor | None, out: torch.Tensor) -> None:
    if result is None:
        return
    if out.device != result.device:
        raise _errors.mixed_devices(result.device, out.device)
    _lowering.check_fits(result, out)
    if out.shape != result.shape:
        if out.numel():
            warnings.warn(
                f"An output with one or more elements was resized since it had shape "
                f"{list(out.shape)}, which does not match the required output shape "
                f"{list(result.shape)}.",
                stacklevel=2,
            )
        out.resize_(result.shape)
    out.copy_(result)


def _missing(op: Operator, *args: object, **kwargs: object) -> None:
    raise _errors.missing(op.name())


def register_all() -> None:
    _adopt_decompositions()
    table = {op: _errors.translating(kernel) for op, kernel in kernels.items()}
    singles: dict[Operator, _foreach.SingleTensorOp] = {}

    def add(form: Operator, op: Operator, prepare: Prepare) -> None:
        table[form] = _kernel(op, rules[op], prepare)
        singles[form] = _foreach.SingleTensorOp(prepare, rules[op].numbers)

    for op, rule in rules.items():
        add(op, op, functools.partial(_lowering.prepare, op, rule))
    for op, rule in rules.items():
        for form in _in_place_forms(op):
            if form not in table and is_primitive(form) and not rule.reads:
                add(form, op, functools.partial(_lowering.prepare_in_place, op, rule))
    for op in [*rules, *kernels, *map(_private.operator, _WITH_OUT_KERNELS)]:
        for form in _out_forms(op):
            if form not in table and is_primitive(form):
                table[form] = _out_kernel(op, form)
    for name in _private.operator_names():
        form = _private.operator(name) if name.startswith("_foreach_") else None
        if form and form not in table and (kernel := _foreach.kernel_for(form, singles)):
            table[form] = kernel
    for op in map(_private.operator, _VIEWS):
        table[op] = _private.on_metadata(op)
    for op, kernel in table.items():
        _private.register(op, kernel)
    _private.register_fallback(_missing)
