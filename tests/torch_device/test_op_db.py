"""A seeded sample of PyTorch's op tests. `python -m tests.torch_device.op_db` runs them all."""

import os
import random
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("cluster")]

SEED = int(os.environ.get("SEED", "0"))
PARTS, ENTRIES_IN_EACH = 8, 30


def _listed_as_missing():
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    rows = page.partition("| Entries | Why they do not pass |")[2].partition("\n\n")[0]
    return {
        name for row in rows.splitlines()[2:] for name in re.findall("`(.*?)`", row.split("|")[1])
    }


@pytest.mark.parametrize("part", range(PARTS))
def test_a_sample_passes_and_the_manual_lists_the_rest(part):
    from tests.torch_device.op_db import ENTRIES, judge

    names = random.Random(SEED).sample(sorted(ENTRIES), PARTS * ENTRIES_IN_EACH)[part::PARTS]
    listed = _listed_as_missing()
    verdicts = {
        (name, with_gradients): judge(
            ENTRIES[name], with_gradients=with_gradients, most=2, seed=SEED
        )
        for name in names
        for with_gradients in (False, True)
    }
    allowed = {
        name: {"passed", "skipped"} | ({"missing"} if name in listed else set()) for name in names
    }
    assert {case: v for case, v in verdicts.items() if v.kind not in allowed[case[0]]} == {}
    assert sum(verdict.kind == "passed" for verdict in verdicts.values()) > ENTRIES_IN_EACH
