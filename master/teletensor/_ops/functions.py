"""The functions and dtypes of the top-level namespace, for it and for its other spellings."""

# ruff: noqa: F403

from teletensor._base.dtype_names import *
from teletensor._ops.arithmetic import *
from teletensor._ops.comparison import *
from teletensor._ops.creation import *
from teletensor._ops.distributions import *
from teletensor._ops.indexing import *
from teletensor._ops.lapack import *
from teletensor._ops.linalg import *
from teletensor._ops.memory import *
from teletensor._ops.neighbours import *
from teletensor._ops.order import *
from teletensor._ops.padding import *
from teletensor._ops.pooling import *
from teletensor._ops.random import *
from teletensor._ops.reduction import *
from teletensor._ops.running import *
from teletensor._ops.scan import *
from teletensor._ops.scatter import *
from teletensor._ops.selection import *
from teletensor._ops.sets import *
from teletensor._ops.shaping import *
from teletensor._ops.sparse import *
from teletensor._ops.statistics import *
from teletensor._ops.subscript import *
from teletensor._ops.unary import *
from teletensor._ops.views import *
