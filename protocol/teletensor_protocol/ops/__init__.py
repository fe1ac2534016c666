"""The table of ops. Each module here adds the rows of one family to `TABLE`."""

import importlib
import pkgutil

from teletensor_protocol.ops.table import TABLE, UNKNOWN, Attrs, Family, Op, Spec

__all__ = ["TABLE", "UNKNOWN", "Attrs", "Family", "Op", "Spec"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
