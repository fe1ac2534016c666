import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import readme
from tests.support.machine import has_gpu
from tests.support.workers import run_program

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_digits_agree_with_numpy_in_float64():
    from scipy.spatial.distance import cdist
    from sklearn.datasets import load_digits

    images, digits = load_digits(return_X_y=True)
    distances = cdist(images, images, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    pixels, right = (images.var(0) > 0).sum(), (digits[distances.argmin(1)] == digits).sum()
    assert (pixels, right) == (61, 1776)

    printed = subprocess.check_output([sys.executable, ROOT / "examples/digits.py"], text=True)
    assert f"running on the {'GPU' if has_gpu() else 'CPU'}" in printed
    assert f"pixels that vary: np.int64({pixels})" in printed
    assert f"classified right: np.int64({right}) of 1797" in printed


@pytest.mark.parametrize("program", readme.programs())
def test_the_readmes_programs_print_what_they_say(program, tmp_path):
    source, promised = program
    assert run_program(source, cwd=tmp_path).splitlines() == promised


@pytest.mark.parametrize("page", ["guide.md", "compile.md", "numpy.md", "search.md"])
def test_the_guides_programs_print_what_they_say(page):
    guide = (ROOT / "docs" / page).read_text()
    source = "".join(re.findall(r"^```python\n(.*?)^```", guide, re.S | re.M))
    promised = re.findall(r"print\(.*\)  # (.*)", source)
    assert promised
    assert run_program(source).splitlines() == promised


@pytest.mark.slow
def test_compiled_training_learns_as_the_plain_one_does():
    command = [sys.executable, ROOT / "examples/compiled_training.py"]
    printed = subprocess.check_output(command, text=True)
    plain, compiled = map(float, re.findall(r"([\d.]+)% of unseen digits", printed))
    assert plain > 88
    assert abs(plain - compiled) < 1
    assert "step runs as 1 program" in printed


@pytest.mark.slow
def test_the_search_service_finds_the_same_through_a_worker_s_loss():
    command = [sys.executable, ROOT / "examples/search_service.py"]
    printed = subprocess.check_output(command, text=True)
    first, updated, failed_over, last = map(json.loads, re.findall(r"\[.*\]", printed))
    assert first[0] == 1042 and all(each % 5 == 2 for each in first)
    assert updated == failed_over == [7, *first[1:]] and last[:2] == first[1:]
    assert re.findall(r"copies: (.*)", printed) == ["1 of 2", "2 of 2"]


def test_the_first_program_about_tables_prints_what_it_says():
    source = re.search(r"^```python\n(.*?)^```", (ROOT / "docs/tables.md").read_text(), re.S | re.M)
    assert run_program(source[1]).splitlines() == re.findall(r"print\(.*\)  # (.*)", source[1])
