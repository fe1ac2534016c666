"""Layers and losses, with the names and arguments of `torch.nn.functional`."""

# ruff: noqa: F403

from teletensor._ops.padding import pad as pad
from teletensor.nn._attention import *
from teletensor.nn._convolution import *
