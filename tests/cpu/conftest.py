import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quiet_floating_point():
    """The backend calls its ops with floating-point warnings off."""
    with np.errstate(all="ignore"):
        yield
