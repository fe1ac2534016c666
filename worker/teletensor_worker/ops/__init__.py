"""How each row of the op table runs, on either backend. Each module here registers one family."""

import importlib
import pkgutil

from teletensor_worker.ops.registry import Kernel, prepare, prepare_launch

__all__ = ["Kernel", "prepare", "prepare_launch"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
