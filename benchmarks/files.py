"""Loads a large file of each streamed format, beside that format's own library.

Each read runs in a new process, from the page cache. Ours ends when a local CPU worker has it all.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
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


def timed(read, touch_mib):
    """What `read` gives, and its seconds on the clock and on all the cores, the worker's too."""
    if touch_mib:  # In another process, so that it does not count towards our peak.
        touch = f"import numpy; numpy.ones({touch_mib} << 20, 'u1')"
        subprocess.run([sys.executable, "-c", touch], check=True)
    processes = [psutil.Process(), *psutil.Process().children()]

    def clocks():
        return np.array([time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in processes)])

    start = clocks()
    return read(), *(clocks() - start)


def measure(who, path, touch_mib):
    if who == "library":
        pieces, seconds, busy = timed(lambda: READERS[path.suffix](path), touch_mib)
        total = sum(piece.sum(dtype=np.float64) for piece in pieces)
    else:
        with tt.local(1, backend="numpy") as cluster:

            def load():
                x = tt.load(path, name="x")
                cluster.synchronize()
                return x

            x, seconds, busy = timed(load, touch_mib)
            total = x.sum(dtype=tt.float64).item()
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
    print(json.dumps([seconds, busy, peak, total]))


def compare(path, total, repeats, touch_mib):
    runs = {"library": [], "teletensor": []}
    for _ in range(repeats):
        for who, found in runs.items():
            command = [sys.executable, __file__, "--measure", who, path, str(touch_mib)]
            found.append(json.loads(subprocess.check_output(command)))
            assert found[-1][-1] == total, f"{who} read other values from {path.name}"
    (theirs, their_cpu), (ours, our_cpu) = (np.median(each, axis=0)[:2] for each in runs.values())
    peak = max(run[2] for run in runs["teletensor"])
    figures = " | ".join(f"{x:.2f}" for x in (theirs, ours, ours / theirs, our_cpu / their_cpu))
    print(f"| {path.name} | {figures} | {peak} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=WRITERS, help=f"of {', '.join(WRITERS)}")
    parser.add_argument("--mib", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--touch-first",
        action="store_true",
        help="touch free memory before each read, in a VM whose host takes it back",
    )
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure[0], Path(args.measure[1]), int(args.measure[2]))
    shape = ((args.mib << 18) // WIDTH, WIDTH)
    array = np.random.default_rng(0).integers(0, 1 << 16, shape, np.uint16).astype(np.float32)
    print("| File | Its library, s | tt.load, s | Ratio | Of CPU time | The master's peak, MiB |")
    print("|---|---|---|---|---|---|")
    touch_mib = 2 * args.mib if args.touch_first else 0
    for name in args.files:
        with tempfile.TemporaryDirectory() as folder:
            WRITERS[name](path := Path(folder, name), array)
            compare(path, array.sum(dtype=np.float64), args.repeats, touch_mib)


if __name__ == "__main__":
    main()
