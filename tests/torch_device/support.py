"""Runs the same code on the CPU and on "tt"."""

import copy
import os
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

# Tests run with a home of their own, where downloads would not be kept.
HUB_CACHE = os.environ.get("HF_HUB_CACHE") or str(Path.home() / ".cache/huggingface/hub")


def moved(value, device):
    def move(x):
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).to(device)
        return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)

    return tree_map_only((torch.Tensor, torch.nn.Module), move, value)


def assert_same(function, *args, tolerance=1e-4, check_stride=False, there=None):
    """`there` takes the place of `function` on "tt"."""
    wanted = function(*moved(args, "cpu"))
    got = (there or function)(*moved(args, "tt"))

    def home(x):
        assert x.device.type == "tt"
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x.detach())

    got = tree_map_only(torch.Tensor, home, got)
    options = {"rtol": tolerance, "atol": tolerance, "check_stride": check_stride}
    torch.testing.assert_close(got, wanted, equal_nan=True, **options)


def with_gradients(model, *inputs):
    """The first output, and the gradients of a loss on it."""
    output = model(*inputs)
    while not isinstance(output, torch.Tensor):
        output = output[0]
    output.float().sin().mean().backward()
    return output, [each.grad for each in model.parameters() if each.grad is not None]


def round_trips(cluster):
    return cluster.stats().round_trips
