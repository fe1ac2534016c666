"""The op table's samples, sharded over five containers that fetch from each other."""

import pytest

from tests.ops.cases import CASES
from tests.sharded.conftest import First
from tests.sharded.test_table import check_case
from tests.support.leaks import leaving_nothing
from tests.support.workers import eventually


@pytest.fixture(scope="module")
def five(running_stack):
    try:
        running_stack.up("WORKERS=5")
        with running_stack.connect() as cluster:
            assert len(cluster.devices) == 5
            yield cluster
    finally:
        # With few cores, checks time out beside five busy workers, and Compose would then give up.
        workers = running_stack.workers
        eventually(lambda: all(each.health()["Status"] == "healthy" for each in workers), 60)
        running_stack.up()


@pytest.mark.filterwarnings("error:.*cannot reach:RuntimeWarning")  # The master must not relay.
@pytest.mark.parametrize("case", CASES, ids=str)
def test_samples(case, five):
    with leaving_nothing(five):
        check_case(case, lambda count: First(five.devices[:count]))
