"""Copies: on one worker, between two, and to and from this machine."""

from __future__ import annotations

from typing import Any

import torch

import teletensor as tt
from teletensor._client import transfers
from teletensor._core import dense
from teletensor._core.device import Device
from teletensor.torch import _errors, _layouts, _tensors
from teletensor.torch._private import NAME, Kernel
from teletensor.torch._rules import handles, lowers
from teletensor_protocol import dtypes
from teletensor_protocol.codec import HostArray
from teletensor_protocol.dtypes import Number


def _as_array(x: torch.Tensor) -> HostArray:
    """A view of a CPU tensor's memory."""
    dtype = _tensors.as_dtype(x.dtype)
    plain = x.detach().view(torch.int16) if dtype == dtypes.bfloat16 else x.detach()
    array: HostArray = plain.numpy().view(dtype)
    return array


def _send(x: torch.Tensor, worker: Device) -> torch.Tensor:
    """A copy on `worker` of a tensor from anywhere, with its dims in the same order in memory."""
    order = _layouts.memory_order(x.shape, x.stride())
    if x.device.type == NAME:
        sent = _tensors.unwrap(x).permute(order).to(worker, copy=True)
    else:
        array = _as_array(x.cpu().resolve_conj().resolve_neg()).transpose(order)
        sent = tt.Tensor._wrap(dense.upload([(worker, array)], array.dtype)[0])
    return _tensors.wrap(sent.permute(_layouts.inverse(order)))


def _receive(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Fills a tensor that is on another kind of device."""
    if target.is_meta:
        return target
    repeats = any(n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True))
    is_plain = target.is_cpu and not (target.is_conj() or target.is_neg() or repeats)
    if not is_plain or (target.shape, target.dtype) != (x.shape, x.dtype):
        return target.copy_(_receive(x, torch.empty(x.shape, dtype=x.dtype, device="cpu")))
    order = _layouts.memory_order(target.shape, target.stride())
    source = _tensors.backing(_tensors.unwrap(x)).permute(order)
    transfers.download([(source, _as_array(target).transpose(order))])
    return target


def _across_devices(on_one_worker: Kernel) -> Kernel:
    def to_copy(
        x: torch.Tensor | Number,
        *,
        device: torch.device | None = None,
        non_blocking: bool = False,
        pin_memory: bool | None = None,
        layout: torch.layout | None = None,
        **options: object,
    ) -> torch.Tensor:
        if layout not in (None, torch.strided):
            raise _errors.missing(f"The layout {layout}")
        tensor = torch.as_tensor(x, device="cpu") if isinstance(x, Number) else x
        if device is None or device == tensor.device:
            return on_one_worker(tensor, **options)
        if device.type != NAME:
            return _receive(tensor, torch.empty_like(tensor, device=device, **options))
        wanted = torch.empty_like(tensor, device="meta", **options)
        if wanted.itemsize < tensor.itemsize:  # Convert on whichever side makes for less to send.
            tensor = tensor.to(wanted.dtype)
        sent = _send(tensor, _tensors.worker_of(device))
        if (sent.dtype, sent.stride()) == (wanted.dtype, wanted.stride()):
            return sent
        return sent.new_empty_strided(wanted.shape, wanted.stride(), dtype=wanted.dtype).copy_(sent)

    return _errors.translating(to_copy)


@lowers("clone")
@lowers("_to_copy", around=_across_devices)
def clone(x: tt.Tensor) -> tt.Tensor:
    """Every result gets a storage of its own, in the dtype and the layout that PyTorch expects."""
    return x


def _copying_across_devices(on_one_worker: Kernel) -> Kernel:
    def copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
        if isinstance(source, Number):
            return target.fill_(source)
        if target.device.type != NAME:
            return _receive(source, target)
        if source.device != target.device and (source.dim() or not source.is_cpu):
            source = _send(source, _tensors.remote_of(target.untyped_storage()).device)
        if target.is_conj():
            copy_(target.conj(), source.conj())
        elif target.is_neg():
            copy_(torch._neg_view(target), -source)
        else:
            on_one_worker(target, source)
        return target

    return _errors.translating(copy_)


@lowers("copy_", around=_copying_across_devices)
def copy_(target: tt.Tensor, source: tt.Tensor) -> None:
    _layouts.overwrite(target, source.expand(target.shape))


@lowers("copy")
def copy(target: tt.Tensor, source: tt.Tensor) -> tt.Tensor:
    return source.expand(target.shape)


@handles("_local_scalar_dense")
def item(x: torch.Tensor) -> Number:
    number: Number = _tensors.backing(_tensors.unwrap(x)).read().item()
    return number
