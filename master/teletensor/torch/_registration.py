"""All that importing `teletensor.torch` does to PyTorch."""

from __future__ import annotations

import os

import torch

from teletensor._base import sites
from teletensor.torch import _aten, _autocast, _compiler, _generators, _module, _operators, _private


def register() -> None:
    _private.register_device(_module)
    sites.look_past(os.path.dirname(torch.__file__))
    _aten.register()
    _operators.register_all()
    _autocast.register()
    _generators.register()
    _compiler.register()
    # Unless told so, transformers swaps layers for compiled kernels, and refuses unknown devices.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
