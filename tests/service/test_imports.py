"""What is imported on first use must look as if it had been there from the start."""

import subprocess
import sys

import pytest

import teletensor as tt

MASTER = """
import gc, sys
import teletensor as tt

later = ["_ops.functions", "_compile", "array_api", "nn"]
later += ["_files", "_published", "_client.preflight", "_status"]
assert gc.isenabled() and not [name for name in later if f"teletensor.{name}" in sys.modules]
import teletensor.nn.functional
from teletensor import *

assert conv2d is tt.nn.functional.conv2d and array_api is tt.array_api and load is tt.load
assert {"compile", "save", "Published", "layer_norm", "zeros", "nn"} <= set(dir(tt))
assert not hasattr(tt, "autograd")
"""

FIRST_USES = [
    "from teletensor import Tensor; assert Tensor.sum.__doc__",
    "from teletensor.array_api import ones; assert (ones(2) + 1).sum().item() == 4",
    "from teletensor.linalg import norm; from teletensor.nn.functional import relu",
]

WORKER = """
from teletensor_worker import ops
from teletensor_worker.ops import formulas, registry

preparers, before = dict(registry.PREPARERS), dict(formulas.FORMULAS)
ops.register_all()
assert preparers.items() < registry.PREPARERS.items()
assert all(before.get(op) == formulas.FORMULAS.get(op) for op in preparers)
"""


def test_the_master_has_every_name_however_it_is_asked_for():
    subprocess.run([sys.executable, "-c", MASTER], check=True)


def test_a_star_import_does_not_put_the_pytorch_device_in_place_of_pytorch(monkeypatch):
    monkeypatch.setattr(tt, "torch", tt.linalg, raising=False)  # As importing a submodule does.
    names = {}
    exec("from teletensor import *", names)
    assert "linalg" in names and "torch" not in names


@pytest.mark.parametrize("code", FIRST_USES)
def test_any_name_may_be_the_first_that_is_used(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_ops_that_a_worker_imports_later_change_none_of_the_first():
    subprocess.run([sys.executable, "-c", WORKER], check=True)
