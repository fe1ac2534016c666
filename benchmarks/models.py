"""Times six models on "tt" beside "cuda", after comparing their logits and gradients.

    python benchmarks/models.py [--models llama resnet] [--sides cuda tt tt-compiled inductor]

Each side runs in a process of its own, since "tt" takes CUDA's place as PyTorch's accelerator.
With no GPU, `--small` runs tiny models beside the CPU, to show that the script works.
"""

import argparse
import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])  # transformers imports a package called `kernels`.

import torch

from benchmarks import slow_link
from benchmarks.model_cases import CASES

LOCAL = "cuda" if torch.cuda.is_available() else "cpu"
# For each side: its device, and its backend for torch.compile.
SIDES = {
    "cuda": (LOCAL, None),
    "inductor": (LOCAL, "inductor"),
    "tt": ("tt", None),
    "tt-compiled": ("tt", "teletensor"),
    "far": ("tt", None),
    "far-compiled": ("tt", "teletensor"),
}
FAR_MODELS = ("generate", "gpt2-train")
ROUND_TRIP = 0.02
LEAST_SPEED = {"tt": 0.6, "tt-compiled": 1.4}
MOST_MEMORY = 1.25
# In bfloat16 no two devices agree. So both are held against float32, and ours may be this much
# further from it than CUDA is.
MOST_ERROR = 2, 0.01


@contextlib.contextmanager
def cluster_for(side):
    import teletensor as tt
    import teletensor.torch

    if not side.startswith("far"):
        with tt.local(1):
            yield
        return
    token = os.urandom(16).hex()
    command = [sys.executable, "-m", "teletensor_worker", "--bind", "127.0.0.1:0"]
    env = os.environ | {"TELETENSOR_TOKEN": token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as worker:
        try:
            address = worker.stdout.readline().split()[-1]
            far = slow_link.detour(address, ROUND_TRIP, 1e9)
            with tt.connect(far, token=token, timeout=120):  # The proxy imports this script first.
                yield
        finally:
            worker.terminate()


def make(name, device, small, *, exact=False):
    case = CASES[name](small, LOCAL)
    case.place(device, exact=exact)
    gc.collect()
    torch.cuda.empty_cache()
    return case


def results_of(case):
    return {key: value.float().cpu() for key, value in case.results().items()}


def measure(name, side, options):
    device, backend = SIDES[side]
    module, record = getattr(torch, device), {}
    if side == "cuda":
        record["exact"] = results_of(make(name, device, options.small, exact=True))
    torch.compiler.reset()
    case = make(name, device, options.small)
    if backend:
        case.compile(backend)
    record["results"] = results_of(case)
    for _ in range(options.warmup):
        case.step()
    module.synchronize()
    if device != "cpu":
        module.reset_peak_memory_stats()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls := 1 if name == "generate" else options.calls):
            case.step()
        module.synchronize()
        times.append((time.perf_counter() - start) / calls)
    peak = module.max_memory_allocated() if device != "cpu" else float("nan")
    return record | {"seconds": statistics.median(times), "peak": peak}


def run_side(options):
    side = options.child
    with cluster_for(side) if SIDES[side][0] == "tt" else contextlib.nullcontext():
        for name in options.models:
            if name in FAR_MODELS or not side.startswith("far"):
                record = measure(name, side, options)
                torch.save(record, Path(options.folder, f"{side} {name}"))
                print(f"{side}, {name}: {record['seconds'] * 1e3:.1f} ms", file=sys.stderr)


def errors(record, exact):
    return {key: float((x - exact[key]).norm() / exact[key].norm()) for key, x in record.items()}


def report(side, records, baselines):
    """Returns whether all results were right."""
    print(f"\n{side}")
    print(f"| Model | ms | Speed | Peak memory | Error beside float32 (CUDA's) |\n{'|---' * 5}|")
    speeds, is_right = [], True
    for name, record in records.items():
        base = baselines[name]
        ours, theirs = (errors(each["results"], base["exact"]) for each in (record, base))
        is_close = all(ours[key] <= MOST_ERROR[0] * theirs[key] + MOST_ERROR[1] for key in ours)
        is_right &= is_close
        speeds.append(base["seconds"] / record["seconds"])
        rate = CASES[name].new_tokens / record["seconds"] if name == "generate" else None
        cells = [
            CASES[name].title + (f" ({rate:.0f} tokens a second)" if rate else ""),
            f"{record['seconds'] * 1e3:.1f}",
            f"{speeds[-1]:.2f}" if is_close else "WRONG",
            f"{record['peak'] / base['peak']:.2f}"
            + " (over)" * (record["peak"] > MOST_MEMORY * base["peak"]),
            ", ".join(f"{key} {ours[key]:.2g} ({theirs[key]:.2g})" for key in ours),
        ]
        print("|", " | ".join(cells), "|")
    if speeds and is_right:
        target = f" (at least {LEAST_SPEED[side]})" if side in LEAST_SPEED else ""
        print(f"Geometric mean of speed: {statistics.geometric_mean(speeds):.2f}{target}")
    return is_right


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--sides",
        nargs="+",
        choices=SIDES,
        default=[side for side in SIDES if side != "inductor"],
        help=f"the far ones have a link with a round trip of {ROUND_TRIP * 1e3:.0f} ms",
    )
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--calls", type=int, default=5, help="for each wait")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return run_side(options)
    if LOCAL == "cpu" and not options.small:
        parser.error("there is no GPU here; --small runs without one")
    succeeded, records = True, {}
    with tempfile.TemporaryDirectory() as folder:
        for side in dict.fromkeys(["cuda", *options.sides]):
            command = [sys.executable, __file__, *sys.argv[1:], "--child", side, "--folder", folder]
            succeeded &= subprocess.run(command).returncode == 0
            paths = {name: Path(folder, f"{side} {name}") for name in options.models}
            records[side] = {name: torch.load(at) for name, at in paths.items() if at.exists()}
            succeeded &= report(side, records[side], records["cuda"])
            sys.stdout.flush()
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
