"""Loads a large file of each streamed format, beside that format's own library.

Each read runs in a new process, from the page cache. Ours ends when a local CPU worker has it all.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import zarr

import teletensor as tt

WIDTH = 512
CHUNK_ROWS = 2048  # 4 MiB.


def as_table(array):
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(array.ravel(), WIDTH)})


def from_table(table):
    return [chunk.flatten().to_numpy() for chunk in table["x"].chunks]


def write_hdf5(path, array, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=array, **options)


def write_arrow(path, array, compression=None):
    table, options = as_table(array), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table, CHUNK_ROWS)


def write_zarr(path, array):
    zarr.create_array(path, name="x", data=array, chunks=(CHUNK_ROWS, WIDTH))


WRITERS = {
    "plain.h5": write_hdf5,
    "lzf.h5": lambda *args: write_hdf5(*args, chunks=(CHUNK_ROWS, WIDTH), compression="lzf"),
    "zstd.zarr": write_zarr,
    "snappy.parquet": lambda path, array: pa.parquet.write_table(as_table(array), path),
    "plain.arrow": write_arrow,
    "lz4.arrow": lambda *args: write_arrow(*args, "lz4"),
}
READERS = {
    ".h5": lambda path: [h5py.File(path)["x"][...]],
    ".zarr": lambda path: [zarr.open(path)["x"][...]],
    ".parquet": lambda path: from_table(pa.parquet.read_table(path)),
    ".arrow": lambda path: from_table(pa.ipc.open_file(pa.OSFile(str(path))).read_all()),
}


def measure(who, path):
    if who == "library":
        start = time.perf_counter()
        pieces = READERS[path.suffix](path)
        seconds = time.perf_counter() - start
        total = sum(piece.sum(dtype=np.float64) for piece in pieces)
    else:
        with tt.local(1, backend="numpy") as cluster:
            start = time.perf_counter()
            x = tt.load(path, name="x")
            cluster.synchronize()
            seconds = time.perf_counter() - start
            total = x.sum(dtype=tt.float64).item()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
    print(json.dumps([seconds, peak, total]))


def compare(path, total, repeats):
    runs = {"library": [], "teletensor": []}
    for _ in range(repeats):
        for who, found in runs.items():
            command = [sys.executable, __file__, "--measure", who, path]
            found.append(json.loads(subprocess.check_output(command)))
            assert found[-1][2] == total, f"{who} read other values from {path.name}"
    theirs, ours = (statistics.median(run[0] for run in found) for found in runs.values())
    peak = max(run[1] for run in runs["teletensor"])
    print(f"| {path.name} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} | {peak} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=WRITERS, help=f"of {', '.join(WRITERS)}")
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure[0], Path(args.measure[1]))
    shape = ((args.mib << 18) // WIDTH, WIDTH)
    array = np.random.default_rng(0).integers(0, 1 << 16, shape, np.uint16).astype(np.float32)
    print("| File | Its library, s | tt.load, s | Ratio | The master's peak, MiB |")
    print("|---|---|---|---|---|")
    for name in args.files:
        with tempfile.TemporaryDirectory() as folder:
            WRITERS[name](path := Path(folder, name), array)
            compare(path, array.sum(dtype=np.float64), args.repeats)


if __name__ == "__main__":
    main()
