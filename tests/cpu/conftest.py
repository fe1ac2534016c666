import numpy as np
import pytest

from teletensor_worker.backends.cpu import tiling


@pytest.fixture(autouse=True)
def quiet_floating_point():
    """The backend calls its ops with floating-point warnings off."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "TILE", 48)
    monkeypatch.setattr(tiling, "MIN_LENGTH", 4)
    monkeypatch.setattr(tiling, "MIN_RUN", 3)
    tiling.plan.cache_clear()
    yield
    tiling.plan.cache_clear()
