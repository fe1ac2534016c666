import pytest

import teletensor as tt
from teletensor._sharded.joining import sharded
from tests.support.leaks import leaving_nothing


@pytest.fixture(scope="package")
def five(backend):
    with tt.local(5, backend=backend) as cluster:
        yield cluster


@pytest.fixture
def group(five):
    """Makes a cluster of the first so many of five workers. The test must leave nothing on them."""
    with leaving_nothing(five):
        yield lambda count: First(five.devices[:count])


class First:
    def __init__(self, devices):
        self.devices = devices

    def sharded(self, dim=0, sizes=None):
        return sharded(tuple(self.devices), dim, sizes)
