"""Random state. It lives on the master, which hands each op a seed of its own."""

from __future__ import annotations

from typing import Any

import torch

import teletensor as tt
from teletensor.torch import _private
from teletensor.torch._private import NAME

default = tt.Generator()  # It serves every worker.


def draw_from(generator: torch.Generator) -> tt.Generator:
    """A generator for one op, seeded by the next number of PyTorch's."""
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return tt.Generator().manual_seed(seed.item())


def get_state() -> torch.Tensor:
    initial, (_, words, _) = default.get_state()
    return torch.tensor([initial, *words], dtype=torch.uint64, device="cpu").view(torch.uint8)


def set_state(state: torch.Tensor) -> None:
    own = get_state()
    if state.dtype != own.dtype or state.shape != own.shape:
        raise RuntimeError(f"this is not a state from torch.{NAME}.get_rng_state()")
    initial, *words = state.cpu().clone().view(torch.uint64).tolist()
    version = default.get_state()[1][0]
    default.set_state((initial, (version, tuple(words), None)))


def _restore(device: torch.device, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _reduce(generator: torch.Generator) -> tuple[Any, ...]:
    return _restore, (generator.device, generator.get_state())


def _clone_state(generator: torch.Generator) -> torch.Generator:
    return _restore(generator.device, generator.get_state())


def register() -> None:
    """Only a backend in C++ can have generators of its own, so ours are the CPU's, relabelled."""
    members = {
        "device": property(lambda generator: generator.location),
        "__reduce__": _reduce,
        "clone_state": _clone_state,
    }
    _private.subclass_generator(members, lambda device: torch.device(device).type == NAME)
