import numpy as np
import pytest

from teletensor_protocol import copying


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(copying, "THREADS", 4)
    monkeypatch.setattr(copying, "PIECE_BYTES", 100)
    copying._helpers.cache_clear()


@pytest.mark.parametrize("shape", [(), (0, 3), (26,), (1001,), (1, 3, 77), (2,) * 7])
def test_a_copy_in_pieces_is_a_copy(shape):
    source = np.random.default_rng(0).random(shape[::-1]).T
    out = np.zeros((*shape, 2))
    copying.copy(out[..., 0], source)
    assert np.array_equal(out[..., 0], source)
    assert not out[..., 1].any()


def test_a_helpers_error_reaches_the_caller():
    with pytest.raises(ValueError, match="broadcast"):
        copying.copy(np.zeros(401), np.zeros(402))  # The first piece fits, and the second does not.
