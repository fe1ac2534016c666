"""The examples and the manual's programs, run as users run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

from tests.support.workers import run_program
from tests.torch_device.support import HUB_CACHE

pytestmark = pytest.mark.torch

ROOT = Path(__file__).parents[2]


def _run(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_CACHE": HUB_CACHE})


def test_a_tuned_model_continues_its_text(tmp_path):
    (text := tmp_path / "text").write_text("The worker holds the tensors. " * 4)
    printed = _run("fine_tune.py", text, "--length", 14, "--epochs", 4, "--save", tmp_path)
    losses = [float(each) for each in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 4 and losses[-1] < losses[0]
    prompt = "The worker holds the tensors. The"
    printed = _run("generate_text.py", prompt, "--model", tmp_path, "--tokens", 1)
    assert printed.startswith(f"{prompt} worker")


def test_the_manuals_programs_print_what_they_say():
    page = (ROOT / "docs/pytorch.md").read_text()
    source = "".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M))
    promised = re.findall(r"print\(.*\)  # (.*)", source)
    assert promised
    assert run_program(source).splitlines() == promised
