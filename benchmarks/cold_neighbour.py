"""Shows how long one client's first calls hold up another client of the same worker.

    python benchmarks/cold_neighbour.py
    python benchmarks/cold_neighbour.py conv attention    # the cases whose names hold these words

The worker is new and has empty kernel caches. A second process asks it for one small sum after
another, and each row has the longest that it waited while the first call of that row ran.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import teletensor as tt
import teletensor.nn.functional as F

TOKEN = "a token for the benchmark"


def cases():
    x, square = tt.randn(512, 1024), tt.randn(256, 256)
    images, filters = tt.randn(8, 32, 56, 56).bfloat16(), tt.randn(64, 32, 3, 3).bfloat16()
    heads, wide = tt.randn(2, 8, 1024, 64).bfloat16(), tt.randn(2, 8, 512, 128).half()
    waves, positive = tt.randn(64, 64, dtype=tt.complex64), tt.eye(256) * 2

    @tt.compile
    def program(images, heads):
        features = F.conv2d(images, filters, stride=2).relu().float().cumsum(1)
        return features.sum() + F.scaled_dot_product_attention(heads, heads, heads).float().var()

    return {
        "a generated kernel": lambda: x.sin(),
        "topk": lambda: x.topk(5)[0],
        "median": lambda: x.median(1)[0],
        "max_pool2d": lambda: F.max_pool2d(images, 2),
        "CuPy's kernels": lambda: waves.cumprod(0),
        "unique": lambda: x.unique(),
        "matmul": lambda: x @ x.T,
        "matmul, bfloat16": lambda: heads @ heads.mT,
        "fft": lambda: tt.fft.rfft(x),
        "cholesky": lambda: tt.linalg.cholesky(positive),
        "svd": lambda: tt.linalg.svdvals(square),
        "conv2d, loading cuDNN": lambda: F.conv2d(images, filters),
        "conv2d": lambda: F.conv2d(images.float(), filters.float(), padding=1),
        "conv_transpose2d": lambda: F.conv_transpose2d(images, filters.transpose(0, 1)),
        "attention": lambda: F.scaled_dot_product_attention(wide, wide, wide, is_causal=True),
        "a program with both": lambda: program(images, heads),
    }


def keep_asking(address, pipe):
    """Answers each message with the longest wait since the one before."""
    with tt.connect(address, token=TOKEN):
        x = tt.ones(4)
        while True:
            longest = 0.0
            while not pipe.poll():
                start = time.perf_counter()
                (x + x).tolist()
                longest = max(longest, time.perf_counter() - start)
                time.sleep(0.001)
            if not pipe.recv():
                return
            pipe.send(longest)


def measure(address, words):
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    neighbour = context.Process(target=keep_asking, args=(address, theirs), daemon=True)
    neighbour.start()

    def longest_wait():
        ours.send(True)
        return ours.recv()

    with tt.connect(address, token=TOKEN) as cluster:
        (tt.ones(4) + tt.ones(4)).tolist()
        print(f"{'':24}{'first call, ms':>16}{'other waits, ms':>18}")
        for name, case in cases().items():
            if not any(word in name for word in words):
                continue
            cluster.synchronize()
            longest_wait()
            start = time.perf_counter()
            case()
            cluster.synchronize()
            seconds = time.perf_counter() - start
            print(f"{name:24}{seconds * 1e3:16.0f}{longest_wait() * 1e3:18.1f}", flush=True)
    ours.send(False)
    neighbour.join()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""], help="parts of the cases' names")
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    command = [sys.executable, "-m", "teletensor_worker", "--backend", options.backend]
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(["XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"], cache)
        env = os.environ | caches | {"TELETENSOR_TOKEN": TOKEN}
        command += ["--bind", "127.0.0.1:0", "--log-level", "warning"]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as worker:
            try:
                measure(worker.stdout.readline().split()[-1], options.words)
            finally:
                worker.terminate()


if __name__ == "__main__":
    main()
