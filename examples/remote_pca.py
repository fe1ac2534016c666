"""Fits scikit-learn's PCA twice, unchanged: on a worker, and on this machine's CPUs.

It runs on the first worker in TELETENSOR_WORKERS, or else starts its own: on the GPU if there is
one. The default size needs 2 GiB here and 2 GiB there.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this once, when it is imported.

import argparse
import time

import numpy as np
import sklearn
from sklearn.decomposition import PCA

import teletensor as tt

COMPONENTS = 10
FITS = 4


def make_data(rows: int, columns: int) -> np.ndarray:
    """Noise, and a few hidden factors of falling strength for the PCA to find."""
    rng = np.random.default_rng(0)
    data = rng.random((rows, columns), np.float32)
    loadings = rng.standard_normal((COMPONENTS, columns), np.float32)
    loadings *= np.geomspace(1, 0.1, COMPONENTS, dtype=np.float32)[:, None]
    for block in np.array_split(data, 100):
        block += rng.standard_normal((len(block), COMPONENTS), np.float32) @ loadings
    return data


def fit(label: str, data: np.ndarray | tt.Tensor) -> np.ndarray:
    """Returns the components. Reading them is timed too, since only that waits for the worker."""
    seconds = []
    for _ in range(FITS):
        start = time.perf_counter()
        components = np.asarray(PCA(COMPONENTS).fit(data).components_)
        seconds.append(time.perf_counter() - start)
    first, *later = seconds
    print(f"fit {label}: {np.median(later):.3f} s (the first time, {first:.3f} s)")
    return components


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--columns", type=int, default=256)
    options = parser.parse_args()
    data = make_data(options.rows, options.columns)
    print(f"data: {data.shape} {data.dtype}, {data.nbytes / 2**20:.0f} MiB")

    with tt.connect() if os.environ.get("TELETENSOR_WORKERS") else tt.local(1) as cluster:
        device = cluster.devices[0]
        print(f"worker: {device.backend} on {device.hardware}, at {device.address}")
        start = time.perf_counter()
        remote = tt.tensor(data, device=device)
        cluster.synchronize()
        print(f"upload: {time.perf_counter() - start:.3f} s")

        before = cluster.stats().bytes_received
        with sklearn.config_context(array_api_dispatch=True):
            theirs = fit("on the worker", remote)
        print(f"received for each fit: {(cluster.stats().bytes_received - before) // FITS} bytes")

    ours = fit(f"here, with scikit-learn {sklearn.__version__} and NumPy", data)
    print(f"the components differ by at most {np.abs(theirs - ours).max():.1e}")


if __name__ == "__main__":
    main()
