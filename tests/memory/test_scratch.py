"""Scratch memory stays within the unused part of the limit and 64 MiB."""

import platform
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor.nn import functional, grad

LIMIT = 256 << 20
COUNT = 1 << 23


def views(x):
    """Images that take eight times as much as `x` once they are packed."""
    return x.view(32, 1, 512, -1).expand(-1, 8, -1, -1)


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
    "conv of one row": lambda x: functional.conv2d(x.view(1, 1, 1, -1), tt.ones(1, 1, 1, 9)),
    "conv of a view": lambda x: functional.conv2d(views(x), tt.ones(1, 8, 3, 3)),
    "conv of a view of one image": lambda x: functional.conv2d(
        x.view(1, 1, 4096, -1).expand(1, 8, -1, -1), tt.ones(1, 8, 3, 3)
    ),
    "transposed conv of a view": lambda x: functional.conv_transpose2d(
        views(x), tt.ones(8, 1, 3, 3)
    ),
    "gradient of filters": lambda x: grad.conv2d_weight(views(x), (8, 8, 1, 1), views(x)),
    "quantile": lambda x: x.view(-1, 4).nanquantile([0.1, 0.5], 0),
    "mode": lambda x: x.view(64, -1).mode(),
    "unique": lambda x: x.mul_(1000).round_().unique(return_counts=True),
    "isin": lambda x: tt.isin(x, x),
    "cummax": lambda x: x.cummax(0),
    "logcumsumexp": lambda x: x.view(-1, 2).logcumsumexp(0),
    "histogram": lambda x: x.histogram(50, weight=x),
    "cov": lambda x: x.view(-1, 8).T.cov(),
    "qr": lambda x: tt.linalg.qr(x.view(-1, 16)),
    "svd of two columns": lambda x: tt.linalg.svd(x[: COUNT // 4].view(-1, 2), False),
    "batch of svds": lambda x: tt.linalg.svdvals(x.view(2, -1, 16)),
    "batch of qrs": lambda x: tt.linalg.qr(x.view(2, -1, 16), "r"),
    "pinv": lambda x: tt.linalg.pinv(x.view(-1, 16)),
    "lstsq": lambda x: tt.linalg.lstsq(x.view(-1, 16)[:, 1:], x.view(-1, 16)[:, :1]),
    "cdist": lambda x: tt.cdist(x.view(-1, 2048), x.view(-1, 2048)[:256]),
}


class ResidentPeak:
    """Of a worker on the CPU, beyond what it takes with no tensors."""

    launcher = ("-m", "teletensor_worker")

    def start(self, worker):
        self._folder = Path(f"/proc/{worker.process.pid}")
        self._empty = self._status("VmRSS")

    def reset(self):
        (self._folder / "clear_refs").write_text("5")

    def read(self):
        return self._status("VmHWM") - self._empty

    def _status(self, which):
        return int(re.search(rf"{which}:\s+(\d+)", (self._folder / "status").read_text())[1]) << 10


class PoolPeak:
    """Of a worker on a GPU."""

    def __init__(self, path):
        self._peak = np.memmap(path, np.int64, "w+", shape=1)
        self.launcher = Path(__file__).with_name("watched_worker.py"), path

    def start(self, worker):
        pass

    def reset(self):
        self._peak[0] = 0

    def read(self):
        assert self._peak[0]
        return int(self._peak[0])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ops_work_in_tiles(workers, backend, tmp_path):
    peak, excesses = PoolPeak(tmp_path / "peak") if backend == "cupy" else ResidentPeak(), {}
    flags = "--memory-limit", LIMIT, "--strict-memory"
    worker = workers.start(*flags, backend=backend, launcher=peak.launcher)
    with worker.connect(timeout=60) as cluster:
        tt.linalg.svd(tt.ones(300, 300).lgamma().matmul(tt.ones(300, 300))).S.numpy()
        peak.start(worker)
        for name, op in OPS.items():
            x = tt.rand(COUNT)
            ballast = tt.ones(LIMIT - 9 * x.nbytes // 2 - (1 << 20), dtype=tt.uint8)
            cluster.synchronize()
            peak.reset()
            op(x)
            cluster.synchronize()
            excesses[name] = peak.read() - LIMIT >> 20
            del x, ballast
    assert max(excesses.values()) <= 64, excesses


@pytest.mark.gpu
@pytest.mark.slow
def test_earlier_transforms_keep_no_work_areas(workers, tmp_path):
    peak = PoolPeak(tmp_path / "peak")
    worker = workers.start("--memory-limit", LIMIT, backend="cupy", launcher=peak.launcher)
    with worker.connect(timeout=60):
        for length in range(1 << 20, (1 << 20) + 6):
            assert tt.fft.fft(tt.ones(length))[0].item() == pytest.approx(length, 1e-4)
        peak.reset()
        assert tt.ones(LIMIT, dtype=tt.uint8)[-1].item() == 1
        assert peak.read() <= LIMIT + (1 << 20)


@pytest.mark.slow
def test_a_convolution_is_the_same_with_no_room_to_pack_its_input(workers, backend):
    worker = workers.start("--memory-limit", "48MiB", "--strict-memory", backend=backend)
    with worker.connect(timeout=60):
        x = tt.randint(9, (31, 1, 256, 256)).float()
        found = functional.conv2d(x.expand(-1, 16, -1, -1), tt.ones(1, 16, 1, 1))
        assert tt.equal(found, x * 16)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_a_strict_worker_keeps_no_holes_where_tensors_were(workers):
    worker, peak = workers.start("--memory-limit", LIMIT, "--strict-memory"), ResidentPeak()
    with worker.connect(timeout=60):
        peak.start(worker)
        parts = [tt.ones(LIMIT // 32, dtype=tt.uint8) for _ in range(30)]
        del parts[:-1]
        assert tt.ones(LIMIT * 7 // 8, dtype=tt.uint8)[-1].item() == 1
        assert peak.read() <= LIMIT + (64 << 20)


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
