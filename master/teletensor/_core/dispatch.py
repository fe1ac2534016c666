"""The one road from a public function to the op table."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from teletensor._base import host
from teletensor._client import recording
from teletensor._core import defaults, dense, following
from teletensor._core.backing import Backing, Placement
from teletensor._core.captures import replace_data
from teletensor._core.dense import Dense
from teletensor._core.tensor import Tensor
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import DType, Number
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import Attrs, Op, elementwise

# What may stand beside a tensor. Arrays and lists are uploaded; NumPy's scalars count as Python's.
Value: TypeAlias = "Tensor | Number | np.generic | HostArray | Sequence[Any]"

_NO_ATTRS: Attrs = {}
_float_bits, _int_bits = struct.Struct("<d").pack, struct.Struct("<q").pack


def call(
    op: Op,
    inputs: Sequence[Value],
    attrs: Attrs = _NO_ATTRS,
    *,
    target: Tensor | None = None,
    device: Placement | None = None,
    site: int = 0,
) -> list[Tensor]:
    """Runs `op` where its tensors are, or on `device` if it has none.

    With a `target`, the result is written there and nothing is returned. Finding the
    user's line takes long from deep down, so a loop over shards may pass its `site`.
    """
    # Nearly every call has only plain numbers and dense tensors of one session. One pass will do.
    kinds: list[Layout | DType] = []
    values: list[int | bytes] = []
    first = written = None if target is None else target._data
    for value in inputs:
        if type(value) is Tensor:
            data = value._data
            if type(data) is not Dense:
                break
            if first is None:
                first = data
            elif type(first) is not Dense or data.storage.session is not first.storage.session:
                break
            kinds.append(data.layout)
            values.append(data.storage.id)
        elif type(value) is float:
            kinds.append(dtypes.float64)
            values.append(_float_bits(value))
        elif type(value) is int and -(2**63) <= value < 2**63:
            kinds.append(dtypes.int64)
            values.append(_int_bits(value))
        else:
            break
    else:
        if type(first) is Dense and not recording.active:
            session = first.storage.session
            assert written is None or type(written) is Dense
            results: list[Any] = dense.issue(
                first.device, session, op, kinds, values, attrs, written, None, site
            )
            for at, data in enumerate(results):
                results[at] = tensor = object.__new__(Tensor)
                tensor._data = data
            return results
    return _call_any(op, inputs, attrs, target, device)


def _call_any(
    op: Op, inputs: Sequence[Value], attrs: Attrs, target: Tensor | None, device: Placement | None
) -> list[Tensor]:
    tensor_type = Tensor
    lead = written = None if target is None else target._data
    operands: list[Any] = []
    arrays = []
    for value in inputs:
        if isinstance(value, tensor_type):
            data = value._data
            operands.append(data)
            if lead is None or data.priority > lead.priority:
                lead = data
        elif isinstance(value, Number):
            operands.append(host.as_scalar(value))
        elif isinstance(value, np.generic):
            operands.append(host.as_scalar(host.as_number(value)))
        else:
            arrays.append(len(operands))
            operands.append(value)
    if (together := following.brought_together(operands, written)) is not operands:
        operands[:] = together
        tensors = [x for x in (written, *operands) if isinstance(x, Backing)]
        lead = max(tensors, key=lambda x: x.priority)
    for at in arrays:
        where = placement(device) if lead is None else lead.device
        operands[at] = where._upload(*host.as_array(operands[at], None))
        lead = lead or operands[at]
    if lead is None:
        results = placement(device)._create(op, operands, attrs)
    else:
        results = lead.run(op, operands, attrs, written)
        if results and target is not None:
            target._data = results.pop()
    return [*map(tensor_type._wrap, results)] if results else []


def is_offered(op: Op, tensor: Tensor) -> bool:
    """Whether the workers that hold a tensor have a row. One of an older release may lack it."""
    return all(op.name in cast("Dense", x).device._link.channel.ops for x in tensor._data.parts)


def placement(device: object) -> Placement:
    """What a `device=` argument means."""
    if device is None:
        return defaults.default_cluster().devices[0]
    if isinstance(device, int | np.integer):
        raise TypeError(f"a device is not a number; use cluster.devices[{device}]")
    if not isinstance(device, Placement):
        raise TypeError(
            f"a device must come from cluster.devices or x.device, not {device!r}; to bring values "
            "here, use .numpy()"
        )
    return device


def deliver(results: list[Tensor], out: Tensor | Sequence[Tensor] | None) -> list[Tensor]:
    """Honours `out=`: resizes each of its tensors to fit, and copies the result there."""
    if out is None:
        return results
    targets = list(out) if isinstance(out, list | tuple) else [out]
    if len(targets) != len(results) or not all(isinstance(t, Tensor) for t in targets):
        raise TypeError(f"out must be {len(results)} tensor(s)")
    pairs: list[tuple[Tensor, Tensor]] = list(zip(targets, results, strict=True))  # type: ignore[arg-type]
    for target, result in pairs:
        if target.is_sparse or result.is_sparse:
            raise TypeError("sparse tensors do not support out=; call to_dense() first")
        if target.dtype != result.dtype and not (
            result.dtype in dtypes.FLOATING and target.dtype in dtypes.FLOATING
        ):
            raise TypeError(f"out must have dtype {result.dtype}, not {target.dtype}")
        if target.device != result.device:
            raise ValueError(f"out is on {target.device}, not {result.device}; move it with .to()")
        if target.shape == result.shape and target._data.layout.overlaps_itself():
            raise ValueError("the elements of out overlap each other")
    # Whatever can fail comes first, so that a call which raises has changed nothing.
    resized = [target._data.resize(result.shape, None) for target, result in pairs]
    for (target, result), data in zip(pairs, resized, strict=True):
        replace_data(target, data)
        call(elementwise.copy, [result], like(target), target=target)
    return [target for target, _ in pairs]


def like(tensor: Tensor) -> Attrs:
    return {"shape": tensor.shape, "dtype": tensor.dtype}


def wrap(data: Backing) -> Tensor:
    return Tensor._wrap(data)
