"""Times everyday ops and programs against PyTorch on the same GPU, through the public API.

    python benchmarks/everyday.py                      # all but the sweeps
    python benchmarks/everyday.py --sets programs      # plain and compiled
    python benchmarks/everyday.py softmax "x + x"      # the cases whose names hold these words

Each result is compared with PyTorch's before it is timed. A time is that of five calls and one
wait, over five, and the median of three such runs. Means are geometric.
"""

import argparse
import functools
import statistics
import sys
import time

import torch
from composed_cases import COMPOSED_OPS
from everyday_cases import OPS, PROGRAMS, VARIED_OPS, VARIED_PROGRAMS, WRITTEN_OPS, Below
from layer_cases import LAYERS
from sweep_cases import SWEPT_OPS, SWEPT_PROGRAMS

import teletensor as tt

SETS = {
    "ops": OPS,
    "programs": PROGRAMS,
    "varied-ops": VARIED_OPS,
    "written-ops": WRITTEN_OPS,
    "composed-ops": COMPOSED_OPS,
    "varied-programs": VARIED_PROGRAMS,
    "layers": LAYERS,
}
SWEEPS = {"swept-ops": SWEPT_OPS, "swept-programs": SWEPT_PROGRAMS}  # Only on request.
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
TOLERANCE = 1e-4
CALLS, RUNS = 5, 3
COMPARED_ELEMENTS = 1 << 22


class WrongResultError(Exception):
    pass


def to_torch(x):
    """Floats travel as float32 or wider, which both libraries can pass through NumPy."""
    wide = x.float() if x.dtype in (tt.float16, tt.bfloat16) else x
    return torch.from_numpy(wide.numpy()).cuda()


@functools.lru_cache(8)
def make(kind):
    """The same values on both sides."""
    if isinstance(kind, Below):
        ours = tt.randint(0, kind.high, kind.shape)
    else:
        ours = (tt.randn(kind.shape) * kind.scale).to(getattr(tt, kind.dtype))
    return ours, to_torch(ours).to(getattr(torch, ours.dtype.name))


def compare(ours, theirs, tolerance):
    """On evenly spread elements, if there are many."""
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            compare(*pair, tolerance)
        return
    name = ours.dtype.name
    if (tuple(ours.shape), f"torch.{name}") != (tuple(theirs.shape), str(theirs.dtype)):
        raise WrongResultError(f"{name} {ours.shape} against {theirs.dtype} {theirs.shape}")
    step = theirs.numel() // COMPARED_ELEMENTS | 1
    ours, theirs = to_torch(ours.flatten()[::step]).double(), theirs.flatten()[::step].double()
    error, size = (ours - theirs).norm().item(), theirs.norm().item()
    if not error <= (tolerance or TOLERANCES.get(name, TOLERANCE)) * size:
        raise WrongResultError(f"the error is {error:.3g} of {size:.3g}")


def milliseconds(function, wait, calls=CALLS, runs=RUNS):
    times = []
    for _ in range(runs):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        times.append((time.perf_counter() - start) * 1e3 / calls)
    return statistics.median(times)


def measure(case, cluster, compiled):
    """PyTorch's time, and for each of our ways its time and that of its first call."""
    ours, theirs = zip(*map(make, case.inputs), strict=True)
    peer = functools.partial(case.function, torch, *theirs)
    plain = functools.partial(case.function, tt)
    expected, found = peer(), []
    for function in [plain, tt.compile(plain)] if compiled else [plain]:
        call = functools.partial(function, *ours)
        first = milliseconds(call, cluster.synchronize, 1, 1)
        for _ in range(2):  # Later calls may take another path, as a graph's replay.
            compare(call(), expected, case.tolerance)
        found.append((milliseconds(call, cluster.synchronize), first))
    return milliseconds(peer, torch.cuda.synchronize), found


def run_set(title, cases, cluster, compiled):
    """Returns whether every result was right."""
    ways = ["plain", "compiled"][: 1 + compiled]
    heads = "".join(f"{way + ', ms':>14}{'speed':>7}{'first, s':>10}" for way in ways)
    print(f"\n{title:50}{'PyTorch, ms':>12}{heads}")
    speeds = []
    for name, case in cases.items():
        try:
            theirs, found = measure(case, cluster, compiled)
        except (WrongResultError, tt.Error) as error:
            print(f"{name:50}  FAILED: {error}", flush=True)
            continue
        speeds.append([theirs / ours for ours, _ in found])
        cells = (f"{ours:14.3f}{theirs / ours:7.2f}{first / 1e3:10.2f}" for ours, first in found)
        print(f"{name:50}{theirs:12.3f}{''.join(cells)}", flush=True)
    for label, summary in [("mean", statistics.geometric_mean), ("worst", min)]:
        cells = (f"{summary(column):21.2f}{'':10}" for column in zip(*speeds, strict=True))
        print(f"{label:62}{''.join(cells)}".rstrip())
    return len(speeds) == len(cases)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", default=[""], help="parts of the cases' names")
    parser.add_argument("--sets", nargs="+", choices=SETS | SWEEPS, default=list(SETS))
    parser.add_argument("--plain", action="store_true", help="leave out tt.compile")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    verdicts = []
    with tt.local(1, backend="cupy") as cluster:
        tt.manual_seed(0)
        for title in args.sets:
            cases = (SETS | SWEEPS)[title]
            cases = {n: c for n, c in cases.items() if any(w in n for w in args.words)}
            if cases:
                compiled = title.endswith("programs") and not args.plain
                verdicts.append(run_set(title, cases, cluster, compiled))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
