"""Times knn beside FlashLib and the floor, on a GPU. Needs PyTorch and FlashLib.

Each result is checked against a search in float64 before it is timed. The columns are milliseconds
a call: five calls through the public API and one wait, the median of five such runs. The floor is
the corpus's bytes over the copy bandwidth, or the products over the rate of a large float16 matmul
if that is longer, both measured in this run.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from flashlib import flash_knn

import teletensor as tt

CALLS, RUNS = 5, 5
CHECKED_QUERIES = 4
BASE_ROWS = 1000


class Case(NamedTuple):
    rows: int
    width: int
    counts: tuple[int, ...]  # Of queries.
    dtype: str = "float16"
    k: int = 10


SETS = {
    "main": [
        Case(5_000_000, 384, (1, 16, 256)),
        Case(4_000_000, 128, (64, 4096)),
        Case(1_000_000, 1024, (8, 512)),
    ],
    "others": [
        Case(2_000_000, 768, (4, 32), "bfloat16"),
        Case(10_000_000, 96, (2, 48)),
        Case(500_000, 1536, (1, 24), "float32"),
        Case(3_000_000, 256, (3, 100), k=100),
        Case(3_000_000, 300, (12, 1000), k=1),
        Case(8_000_000, 512, (1, 64), "int8"),
    ],
}


def wall_ms(call: Callable[[], object], wait: Callable[[], object]) -> float:
    def run() -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        wait()
        return 1000 * (time.perf_counter() - start) / CALLS

    call()
    wait()
    return statistics.median(run() for _ in range(RUNS))


def ceilings() -> tuple[float, float]:
    """Bytes and floating-point operations in a millisecond."""
    source, spare = torch.randn(2, 1 << 28, device="cuda")
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    copy_ms = wall_ms(lambda: spare.copy_(source), torch.cuda.synchronize)
    product_ms = wall_ms(lambda: square @ square.T, torch.cuda.synchronize)
    return 2 * source.nbytes / copy_ms, 2 * 8192**3 / product_ms


def twin_corpora(case: Case) -> tuple[tt.Tensor, torch.Tensor]:
    """Equal on both sides, with no large upload: each row is the sum of two random ones."""
    spread = 20 if case.dtype == "int8" else 1
    a, b = (spread * torch.randn(n, case.width) for n in (case.rows // BASE_ROWS, BASE_ROWS))
    a, b = (x.clamp(-63, 63).to(getattr(torch, case.dtype)) for x in (a, b))
    ours = tt.tensor(a)[:, None] + tt.tensor(b)
    return ours.reshape(-1, case.width), (a.cuda()[:, None] + b.cuda()).reshape(-1, case.width)


def check(found: tt.Tensor, queries: torch.Tensor, corpus: torch.Tensor) -> None:
    queries = queries[-CHECKED_QUERIES:].double()
    distances = torch.cat(
        [torch.cdist(queries, part.double()) for part in corpus.split(1 << 18)], 1
    )
    rows = torch.from_numpy(found[-CHECKED_QUERIES:].numpy()).cuda()
    best = distances.topk(rows.shape[1], largest=False).values
    torch.testing.assert_close(distances.gather(1, rows), best, rtol=1e-7, atol=0)


def measure(
    cluster: tt.Cluster, case: Case, count: int, ours: tt.Tensor, theirs: torch.Tensor
) -> tuple[float, float | None]:
    twins = (theirs[:1000].float().std() * torch.randn(count, case.width, device="cuda")).clamp(
        -127, 127
    )
    twins = twins.to(theirs.dtype)
    queries = tt.tensor(twins.cpu())
    check(tt.knn(queries, ours, case.k, metric="l2").indices, twins, theirs)
    our_ms = wall_ms(lambda: tt.knn(queries, ours, case.k, metric="l2"), cluster.synchronize)
    if not theirs.is_floating_point():  # FlashLib takes no int8.
        return our_ms, None
    return our_ms, wall_ms(lambda: flash_knn(twins, theirs, case.k), torch.cuda.synchronize)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    args = parser.parse_args()
    torch.manual_seed(0)
    bytes_per_ms, flops_per_ms = ceilings()
    with tt.local(1, backend="cupy") as cluster:
        print(
            f"{cluster.devices[0].hardware}: {bytes_per_ms / 1e9:.2f} TB/s, "
            f"{flops_per_ms / 1e9:.0f} TFLOP/s"
        )
        for name in args.sets:
            print(f"\n{name:40}{'queries':>8}{'ours':>10}{'FlashLib':>10}{'floor':>10}")
            leads, gaps = [], []
            for case in SETS[name]:
                ours, theirs = twin_corpora(case)
                label = f"{case.rows:,} x {case.width} {case.dtype}, k={case.k}"
                for count in case.counts:
                    our_ms, their_ms = measure(cluster, case, count, ours, theirs)
                    floor = max(ours.nbytes / bytes_per_ms, 2 * count * ours.numel() / flops_per_ms)
                    gaps.append(our_ms / floor)
                    leads += [their_ms / our_ms] if their_ms else []
                    peer = f"{their_ms:10.2f}" if their_ms else ""
                    print(f"{label:40}{count:8}{our_ms:10.2f}{peer:10}{floor:10.2f}", flush=True)
                del ours, theirs
                torch.cuda.empty_cache()
            lead, gap = map(statistics.geometric_mean, (leads, gaps))
            print(f"{lead:.2f} times FlashLib's speed, and {gap:.2f} times the floor")


if __name__ == "__main__":
    main()
