import pytest


@pytest.fixture(scope="session")
def gpu():
    from teletensor_worker.backends.cuda.gpu import Gpu

    return Gpu()
