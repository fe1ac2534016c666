"""Downloads that the user did not spell out, and that may be far larger than they expect."""

import os
import sys
import warnings

from teletensor._base.errors import DownloadWarning
from teletensor._core.tensor import Tensor
from teletensor_protocol import limits
from teletensor_protocol.codec import HostArray

_QUIET_BYTES = 64 << 20
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_has_warned = False


def download(x: Tensor, asker: str) -> HostArray:
    global _has_warned
    if x.nbytes > _QUIET_BYTES and not _has_warned:
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
            frame, level = frame.f_back, level + 1
        warnings.warn(
            f"{asker} downloads {limits.format_size(x.nbytes)} from the worker. To keep it there, "
            "use teletensor's own function; to download it with no warning, call .numpy()",
            DownloadWarning,
            stacklevel=level,
        )
        _has_warned = True  # Afterwards, so that it raises each time where warnings are errors.
    return x.numpy()
