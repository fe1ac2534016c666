"""Where an array goes that is made with no device.

That is the default worker, from which it follows other operands. But a library that works on
sharded data also makes arrays as large as that data, as SciPy's `rankdata` does with `arange`, and
no one worker may have room for those. So they are sharded too.
"""

import math
import weakref
from collections.abc import Callable

from teletensor._base.args import Size, as_ints
from teletensor._core import defaults, following
from teletensor._core.backing import Placement
from teletensor._core.tensor import Tensor
from teletensor._sharded.cuts import UNSHARDED_ELEMENTS

# The large sharded tensors whose namespace has been asked for, since an ordinary one's last was.
_in_use = weakref.WeakValueDictionary[int, Tensor]()


def note_use(x: Tensor) -> None:
    if x.size <= UNSHARDED_ELEMENTS:
        return
    if x.sharded_dim is not None:
        _in_use[id(x)] = x
    elif _in_use and not following.follows(x._data):
        _in_use.clear()


def placed(
    make: Callable[[Placement | None], Tensor], shape: Size, device: Placement | None
) -> Tensor:
    """`make` takes the device, and makes an array of about that `shape`."""
    if device is not None:
        return make(device)
    if _in_use and math.prod(as_ints(shape, "a size")) > UNSHARDED_ELEMENTS:
        default = defaults.default_cluster().sharded()
        for x in [x for x in _in_use.values() if x.device == default][-1:]:
            return make(x.device)
    return following.follower(make(None))
