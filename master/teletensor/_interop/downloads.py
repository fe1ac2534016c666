"""Downloads that the user did not spell out, and that may be far larger than they expect."""

import warnings

from teletensor._base import sites
from teletensor._base.errors import DownloadWarning
from teletensor._core.tensor import Tensor
from teletensor_protocol import limits
from teletensor_protocol.codec import HostArray

_QUIET_BYTES = 64 << 20
_has_warned = False


def download(x: Tensor, asker: str) -> HostArray:
    global _has_warned
    if x.nbytes > _QUIET_BYTES and not _has_warned:
        warnings.warn(
            f"{asker} downloads {limits.format_size(x.nbytes)} from the worker. To keep it there, "
            "use teletensor's own function; to download it with no warning, call .numpy()",
            DownloadWarning,
            stacklevel=sites.depth(),
        )
        _has_warned = True  # Afterwards, so that it raises each time where warnings are errors.
    return x.numpy()
