"""Importing this gives PyTorch the device "tt", whose tensors live on teletensor's workers.

    import teletensor.torch
    model = model.to("tt")

"tt:N" is worker N of the default cluster. `torch.tt` is to it what `torch.cuda` is to CUDA, and
`torch.compile(model, backend="teletensor")` turns a model into programs. See docs/pytorch.md.
"""

from teletensor.torch import _versions

_versions.check_installed()

from teletensor.torch._registration import register as _register  # noqa: E402
from teletensor.torch._sharing import as_teletensor, as_torch  # noqa: E402

__all__ = ["as_teletensor", "as_torch"]

_register()
