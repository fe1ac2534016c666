"""What benchmarks/kernels.py measures.

A case builds its inputs from one vector of normal draws, with calls that PyTorch and teletensor
share, so both get the same bits without a second upload.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

SOURCE_LENGTH = 2**28

# The normal deviate that this share of draws exceeds.
THRESHOLDS = {0.01: 2.3263, 0.1: 1.2816, 0.5: 0.0, 0.999: -3.0902}


class Case(NamedTuple):
    group: str
    label: str
    inputs: Callable[[Any, Any], list[Any]]  # From a library and the draws.
    call: Callable[..., Any]  # From a library and the inputs.


def draws(lib: Any, source: Any, shape: tuple[int, ...], kind: str) -> Any:
    """`kind` is a dtype, a layout or a pattern of values; "" is contiguous float32."""
    count = math.prod(shape)
    flat = source[:count]
    if kind == "misaligned":
        return source[1 : count + 1].view(shape)
    if kind == "transposed":
        return flat.view(*shape[:-2], shape[-1], shape[-2]).transpose(-1, -2)
    if kind in ("ascending", "descending"):
        ramp = lib.arange(count, device=source.device)
        flat = (ramp if kind == "ascending" else -ramp).float()
    elif kind == "all equal":
        flat = flat * 0 + 1
    elif kind == "shared bits":
        flat = flat + 65536
    elif kind.startswith("int"):
        flat = (flat * (16 if kind == "int8" else 4096)).to(getattr(lib, kind))
    elif kind:
        flat = flat.to(getattr(lib, kind))
    return flat.view(shape)


def _plain(group: str, shape: Any, kind: str, detail: str, call: Callable[..., Any]) -> Case:
    label = " ".join(filter(None, [str(shape), kind, detail]))
    return Case(group, label, lambda lib, source: [draws(lib, source, shape, kind)], call)


def topk(shape: Any, k: int, dim: int = -1, kind: str = "") -> Case:
    return _plain("topk", shape, kind, f"k={k} dim {dim % len(shape)}", lambda _, x: x.topk(k, dim))


def reduction(shape: Any, dim: Any = None, kind: str = "", name: str = "var") -> Case:
    detail = "" if dim is None else f"dim {dim}"
    return _plain(name, shape, kind, detail, lambda _, x: getattr(x, name)(dim))


def nonzero(shape: Any, share: float, kind: str = "") -> Case:
    def inputs(lib: Any, source: Any) -> list[Any]:
        marks = (source[: math.prod(shape) + 1] > THRESHOLDS[share]).float()
        return [draws(lib, marks, shape, kind)]

    label = " ".join(filter(None, [str(shape), kind, f"{share:.1%} set"]))
    return Case("nonzero", label, inputs, lambda _, x: x.nonzero())


def pooling(shape: Any, kernel: int, stride: int, kind: str = "", pad: int = 0) -> Iterator[Case]:
    window = ([kernel] * 2, [stride] * 2, [pad] * 2)

    def functional(lib: Any) -> Any:
        return lib.nn.functional if lib.__name__ == "torch" else lib

    def forward(lib: Any, source: Any) -> list[Any]:
        return [draws(lib, source, shape, kind)]

    def backward(lib: Any, source: Any) -> list[Any]:
        (x,) = forward(lib, source)
        pooled = functional(lib).max_pool2d(x, *window, ceil_mode=True, return_indices=True)
        return [*pooled, x]

    def max_forward(lib: Any, x: Any) -> Any:
        return functional(lib).max_pool2d(x, *window, ceil_mode=True)

    def avg_forward(lib: Any, x: Any) -> Any:
        return functional(lib).avg_pool2d(x, *window, ceil_mode=True)

    def max_backward(lib: Any, grad: Any, indices: Any, x: Any) -> Any:
        if lib.__name__ == "torch":
            aten = lib.ops.aten.max_pool2d_with_indices_backward
            return aten(grad, x, *window, [1, 1], True, indices)
        return lib.max_pool2d_backward(grad, indices, shape, *window, ceil_mode=True)

    def avg_backward(lib: Any, grad: Any, indices: Any, x: Any) -> Any:
        if lib.__name__ == "torch":
            return lib.ops.aten.avg_pool2d_backward(grad, x, *window, True, True, None)
        return lib.avg_pool2d_backward(grad, shape, *window, ceil_mode=True)

    where = " ".join(filter(None, [str(shape), kind, f"kernel {kernel} stride {stride}"]))
    yield Case("pooling", f"max {where}", forward, max_forward)
    yield Case("pooling", f"average {where}", forward, avg_forward)
    yield Case("pooling", f"max backward {where}", backward, max_backward)
    yield Case("pooling", f"average backward {where}", backward, avg_backward)


def _reductions(cut: int, name: str) -> Iterator[Case]:
    one_dim_only = name.startswith("arg")
    for shape, dim, kind in [
        ((2**28 // cut,), None, ""),
        ((16384 // cut, 16384), 1, ""),
        ((16384 // cut, 16384), 0, ""),
        ((16384 // cut, 16384), 0, "float16"),
        ((2**22 // cut, 64), 0, ""),
        ((2**22 // cut, 64), 1, ""),
        ((256 // cut, 256, 56, 56), (0, 2, 3), ""),
    ]:
        if not (one_dim_only and isinstance(dim, tuple)):
            yield reduction(shape, dim, kind, name)


def main_set(cut: int) -> Iterator[Case]:
    """The 27 headline cases, with each first dimension divided by `cut`."""
    yield topk((2**28 // cut,), 100)
    yield topk((1024 // cut, 131072), 50)
    yield topk((1024 // cut, 131072), 50, kind="float16")
    yield topk((64 // cut, 2**21), 2048)
    yield topk((16384 // cut, 8192), 10)
    yield topk((16384 // cut, 8192), 10, dim=0)
    yield topk((2**20 // cut, 128), 8)
    yield from _reductions(cut, "var")
    yield nonzero((2**28 // cut,), 0.01)
    yield nonzero((2**28 // cut,), 0.5)
    yield nonzero((16384 // cut, 16384), 0.01, "bool")
    yield nonzero((16384 // cut, 16384), 0.5, "bool")
    yield nonzero((512 // cut, 512, 512), 0.1)
    yield from pooling((256 // cut, 96, 55, 55), 3, 2)
    yield from pooling((128 // cut, 64, 112, 112), 2, 2)


def other_reductions(cut: int) -> Iterator[Case]:
    for name in ("sum", "mean", "amin", "amax", "argmin", "argmax"):
        yield from _reductions(cut, name)


def sweep(cut: int) -> Iterator[Case]:
    """Awkward sizes, layouts, dtypes and values, from 16 MiB of input up. It ignores `cut`."""
    layouts, floats = ["misaligned", "transposed"], ["bfloat16", "float64"]
    patterns = ["ascending", "descending", "all equal", "shared bits"]
    integers = ["int8", "int32", "int64"]
    long, square, short = (16_777_259,), (4099, 4111), (453_451, 37)
    for shape, ks in [
        (long, [1, 1000, 100_003, long[0] // 2]),
        ((61, 275_003), [1, 33, 5000, 137_501]),
        (square, [1, 7, 257, 2055]),
        ((33_391, 503), [3, 64, 251]),
        (short, [1, 5, 18]),
        ((1031, 4099), [10]),
        ((4_194_319,), [100]),
    ]:
        yield from (topk(shape, k) for k in ks)
    yield from (topk(square, k, dim=0) for k in (1, 31, 2049))
    yield from (topk(short, 5, dim=0), topk((67, 2003, 127), 11, dim=1))
    for kind in layouts + floats + integers + patterns:
        yield from (topk(square, 20, kind=kind), topk(short, 5, kind=kind))
        yield topk((3, 5_592_407), 500, kind=kind)
    for kind in ["", *layouts, *floats]:
        for shape in (square, short, (3, 5_592_407)):
            yield from (reduction(shape, dim, kind) for dim in (0, 1))
    yield from (reduction(shape) for shape in (long, (4_194_319,)))
    yield from (reduction((67, 2003, 127), dim) for dim in (1, (0, 2)))
    for kind in ["", "bool", *layouts, *floats, *integers]:
        yield from (nonzero(square, share, kind) for share in (0.01, 0.5))
    yield from (nonzero(shape, 0.999) for shape in (long, (4_194_319,), (13, 17, 19, 61, 67)))
    for kind in ["", *layouts, *floats]:
        yield from pooling((31, 67, 89, 97), 3, 2, kind, pad=1)
    yield from pooling((509, 673, 7, 7), 7, 1)
    yield from pooling((1, 3, 2381, 2357), 5, 3)
    yield from pooling((17, 61, 67, 61), 3, 1, pad=1)


def calls(cut: int) -> Iterator[Case]:
    """Where the cost of a call shows: sampling a token, and counts that the master waits for."""
    yield topk((32, 128_256), 50)
    yield topk((1, 128_256), 50, kind="bfloat16")
    yield nonzero((190_000_000 // cut,), 0.01)
    yield nonzero((9001 // cut, 12_007), 0.1, "float16")
    yield nonzero((301 // cut, 499, 1001), 0.1, "bool")
    yield nonzero((8191 // cut, 12_289), 0.01, "transposed")
    yield nonzero((60_000_001 // cut,), 0.5, "int64")


SETS = {"main": main_set, "calls": calls, "reductions": other_reductions, "sweep": sweep}
