"""Runs PyTorch's own op tests on "tt", and compares values and gradients with the CPU's.

`python -m tests.torch_device.op_db [--part 0/4] [--samples N] [--dtype float32] [name ...]`
reports on each entry that does not pass.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import random
import traceback
import types
import warnings
from typing import NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import teletensor as tt
import teletensor.torch

ENTRIES = {f"{each.name}/{each.variant_test_name}".rstrip("/"): each for each in op_db}


class Verdict(NamedTuple):
    kind: str  # "passed", "missing", "refused", "wrong", or "skipped" if the CPU cannot run it.
    detail: str = ""


def _rebuilt_from_svd(u, s, vh):
    count = s.shape[-1]
    return s, (u[..., :count] * s[..., None, :]) @ vh[..., :count, :]


def _spectrum(values, *vectors):
    return values.real.sort().values, values.imag.sort().values


# Results that are not unique are compared, and differentiated, through something that is.
_CANONICAL = {
    "linalg.svd": _rebuilt_from_svd,
    **dict.fromkeys(
        ["svd", "svd_lowrank", "pca_lowrank"], lambda u, s, v: _rebuilt_from_svd(u, s, v.mH)
    ),
    "linalg.eigh": lambda values, vectors: (values, vectors.abs()),
    "linalg.eig": _spectrum,
    "linalg.eigvals": _spectrum,
    "linalg.lstsq": lambda solution, *rest: solution,
    # After the output, these give whatever their device's backward pass needs.
    **dict.fromkeys(
        ["native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"],
        lambda output, *saved: output,
    ),
}
_PICKS_AMONG_TIES = ("kthvalue", "median", "mode", "nanmedian", "sort", "topk")
_UNPREDICTABLE = (
    *("bernoulli", "cauchy", "empty", "exponential", "geometric", "log_normal", "multinomial"),
    *("new_empty", "normal", "rand", "resize_", "uniform"),
)


def _is_unpredictable(entry, sample):
    """Then only shapes and dtypes are compared."""
    name, options = entry.name.removeprefix("nn.functional."), sample.kwargs
    if "dropout" in name and "backward" not in name:
        return options.get("training", True) and options.get("p", 0.5) not in (0, 1)
    if name == "multi_head_attention_forward":
        return options.get("training", True) and sample.args[9] > 0
    if name.startswith("fractional"):
        return "_random_samples" not in options
    if name == "rrelu":
        return options.get("training", False)
    return name.startswith(_UNPREDICTABLE) or options.get("dropout_p", 0) > 0


def _widened(x):
    return x.double() if x.is_floating_point() else x


def _moved(value, device):
    """With the same strides, over a copy of the whole storage."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj():
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    length = value.untyped_storage().nbytes() // value.itemsize
    whole = value.detach().as_strided([length], [1], 0).to(device, copy=True)
    view = whole.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.requires_grad_(value.requires_grad)


class _DrawingOnTheCpu(torch.overrides.TorchFunctionMode):
    """The randomised factorisations can be compared only if both sides draw the same numbers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.randn:
            return function(*args, device="cpu").to(kwargs["device"], kwargs["dtype"])
        return function(*args, **kwargs or {})


def _in_place(entry, first, *args, **kwargs):
    entry.inplace_variant(first, *args, **kwargs)
    return first


def _into_out(entry, *args, **kwargs):
    out = tree_map_only(torch.Tensor, lambda x: x.new_empty(0), entry.op(*args, **kwargs))
    entry.op(*args, **kwargs, out=out)
    return out


def _other_forms(entry):
    """Entries that call the same op in place, and with `out=`."""
    for form, exists in [(_in_place, entry.inplace_variant), (_into_out, entry.supports_out)]:
        if exists:
            yield types.SimpleNamespace(name=entry.name, op=functools.partial(form, entry))


def _run(entry, sample, device, with_gradients, widen=False):
    given = (sample.input, sample.args, sample.kwargs)
    if widen:
        given = tree_map_only(torch.Tensor, _widened, given)
    first, args, kwargs = tree_map(
        lambda x: _moved(x, device), given, is_leaf=lambda x: isinstance(x, torch.Size)
    )
    if entry.name == "tensor_split":  # It takes its places from the CPU alone.
        args = sample.args
    with _DrawingOnTheCpu() if entry.name.endswith("_lowrank") else contextlib.nullcontext():
        results = entry.op(first, *args, **kwargs)
    if entry.name in _CANONICAL:
        results = _CANONICAL[entry.name](*tree_leaves(results))
    elif entry.name in _PICKS_AMONG_TIES and not isinstance(results, torch.Tensor):
        results = results[0]
    results = tree_leaves(results)
    if not with_gradients:
        return results
    inputs, outputs = (
        [x for x in tree_leaves(each) if isinstance(x, torch.Tensor) and x.requires_grad]
        for each in ((first, args, kwargs), results)
    )
    if not outputs:
        return []
    generator = torch.Generator().manual_seed(0)
    grads = [torch.randn(x.shape, generator=generator).to(x.device, x.dtype) for x in outputs]
    return torch.autograd.grad(outputs, inputs, grads, allow_unused=True, materialize_grads=True)


def _has_ties(entry, sample):
    """Which of equal elements gets the gradient is left open."""
    values = sample.input
    return entry.name in _PICKS_AMONG_TIES and len(values.detach().unique()) < values.numel()


def _compare(got, wanted, is_predictable):
    assert len(got) == len(wanted), f"{len(got)} results, not {len(wanted)}"
    for ours, theirs in zip(got, wanted, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} is not {theirs}"
        elif not is_predictable:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            # Sums lose digits in step with their largest terms, whatever the size of the result.
            finite = theirs[theirs.isfinite()]
            is_inexact = theirs.is_floating_point() or theirs.is_complex()
            scale = max(finite.abs().max().item(), 1) if is_inexact and finite.numel() else 1
            tolerance = {1: 0, 2: 2e-2}.get(theirs.itemsize, 1e-4) * is_inexact
            atol = min(tolerance * scale / 10, 1e3 * tolerance) + tolerance
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=atol, equal_nan=True)


def _home(results):
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in results]


def judge(entry, *, with_gradients, dtype=torch.float32, most=None, seed=0):
    """With `most`, only so many of its samples are run."""
    supported = entry.supported_backward_dtypes if with_gradients else entry.supported_dtypes
    if dtype not in supported("cpu") or (with_gradients and not entry.supports_autograd):
        return Verdict("skipped")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        samples = list(entry.sample_inputs("cpu", dtype, with_gradients))
        if most is not None and len(samples) > most:
            samples = random.Random(seed).sample(samples, most)
        verdicts = [Verdict("skipped")]
        few = [] if with_gradients else [each for each in samples if not each.broadcasts_input][:2]
        others = itertools.product(_other_forms(entry), few)
        for form, sample in [*((entry, each) for each in samples), *others]:
            verdicts.append(_judge_sample(form, sample, with_gradients))
            if verdicts[-1].kind == "wrong":
                break
    order = ("wrong", "refused", "missing", "passed", "skipped")
    return min(verdicts, key=lambda verdict: order.index(verdict.kind))


def _is_as_exact(got, wanted, entry, sample, with_gradients):
    """Some samples magnify rounding. Ours may be 10 times as far from float64 as the CPU's is."""
    try:
        exact = _home(_run(entry, sample, "cpu", with_gradients, widen=True))
        for ours, theirs, true in zip(got, wanted, exact, strict=True):
            if (
                not ours.is_floating_point()
                or not (ours - true).norm() <= 10 * (theirs - true).norm()
            ):
                _compare([ours], [theirs], True)
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    except (AssertionError, AttributeError, RuntimeError, ValueError):
        return False
    return True


def _judge_sample(entry, sample, with_gradients):
    try:
        wanted = _home(_run(entry, sample, "cpu", with_gradients))
    except (RuntimeError, TypeError, IndexError, ValueError, AssertionError):
        return Verdict("skipped")
    try:
        got = _home(_run(entry, sample, "tt", with_gradients))
    except Exception as error:
        kind = "missing" if isinstance(error, NotImplementedError) else "refused"
        line = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{line.filename.rpartition('/')[2]}:{line.lineno}"
        return Verdict(kind, f"{type(error).__name__} at {where}: {error}\n{sample.summary()}")
    is_open = _is_unpredictable(entry, sample) or (with_gradients and _has_ties(entry, sample))
    try:
        _compare(got, wanted, not is_open)
    except AssertionError as error:
        if not _is_as_exact(got, wanted, entry, sample, with_gradients):
            return Verdict("wrong", f"{error}\n{sample.summary()}")
    return Verdict("passed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENTRIES))
    parser.add_argument("--part", default="0/1", help="for running in several processes")
    parser.add_argument("--samples", type=int, help="at most so many for each entry")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    counts = {"values": collections.Counter(), "gradients": collections.Counter()}
    with tt.local(1, backend=options.backend):
        for name in options.names[part::parts]:
            for what, count in counts.items():
                kind, detail = judge(
                    ENTRIES[name],
                    with_gradients=what == "gradients",
                    dtype=getattr(torch, options.dtype),
                    most=options.samples,
                )
                count[kind] += 1
                if kind not in ("passed", "skipped"):
                    print(f"{name}, {what}: {kind}: {' '.join(detail.split())[:400]}", flush=True)
    for what, count in counts.items():
        print(f"{what}: {dict(count)}")


if __name__ == "__main__":
    main()
