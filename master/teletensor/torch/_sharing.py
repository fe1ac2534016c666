"""The same remote memory, as the other kind of tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, overload

import torch

import teletensor as tt
from teletensor._client.session import Storage
from teletensor._core.dense import Dense
from teletensor.torch import _tensors
from teletensor.torch._private import NAME

K = TypeVar("K")


@overload
def as_torch(x: tt.Tensor) -> torch.Tensor: ...
@overload
def as_torch(x: Mapping[K, tt.Tensor]) -> dict[K, torch.Tensor]: ...
def as_torch(x: tt.Tensor | Mapping[K, tt.Tensor]) -> torch.Tensor | dict[K, torch.Tensor]:
    """A teletensor tensor, or a dict of them, as PyTorch's on "tt". No data moves.

    A write to either shows in both. Published tensors stay read-only: `clone()` one to change it.
    """
    storages: dict[Storage, torch.UntypedStorage] = {}

    def convert(tensor: object, label: str) -> torch.Tensor:
        dense = _shareable(tensor, label)
        if dense.storage not in storages:
            remote = _tensors.Remote(dense.device, dense.storage)
            storages[dense.storage] = _tensors.new_storage(remote)
        return _tensors.wrap(tt.Tensor._wrap(dense), storages[dense.storage])

    if isinstance(x, Mapping):
        return {key: convert(value, repr(key)) for key, value in x.items()}
    return convert(x, "the tensor")


def _shareable(tensor: object, label: str) -> Dense:
    if not isinstance(tensor, tt.Tensor):
        kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
        raise TypeError(f"as_torch: {label} must be a teletensor.Tensor, not a {kind}")
    if tensor.is_sparse:
        raise TypeError(f"as_torch: {label} is sparse; call to_dense() first")
    if not isinstance(dense := tensor._data.plain, Dense):
        raise ValueError(
            f"as_torch: {label} is sharded, and a PyTorch tensor lives on one worker; "
            "pass one of its shards, or gather it with .to(device)"
        )
    if min(dense.layout.strides, default=0) < 0:
        raise ValueError(
            f"as_torch: {label} has negative strides {dense.layout.strides}, which PyTorch lacks; "
            "clone() it first"
        )
    return dense


@overload
def as_teletensor(t: Mapping[K, torch.Tensor]) -> dict[K, tt.Tensor]: ...
@overload
def as_teletensor(t: torch.Tensor) -> tt.Tensor: ...
def as_teletensor(t: object) -> tt.Tensor | dict[Any, tt.Tensor]:
    """A PyTorch tensor on "tt", or a dict of them, as teletensor's. No data moves.

    A write to either shows in both, and autograd knows nothing of those made on this side.
    """
    if isinstance(t, Mapping):
        return {key: _unwrapped(value, repr(key)) for key, value in t.items()}
    return _unwrapped(t, "the tensor")


def _unwrapped(tensor: object, label: str) -> tt.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(
            f"as_teletensor: {label} must be a torch.Tensor, not {type(tensor).__name__}"
        )
    if tensor.device.type != NAME:
        raise ValueError(
            f'as_teletensor: {label} is on {tensor.device}; move it with .to("{NAME}")'
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            f"as_teletensor: {label} is a conjugated or negated view; "
            "call resolve_conj() or resolve_neg() first"
        )
    return _tensors.unwrap(tensor)
