"""Scratch memory stays within the unused part of the limit and 64 MiB."""

import re
import sys
from pathlib import Path

import pytest

import teletensor as tt
from teletensor.nn import functional

LIMIT = 256 << 20
COUNT = 1 << 23

# What each is given is `COUNT` float32.
OPS = {
    "half bmm": lambda x: (
        (h := x[: 1 << 20].half())[: 1 << 16].view(64, 1, 1024)
        @ h.view(1024, 1024).expand(64, -1, -1)
    ),
    "scatter_": lambda x: (
        x.to(tt.uint8)
        .view(-1, 32)
        .scatter_(0, x.new_zeros(COUNT // 32, 1, dtype=tt.int64).expand(-1, 32), 1)
    ),
    "index_add_": lambda x: x.half().index_add_(
        0, x.new_zeros(COUNT // 2, dtype=tt.int32), x[::2].half()
    ),
    "cumsum": lambda x: x.cumsum(0, dtype=tt.complex64),
    "median": lambda x: x.double().median(),
    "sort": lambda x: x.sort(),
    "softmax": lambda x: x.softmax(0, dtype=tt.float64),
    "norm": lambda x: x.expand(4, -1).norm(3),
    "histc": lambda x: x.histc(),
    "masked_select": lambda x: x.expand(2, -1)[x.expand(2, -1) > 0],
    "searchsorted": lambda x: tt.searchsorted(x.view(-1, 8), x.view(-1, 8)),
    "fft": lambda x: tt.fft.fft(x.view(-1, 64), dim=0),
    "svd": lambda x: tt.linalg.svd(x.view(-1, 16), False),
    "inv": lambda x: tt.linalg.inv(x.view(-1, 8, 8) + 9 * tt.eye(8)),
    "bernoulli": lambda x: x.expand(2, -1).bernoulli(),
    "lgamma": lambda x: x.lgamma(),
    "pool": lambda x: tt.max_pool2d(x.view(1, 1, 4096, -1), 3, 1, 1, return_indices=True),
    "conv": lambda x: functional.conv2d(x.view(1, 1, 4096, -1), tt.ones(1, 1, 3, 3)),
}


def resident(pid, which):
    return int(re.search(rf"{which}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ops_work_in_tiles(workers):
    worker = workers.start("--memory-limit", LIMIT, "--strict-memory")
    pid, excesses = worker.process.pid, {}
    with worker.connect(timeout=60) as cluster:
        tt.linalg.svd(tt.ones(300, 300).lgamma().matmul(tt.ones(300, 300))).S.numpy()
        empty = resident(pid, "VmRSS")
        for name, op in OPS.items():
            x = tt.rand(COUNT)
            ballast = tt.ones(LIMIT - 9 * x.nbytes // 2 - (1 << 20), dtype=tt.uint8)
            cluster.synchronize()
            Path(f"/proc/{pid}/clear_refs").write_text("5")
            op(x)
            cluster.synchronize()
            excesses[name] = resident(pid, "VmHWM") - empty - LIMIT >> 20
            del x, ballast
    assert max(excesses.values()) <= 64, excesses


@pytest.mark.parametrize("strict", [False, True])
def test_what_cannot_be_tiled_runs_unless_the_worker_is_strict(workers, backend, strict):
    worker = workers.start(
        "--memory-limit", "32MiB", *["--strict-memory"] * strict, backend=backend
    )
    with worker.connect():
        x = tt.ones(1 << 21)
        spectrum = tt.fft.fft(x)
        if strict:
            with pytest.raises(tt.OutOfMemoryError, match=r"^fft failed .*--strict-memory leaves"):
                spectrum[0].item()
        else:
            assert spectrum[0].item() == len(x)
        del spectrum
        assert x.median().item() == 1
        with pytest.raises(tt.OutOfMemoryError, match=r"^argsort failed on"):
            x.double().argsort()[0].item()
        assert x.sum().item() == len(x)
