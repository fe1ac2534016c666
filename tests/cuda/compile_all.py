"""Compiles every kernel with NVRTC, for the oldest GPUs that we support and for Hopper."""

import importlib
import itertools
import pkgutil
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from importlib import resources

from teletensor_worker import ops
from teletensor_worker.backends import cuda
from teletensor_worker.backends.cuda.compiler import compile_entries
from tests.cuda import generated_samples

CAPABILITIES = (75, 90)
BATCH = 16


def entries_by_source():
    found = defaultdict(dict)
    for module in pkgutil.iter_modules(cuda.__path__):
        module = importlib.import_module(f"{cuda.__name__}.{module.name}")
        for kernel in getattr(module, "variants", tuple)():
            found[kernel.source][kernel.entry] = None
    return {source: list(entries) for source, entries in found.items()}


def compile_batch(source, entries, capability, text):
    return len(compile_entries(source, entries, capability, text)[0])


def main():
    ops.register_all()
    entries = entries_by_source()
    folder = resources.files(cuda) / "kernels"
    if unused := {file.name for file in folder.iterdir() if file.name.endswith(".cu")} - {*entries}:
        sys.exit(f"no module lists the variants of {', '.join(unused)}")
    jobs = [
        (source, names[start : start + BATCH], capability, "")
        for (source, names), capability in itertools.product(entries.items(), CAPABILITIES)
        for start in range(0, len(names), BATCH)
    ]
    jobs += [
        (kernel.source, [kernel.entry], capability, kernel.text)
        for kernel, capability in itertools.product(generated_samples.kernels(), CAPABILITIES)
    ]
    with ProcessPoolExecutor() as pool:
        count = sum(pool.map(compile_batch, *zip(*jobs, strict=True)))
    print(f"compiled {count // len(CAPABILITIES)} kernels for each of {CAPABILITIES}")


if __name__ == "__main__":
    main()
