"""Times the first call of each op with an empty kernel cache, on a GPU.

    python benchmarks/first_calls.py               # every case in turn, on one worker
    python benchmarks/first_calls.py cdist knn     # the cases whose names hold these words

The worker has made the inputs, so it has loaded the compiler. A case may find a kernel or a library
that an earlier one left, so name it alone to see its whole cost. The later call is for comparison.
"""

import argparse
import os
import tempfile
import time

from everyday_cases import OPS, Below, Normal, case

import teletensor as tt
from teletensor.nn import functional
from teletensor.nn._attention import Attention

MATRIX, CORPUS = Normal((1000, 3000)), Normal((100_000, 128), "float16")


def _attend(T, x):
    return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def _differentiate(T, x):
    """What a PyTorch model's backward pass calls."""
    attention = Attention(x, x, x, causal=True)
    return attention.backward(x, *attention.forward(logsumexp=True))


def _search(count, metric):
    return case(lambda T, x: T.knn(x[:count], x, 10, metric=metric), CORPUS)


CASES = {
    **OPS,
    "cdist": case(lambda T, x: T.cdist(x, x), Normal((8192, 128))),  # With no other op before it.
    "cdist, p=3": case(lambda T, x: T.cdist(x, x, p=3), Normal((1000, 128))),
    "logcumsumexp, float64": case(lambda T, x: x.logcumsumexp(1), MATRIX._replace(dtype="float64")),
    "sort flat, int64": case(lambda T, i: i.sort(0), Below(1 << 40, (1 << 20,))),
    "topk of 50": case(lambda T, x: x.topk(50), Normal((32, 128_256), "bfloat16")),
    "topk of 5,000": case(lambda T, x: x.topk(5000), Normal((1 << 20,), "float64")),
    "median of all": case(lambda T, x: x.median(), MATRIX._replace(dtype="float64")),
    "var of rows": case(lambda T, x: x.var(1), MATRIX),
    "var of columns, float16": case(lambda T, x: x.var(0), MATRIX._replace(dtype="float16")),
    "var of all, float64": case(lambda T, x: x.var(), MATRIX._replace(dtype="float64")),
    "nonzero": case(lambda T, x: x.nonzero(), MATRIX),
    "max_pool2d": case(lambda T, x: T.max_pool2d(x, 3, 2), Normal((8, 16, 55, 55))),
    "igamma": case(lambda T, x: T.igamma(x, x), MATRIX),
    "zeta": case(lambda T, x: T.special.zeta(x, x), MATRIX),
    "polygamma": case(lambda T, x: T.polygamma(2, x), MATRIX),
    "attention, float32": case(_attend, Normal((4, 8, 512, 64))),
    "attention's gradients, float32": case(_differentiate, Normal((4, 8, 512, 64))),
    "attention of 8 tokens, float32": case(_attend, Normal((4, 8, 8, 64))),
    "attention of 8 tokens, float16": case(_attend, Normal((4, 8, 8, 64), "float16")),
    "knn of 4 queries": _search(4, "l2"),
    "knn of 256 queries": _search(256, "cosine"),
}


def make(kind):
    if isinstance(kind, Below):
        return tt.randint(0, kind.high, kind.shape)
    return tt.randn(kind.shape, dtype=getattr(tt, kind.dtype))


def seconds(cluster, function, inputs):
    cluster.synchronize()
    start = time.perf_counter()
    result = function(tt, *inputs)
    cluster.synchronize()
    del result
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""], help="parts of the cases' names")
    words = parser.parse_args().words
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, CUPY_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)
        with tt.local(1, backend="cupy") as cluster:
            print(f"{cluster.devices[0].hardware:36}{'first, s':>10}{'later, s':>10}")
            for name, (kinds, function, _) in CASES.items():
                if any(word in name for word in words):
                    inputs = [*map(make, kinds)]
                    first, later = (seconds(cluster, function, inputs) for _ in range(2))
                    print(f"{name:36}{first:10.3f}{later:10.3f}", flush=True)


if __name__ == "__main__":
    main()
