"""The gradients of convolutions, as in `torch.nn.grad`."""

from teletensor.nn._convolution_gradients import *  # noqa: F403
