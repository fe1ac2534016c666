"""All that importing `teletensor.torch` does to PyTorch."""

from __future__ import annotations

import os
from types import ModuleType

import torch

from teletensor._base import sites
from teletensor.torch import _aten, _autocast, _compiler, _generators, _module, _operators, _private

# Code that is written for any device asks these, which would ask the guard and the allocator.
_ACCELERATOR = {
    "current_device_index": _module.current_device,
    "set_device_index": _module.set_device,
    "device_index": _module.device,
    "synchronize": _module.synchronize,
    "empty_cache": _module.empty_cache,
    "get_memory_info": _module.mem_get_info,
    "memory_allocated": _module.memory_allocated,
    "max_memory_allocated": _module.max_memory_allocated,
    "reset_peak_memory_stats": _module.reset_peak_memory_stats,
}


def _namespace() -> ModuleType:
    """`torch.tt`, which has none of the names that `_module` imports."""
    namespace = ModuleType(f"torch.{_private.NAME}", _module.__doc__)
    names = ["__all__", *_module.__all__, *_module.ASKED_BY_PYTORCH]
    vars(namespace).update({name: getattr(_module, name) for name in names})
    return namespace


def register() -> None:
    _private.register_device(_namespace())
    vars(torch.accelerator).update(_ACCELERATOR)
    sites.look_past(os.path.dirname(torch.__file__))
    _aten.register()
    _operators.register_all()
    _autocast.register()
    _generators.register()
    _compiler.register()
    # Unless told so, transformers swaps layers for compiled kernels, and refuses unknown devices.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
