"""PyTorch's own op samples: a seeded few of every entry. `python -m tests.ops.op_db` runs all."""

import collections
import random

import pytest

import teletensor as tt

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
pytest.importorskip("torch")

SAMPLES = 4
LEAST_PASSING = {"plain": 500, "sharded": 490}


def a_few(samples):
    return random.Random(0).sample(samples, min(SAMPLES, len(samples)))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", LEAST_PASSING)
def test_most_entries_pass_and_none_is_wrong(kind, backend):
    from tests.ops import op_db

    with tt.local(3 if kind == "sharded" else 1, backend=backend) as cluster:
        device = cluster.sharded() if kind == "sharded" else cluster.devices[0]
        verdicts = {
            name: op_db.judge(each, device, pick=a_few) for name, each in op_db.ENTRIES.items()
        }
    assert not {name: detail for name, (verdict, detail) in verdicts.items() if verdict == "wrong"}
    counts = collections.Counter(verdict for verdict, _ in verdicts.values())
    assert counts["passed"] >= LEAST_PASSING[kind], counts
