import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.rig import connect, start_rigged
from tests.support.proxy import Proxy
from tests.support.workers import Workers, eventually


@pytest.fixture(scope="session")
def lasting_workers(tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("faults")) as workers:
        yield workers


@pytest.fixture(scope="session")
def gate(tmp_path_factory):
    """A rigged worker's `-x` is running when `open(gate, "w")` returns, until that is closed."""
    path = tmp_path_factory.mktemp("gate") / "pipe"
    os.mkfifo(path)
    return path


@pytest.fixture(scope="session")
def lasting_worker(lasting_workers):
    return lasting_workers.start()


@pytest.fixture(scope="session")
def rigged(lasting_workers, gate):
    return start_rigged(lasting_workers, gate)


@pytest.fixture
def allocated(lasting_worker):
    """Tells how many more bytes `worker` holds. Every test must bring that back to zero."""
    with connect(lasting_worker, timeout=60) as observer:
        memory = observer.devices[0].memory
        before = memory().allocated
        yield lambda: memory().allocated - before
        eventually(lambda: memory().allocated <= before)


@pytest.fixture
def worker(lasting_worker, allocated):
    """Shared between tests, which shows that it outlives all that they do to it."""
    yield lasting_worker
    lasting_worker.thaw()


@pytest.fixture
def proxy(worker):
    with Proxy(worker.address) as proxy:
        yield proxy


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool
