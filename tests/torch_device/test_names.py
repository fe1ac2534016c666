"""A public name stays for good, so none may appear by accident, as an import does."""

import pytest

import teletensor as tt

torch = pytest.importorskip("torch")

import teletensor.torch

pytestmark = pytest.mark.torch


def visible(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (tt.fft, torch.fft),
        (tt.linalg, torch.linalg),
        (tt.nn, torch.nn),
        (tt.nn.functional, torch.nn.functional),
        (tt.nn.grad, torch.nn.grad),
        (tt.special, torch.special),
    ],
    ids=lambda module: module.__name__,
)
def test_a_namespace_of_pytorchs_has_only_its_names(ours, theirs):
    # This came after the oldest PyTorch that we support.
    assert visible(ours) - visible(theirs) <= {"linear_cross_entropy"}


@pytest.mark.parametrize("module", [teletensor.torch, torch.tt], ids=lambda module: module.__name__)
def test_the_devices_modules_have_only_the_names_that_they_list(module):
    assert visible(module) == set(module.__all__)
