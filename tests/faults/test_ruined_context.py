"""A kernel that writes to a stray address ruins its CUDA context for good."""

import numpy as np
import pytest

import teletensor as tt
from tests.faults.rig import connect, start_rigged

# Each reaches CUDA by another road: the runtime, the driver, cuBLAS, the pool, or none.
NEXT_CALLS = {
    "nothing": lambda x: None,
    "read": lambda x: x.numpy(),
    "upload": lambda x: tt.tensor(np.ones(2**20, np.float32), device=x.device),
    "ufunc": lambda x: x + 1,
    "own kernel": lambda x: x.nonzero(),
    "matmul": lambda x: x @ x,
    "resize": lambda x: x.resize_(2**28),
}


@pytest.mark.gpu
@pytest.mark.parametrize("next_call", NEXT_CALLS)
def test_the_worker_tells_its_clients_and_exits_non_zero(workers, gate, next_call):
    worker = start_rigged(workers, gate, backend="cupy")
    ruined = pytest.raises(tt.WorkerLostError, match=r"CUDA context was ruined .*illegal")
    with connect(worker, timeout=10) as bystander:
        theirs = tt.ones(3)
        bystander.synchronize()
        with connect(worker, timeout=10) as culprit:
            x = tt.ones(4, 4)
            with ruined:
                x.eq(8)
                NEXT_CALLS[next_call](x)
                worker.process.wait(60)
                culprit.synchronize()
        assert worker.process.wait(60) == 1
        with ruined:
            theirs.numpy()
    assert "Traceback" not in worker.log()
