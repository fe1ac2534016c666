"""Layers and losses, with the names and arguments of `torch.nn.functional`."""

# ruff: noqa: F403

from teletensor._base.missing import refusing_others as _refusing_others
from teletensor._ops.padding import pad as pad
from teletensor._ops.statistics import normalize as normalize
from teletensor._ops.unary import sigmoid as sigmoid
from teletensor._ops.unary import tanh as tanh
from teletensor.nn._activations import *
from teletensor.nn._adaptive import *
from teletensor.nn._attention import *
from teletensor.nn._convolution import *
from teletensor.nn._dropout import *
from teletensor.nn._linear import *
from teletensor.nn._losses import *
from teletensor.nn._margins import *
from teletensor.nn._normalization import *
from teletensor.nn._patches import *
from teletensor.nn._pooling import *
from teletensor.nn._resizing import *
from teletensor.nn._sequences import *

_refusing_others(globals())
