import os
import re
import subprocess
import sys

import pytest

from tests.support.readme import README

pytest.importorskip("torch")

from tests.torch_device.support import HUB_CACHE

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    "source", re.findall(r"^```py\n(.*?)^```", README.read_text(), re.S | re.M)
)
def test_the_readmes_programs_that_need_other_libraries_run(source):
    settings = os.environ | {"SCIPY_ARRAY_API": "1", "HF_HUB_CACHE": HUB_CACHE}
    done = subprocess.run([sys.executable, "-c", source], env=settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.startswith(b"The GPU is ") or "print" not in source
