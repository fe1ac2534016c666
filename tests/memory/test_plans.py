"""The tables of cuFFT's plans are kept only while the limit has room for them."""

import numpy as np
import pytest

from teletensor_protocol import dtypes
from teletensor_worker.backends.cuda import cufft
from teletensor_worker.ops import fourier, scratch
from teletensor_worker.runtime.memory import Allocator, Budget

LIMIT = 512 << 20
PRIME = 1_000_003


def test_only_a_length_with_a_large_factor_has_tables():
    assert not any(cufft.table_bytes(n, dtypes.float32) for n in (1, 127 << 17, 10**7))
    assert cufft.table_bytes(2 * PRIME, dtypes.float32) > 128 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("rival", ["a tensor", "scratch"])
def test_tables_make_way(rival, monkeypatch):
    from teletensor_worker.backends.cuda.backend import CupyBackend

    backend, budget = CupyBackend(0), Budget("the worker", LIMIT)
    allocator = Allocator(backend, budget, Budget("the client", LIMIT))
    monkeypatch.setattr(scratch.room, "budget", budget)
    monkeypatch.setattr(scratch.room, "is_strict", True)
    x, out = backend.xp.ones(PRIME, np.float32), backend.xp.empty(PRIME, np.complex64)
    cufft.plan.cache_clear()
    for _ in range(2):
        fourier.fft(backend, [out], x, dim=0, n=PRIME, norm="forward", inverse=False)
        allocator.allocate(1 << 20, zeroed=False)
    assert abs(out[0].item() - 1) < 1e-4
    assert cufft.plan.cache_info().misses == 1
    assert scratch.room.unused() < LIMIT - (32 << 20)
    if rival == "scratch":
        scratch.room.claim(LIMIT + (32 << 20))
    else:
        allocator.allocate(LIMIT - (32 << 20), zeroed=False)
    assert not cufft.held_bytes()
    assert scratch.room.unused() == LIMIT - budget.used
