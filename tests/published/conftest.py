import contextlib

import pytest

import teletensor as tt
from tests.published.fleet import Fleet
from tests.support.workers import Workers, eventually

LIMIT = 1 << 20
CLIENT_LIMIT = 600_000


@pytest.fixture(scope="package")
def addresses(backend, tmp_path_factory):
    """Three workers with little memory. The last has a state dir."""
    folder = tmp_path_factory.mktemp("published")
    common = ["--insecure", "--memory-limit", LIMIT, "--client-memory-limit", CLIENT_LIMIT]
    with Workers(folder) as workers:
        yield [
            workers.start(*common, *own, backend=backend, token=False).address
            for own in ([], [], ["--state-dir", folder / "state"])
        ]


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def connect(addresses):
    """Makes a client of the workers with these numbers. No memory may outlast the names."""
    with contextlib.ExitStack() as clients:

        def connect(*numbers):
            chosen = [addresses[number] for number in numbers or range(3)]
            return clients.enter_context(tt.connect(*chosen, insecure=True))

        yield connect
    with tt.connect(*addresses, insecure=True) as cluster:
        for name in cluster.published():
            cluster.unpublish(name)
        eventually(lambda: not any(device.memory().allocated for device in cluster.devices))
