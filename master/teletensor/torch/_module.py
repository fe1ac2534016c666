"""`torch.tt`: what `torch.cuda` is for CUDA. "tt:N" is worker N of the default cluster."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from teletensor._core import defaults
from teletensor._core.device import Device
from teletensor.torch import _errors, _generators, _private, _tensors
from teletensor.torch._private import NAME
from teletensor_protocol import messages as m

__all__ = [
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "reset_peak_memory_stats",
    "seed",
    "set_device",
    "set_rng_state",
    "synchronize",
]
ASKED_BY_PYTORCH = ["_initialized", "_is_in_bad_fork"]

DeviceLike: TypeAlias = "torch.device | str | int | None"

_initialized = True  # torch.utils.checkpoint asks.


def _is_in_bad_fork() -> bool:
    return False


def _index(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return current_device() if device is None or device < 0 else device
    named = torch.device(device)
    if named.type != NAME:
        raise ValueError(f'expected a "{NAME}" device, not {named}')
    return _index(named.index)


def _worker(device: DeviceLike) -> Device:
    return _tensors.worker_of(torch.device(NAME, _index(device)))


def is_available() -> bool:
    """Always true: with no cluster open, the first tensor opens the default one."""
    return True


def is_initialized() -> bool:
    """Whether a cluster is open."""
    return bool(defaults.open_clusters())


def device_count() -> int:
    """The number of workers in the default cluster."""
    return len(defaults.default_cluster().devices)


def get_device_name(device: DeviceLike = None) -> str:
    """What the worker runs on, such as the name of its GPU."""
    return _worker(device).hardware


def current_device() -> int:
    """The worker that "tt" with no index means in this thread."""
    return _tensors.current.index


class _FillInIndex(torch.overrides.TorchFunctionMode):
    """PyTorch asks the guard what "tt" means, and a guard written in Python always says 0."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> Any:
        def filled(value: object) -> object:
            is_bare = isinstance(value, str | torch.device) and str(value) == NAME
            return torch.device(NAME, current_device()) if is_bare else value

        if function is torch.Tensor.to:
            args = [filled(each) for each in args]
        keywords = dict(kwargs or {})
        if "device" in keywords:
            keywords["device"] = filled(keywords["device"])
        return function(*args, **keywords)


_fill_in_index = _FillInIndex()


def set_device(device: DeviceLike) -> None:
    """Chooses the worker that "tt" with no index means in this thread."""
    index = _index(device)
    if index != current_device():
        if index:
            _worker(index)
        _tensors.current.index = index
        _private.put_mode_at_bottom(_fill_in_index, present=index != 0)


class device:
    """Like `set_device`, for the length of a `with` block."""

    def __init__(self, device: DeviceLike) -> None:
        self._index = _index(device)

    def __enter__(self) -> None:
        self._before = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        set_device(self._before)


@_errors.translating
def synchronize(device: DeviceLike = None) -> None:
    """Waits for a worker, or with None for all. It raises the error of an op that has failed."""
    if device is None:
        defaults.default_cluster().synchronize()
    else:
        worker = _worker(device)
        worker._ask(worker._link.live_session(), m.Synchronize(), m.Done)


def manual_seed(seed: int) -> None:
    """Seeds the random ops of every worker. `torch.manual_seed` does this too."""
    _generators.default.manual_seed(int(seed))


manual_seed_all = manual_seed


def seed() -> None:
    """Seeds the random ops unpredictably."""
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    """The seed that the random ops last started from."""
    return _generators.default.initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    """The random state, which all workers share, as bytes on the CPU."""
    return _generators.get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    """Goes on from a state that `get_rng_state` gave."""
    _generators.set_state(new_state)


def _own_memory(device: DeviceLike, *, reset: bool) -> m.OwnUsage:
    worker = _worker(device)
    return worker._ask(worker._link.live_session(), m.OwnMemory(reset), m.OwnUsage)


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that this program's tensors take on the worker, once our calls have run."""
    return _own_memory(device, reset=False).allocated


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The most that `memory_allocated` has been, with the temporaries of programs."""
    return _own_memory(device, reset=False).peak


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Makes `max_memory_allocated` start again from what is allocated now."""
    _own_memory(device, reset=True)


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that are free under the worker's limit, and that limit."""
    allocated, limit = _worker(device).memory()
    return limit - allocated, limit


def empty_cache() -> None:
    """Does nothing: a worker gives up its spare blocks by itself when it needs the room."""


def is_bf16_supported() -> bool:
    """Always true."""
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast("tt")` takes."""
    return [torch.float16, torch.bfloat16]
