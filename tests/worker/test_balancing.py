"""The scaling that a GPU's complex solves need, on whichever backend the tests use."""

import numpy as np
import pytest

from teletensor_worker.backends.choice import open_backend
from teletensor_worker.ops import balancing, lapack


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([[1e20, 1], [1e20, -1]], [[1e-30, 1, 0], [-1e-30, -1, 0]]),
        ([[1e30, 1e-30], [1e30, -1e-30]], [[1e-30], [0]]),
        ([[1, 0], [0, 1]], [[1e37], [1e-37]]),
    ],
)
def test_a_small_right_hand_side_does_not_vanish(backend, monkeypatch, a, b):
    monkeypatch.setattr(balancing, "is_needed", lambda *_: True)
    engine = open_backend(backend, None)
    a, b = (np.array([x], np.complex64) * (1 + 1j) for x in (a, b))
    with np.errstate(all="ignore"):
        x = lapack.solve(engine, engine.xp.asarray(a), engine.xp.asarray(b))
    exact = np.linalg.solve(a.astype(np.complex128), b)
    np.testing.assert_allclose(engine.download(x)[:, 1], exact[:, 1], rtol=1e-5)
