import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("huggingface_hub")
safetensors = pytest.importorskip("safetensors.numpy")

EXAMPLE = Path(__file__).parents[2] / "examples/word_neighbours.py"


@pytest.mark.slow
def test_it_searches_a_table_that_the_user_names(tmp_path):
    table = np.float16([[1, 0], [1, 0], [4, 3], [0, 2], [3, 4]])
    safetensors.save_file({"table": table}, tmp_path / "words.safetensors")
    (tmp_path / "words.txt").write_text("cat\n##s\ndog\nsea\nfish\n")
    options = ["--table", "words.safetensors", "--name", "table", "--vocabulary", "words.txt"]
    command = [sys.executable, EXAMPLE, "Cat", "sea", "-k", "2", *options]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).splitlines() == [
        "(5, 2) in shards of [3, 2] rows",
        "cat: dog 0.80, fish 0.60",
        "sea: fish 0.80, dog 0.60",
    ]
