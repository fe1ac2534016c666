"""Times topk, var, nonzero and pooling beside PyTorch and the memory floor. Needs PyTorch.

Each result is checked against PyTorch's before it is timed. The columns are milliseconds a call:

  API     a run of calls through the public API and then synchronize(), by the wall clock
  waited  the same with synchronize() after each call (the set "calls" only)
  device  one call's kernels between CUDA events, with a cold cache (GPU only)
  floor   bytes in and out, over the copy bandwidth measured in this run

With no GPU it compares the NumPy backend with single-threaded PyTorch, on inputs 16 times smaller.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from kernel_cases import SETS, SOURCE_LENGTH, Case

import teletensor as tt
from teletensor._core import dense
from teletensor_protocol.ops import UNKNOWN, Spec
from teletensor_worker import ops
from teletensor_worker.backends.choice import open_backend

ON_GPU = torch.cuda.is_available()
RUN_SECONDS = 0.05


def wall_ms(call: Callable[[], Any], synchronize: Callable[[], Any], runs: int) -> float:
    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls

    calls = min(100, 1 + int(RUN_SECONDS / run(4)))
    return 1000 * statistics.median(run(calls) for _ in range(runs))


class DeviceTimer:
    """Runs the worker's own code in this process, where CUDA events can bracket it."""

    def __init__(self) -> None:
        self.backend = open_backend("cupy", 0)
        self._cache_filler = torch.zeros(2**25, device="cuda")

    def ms(self, call: Callable[[], Any]) -> float:
        times = []
        for _ in range(8):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._cache_filler.sum()
            torch.cuda._sleep(1_000_000)  # Lets the host get ahead, so that launches are hidden.
            start.record()
            call()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop))
        return statistics.median(times[1:])

    def replay(self, op: Any, layouts: Any, attrs: Any, twins: list[Any]) -> Callable[[], None]:
        """A call that the master made, on the memory of PyTorch's equal inputs."""
        xp, inputs = self.backend.xp, []
        for layout, twin in zip(layouts, twins, strict=False):
            memory = xp.cuda.UnownedMemory(twin.data_ptr(), 2**40, twin)
            layout = layout._replace(offset=0, strides=twin.stride())
            inputs.append(self.backend.viewer(layout)(xp.cuda.MemoryPointer(memory, 0)))
        specs = [Spec.of(layout) for layout in layouts]
        outputs, kernel = op.infer(specs, attrs), ops.prepare(op, self.backend, specs, attrs)

        def allocate(size: int = 0) -> list[Any]:
            return [xp.empty(spec.layout(size).shape, spec.dtype) for spec in outputs]

        sized = UNKNOWN in outputs[0].shape
        return lambda: kernel.run(allocate if sized else allocate(), list(inputs))


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def check(case: Case, ours: list[Any], inputs: list[Any], attrs: Any) -> None:
    def fetch(x: tt.Tensor) -> torch.Tensor:
        return torch.from_numpy((x.float() if x.dtype == tt.bfloat16 else x).numpy()).to(place)

    place, x = inputs[0].device, inputs[0]
    got = [fetch(result) for result in ours]
    if case.group == "topk":
        ranked = torch.sort(x, dim=attrs["dim"], descending=True, stable=True)
        wanted = [part.narrow(attrs["dim"], 0, attrs["k"]) for part in ranked]
    elif case.group == "nonzero":
        wanted = [x.nonzero()]
    else:
        wide = [each.double() if each.is_floating_point() else each for each in inputs]
        wanted = as_list(case.call(torch, *wide))
    for result, expected in zip(got, wanted, strict=True):
        if case.group == "topk" or not expected.is_floating_point():
            assert torch.equal(result.to(expected.dtype), expected), case.label
        else:
            error = 4 * max(torch.finfo(x.dtype).eps, 1e-13)
            size = 1 if case.group == "mean" else expected.abs().max().item()
            torch.testing.assert_close(result.double(), expected, rtol=error, atol=error * size)


def measure(
    case: Case, cluster: tt.Cluster, sources: Any, timer: DeviceTimer | None, runs: int, waits: bool
) -> dict[str, Any]:
    ours, theirs = case.inputs(tt, sources[0]), case.inputs(torch, sources[1])
    with mock.patch.object(dense, "issue", wraps=dense.issue) as spy:
        results = as_list(case.call(tt, *ours))
    _, _, op, layouts, _, attrs, *_ = spy.call_args.args
    check(case, results, theirs, attrs)
    moved = sum(x.nbytes for x in layouts) + sum(x.nbytes for x in results)
    del results
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    row = {
        "group": case.group,
        "label": case.label,
        "bytes": moved,
        "api": wall_ms(lambda: case.call(tt, *ours), cluster.synchronize, runs),
        "torch_api": wall_ms(lambda: case.call(torch, *theirs), wait, runs),
    }
    if waits:
        row["waited"] = wall_ms(lambda: (case.call(tt, *ours), cluster.synchronize()), str, runs)
        row["torch_waited"] = wall_ms(lambda: (case.call(torch, *theirs), wait()), str, runs)
    if timer:
        row["device"] = timer.ms(timer.replay(op, layouts, attrs, theirs))
        row["torch_device"] = timer.ms(lambda: case.call(torch, *theirs))
    return row


def print_summary(rows: list[dict[str, Any]]) -> None:
    for group in dict.fromkeys(row["group"] for row in rows):
        own = [row for row in rows if row["group"] == group]
        mean = statistics.geometric_mean
        line = f"{group:8} API {mean(r['torch_api'] / r['api'] for r in own):5.2f}x PyTorch"
        if "waited" in own[0]:
            line += f", {mean(r['torch_waited'] / r['waited'] for r in own):5.2f}x if waited for"
        if ON_GPU:
            line += f"; device {mean(r['device'] / r['floor'] for r in own):4.2f}x the floor"
            worst = min(r["torch_device"] / r["device"] for r in own)
            line += f", worst case {worst:4.2f}x as fast as PyTorch"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["main"])
    parser.add_argument("--ops", nargs="+", help="only these, such as topk or pooling")
    parser.add_argument("--runs", type=int, default=5, help="how many runs each median is of")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    cut = 1 if ON_GPU else 16
    source = torch.randn(SOURCE_LENGTH // cut + 2**22, device="cuda" if ON_GPU else "cpu")
    timer, spare = DeviceTimer() if ON_GPU else None, torch.zeros_like(source)
    copy = lambda: spare.copy_(source)  # noqa: E731
    bytes_per_ms = 2 * source.nbytes / (timer.ms(copy) if timer else wall_ms(copy, str, args.runs))
    with tt.local(1, backend="cupy" if ON_GPU else "numpy") as cluster:
        sources = tt.tensor(np.asarray(source.cpu())), source
        report = {"hardware": cluster.devices[0].hardware, "pytorch": torch.__version__}
        print(f"{report}, copying {bytes_per_ms / 1e6:.0f} GB/s")
        for name in args.sets:
            waits = name == "calls"
            kinds = ["api", *["waited"] * waits, *["device"] * ON_GPU]
            columns = ["floor", *(side + kind for kind in kinds for side in ("", "torch_"))]
            print(f"\n{name:72}", *(f"{column:>12}" for column in columns))
            rows = report[name] = []
            for case in SETS[name](cut):
                if args.ops is None or case.group in args.ops:
                    row = measure(case, cluster, sources, timer, args.runs, waits)
                    row["floor"] = row["bytes"] / bytes_per_ms
                    rows.append(row)
                    print(f"{case.group:8}{case.label:64}", *(f"{row[c]:12.3f}" for c in columns))
            print_summary(rows)
            if args.json:
                args.json.write_text(json.dumps(report))


if __name__ == "__main__":
    main()
