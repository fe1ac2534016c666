"""Runs the samples of PyTorch's own op tests through the functions of the same names here.

`python -m tests.ops.op_db [--sharded] [name ...]` runs every sample, and reports on each entry.
"""

import argparse
import collections
import functools
import types
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import teletensor as tt

IN_PLACE_ONLY = ("cauchy", "exponential", "geometric", "log_normal", "uniform")
# PyTorch's test calls these through a lambda that makes or reorders the arguments.
WRAPPED = (
    *("einsum", "linalg.pinv/singular", "nn.functional.embedding", "pca_lowrank", "polygamma"),
    *("special.polygamma", "svd_lowrank", "where"),
)
# Only the shapes of these can be compared.
UNPREDICTABLE = (
    *IN_PLACE_ONLY,
    *("bernoulli", "empty", "multinomial", "new_empty", "normal", "rand", "resize_"),
    *("nn.functional.dropout", "nn.functional.alpha_dropout", "nn.functional.feature_alpha"),
)


def _product_of_svd(u, s, v, *, adjoint):
    count = s.shape[-1]
    v = v[..., :count].mT.conj() if adjoint else v[..., :count, :]
    return [(u[..., :count] * s[..., None, :]) @ v, s]


def _eigenvalues(values, *vectors):
    return [np.sort(values.real), np.sort(values.imag)]


# Results that are not unique are compared through something that is.
CANONICAL = {
    "linalg.svd": functools.partial(_product_of_svd, adjoint=False),
    **dict.fromkeys(
        ["svd", "svd_lowrank", "pca_lowrank"], functools.partial(_product_of_svd, adjoint=True)
    ),
    "linalg.eigh": lambda values, vectors: [vectors * values[..., None, :] @ vectors.mT.conj()],
    "linalg.eig": _eigenvalues,
    "linalg.eigvals": _eigenvalues,
    # Of equal elements, any may be the one that is picked.
    **dict.fromkeys(
        ["kthvalue", "median", "mode", "nanmedian", "sort", "topk"], lambda values, *_: [values]
    ),
}


class Verdict(NamedTuple):
    kind: str  # "passed", "missing", "refused", "wrong", or "skipped" if PyTorch's CPU cannot.
    detail: str = ""


def full_name(entry):
    return f"{entry.name}/{entry.variant_test_name}".rstrip("/")


ENTRIES = {full_name(entry): entry for entry in op_db}


def ours(entry):
    """The function or method of the entry's name. It is None if there is none."""
    name = entry.name + "_" * (entry.name in IN_PLACE_ONLY or full_name(entry) == "normal/in_place")
    try:
        found = functools.reduce(getattr, name.split("."), tt)
    except AttributeError:
        found = None
    found = found if callable(found) else getattr(tt.Tensor, name, None)
    if found is None or not (full_name(entry).startswith(WRAPPED) or isinstance(found, property)):
        return found
    scope = {"torch": tt, "wrapper_set_seed": lambda op, *args, **kwargs: op(*args, **kwargs)}
    return types.FunctionType(entry.op.__code__, scope, closure=entry.op.__closure__)


def upload(value, device):
    if isinstance(value, torch.dtype | torch.memory_format):
        return getattr(tt, str(value).removeprefix("torch."), value)
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if isinstance(value, torch.Size):
        return tuple(value)
    if isinstance(value, torch.nn.PairwiseDistance):
        return functools.partial(tt.pairwise_distance, p=value.norm, eps=value.eps)
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        raise TypeError("this test uploads only strided tensors")
    if not isinstance(device, tt.Device) or value.is_conj() or not value.numel():
        return tt.tensor(value, device=device)
    whole = value.as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
    return tt.tensor(whole, device=device).as_strided(
        value.shape, value.stride(), value.storage_offset()
    )


def arrays(results):
    def array(result):
        if isinstance(result, torch.Tensor):
            result = result.to_dense().resolve_conj().resolve_neg()
            return (result.float() if result.dtype == torch.bfloat16 else result).numpy()
        if isinstance(result, tt.Tensor):
            result = (result.to_dense() if result.is_sparse else result).numpy()
            return result.astype(np.float32) if result.dtype == tt.bfloat16 else result
        return np.asarray(result)

    leaves = tree_leaves(results, is_leaf=lambda x: isinstance(x, tt.Tensor))
    return [array(leaf) for leaf in leaves if leaf is not None]


def _is_random(entry, sample):
    training = sample.kwargs.get("training", "rrelu" not in entry.name)
    if "rrelu" in entry.name:
        return training
    if "multi_head" in entry.name:
        return training and sample.args[9] > 0
    if entry.name.endswith("lowrank"):  # Only then is the rank above the one asked for.
        return sample.kwargs.get("M") is not None
    if "fractional" in entry.name:
        return "_random_samples" not in sample.kwargs
    return entry.name.startswith(UNPREDICTABLE) or sample.kwargs.get("dropout_p", 0) > 0


def compare(entry, sample, got, wanted):
    """Only a dtype's width may differ, and the results of `lstsq` after the first."""
    if entry.name == "linalg.lstsq":
        got, wanted = got[:1], wanted[:1]
    assert [(x.shape, x.dtype.kind.replace("u", "i")) for x in got] == [
        (x.shape, x.dtype.kind.replace("u", "i")) for x in wanted
    ], f"{[(x.shape, x.dtype.name) for x in got]} for {[(x.shape, x.dtype.name) for x in wanted]}"
    if _is_random(entry, sample):
        return
    canonical = CANONICAL.get(entry.name, lambda *results: results)
    for a, b in zip(canonical(*got), canonical(*wanted), strict=True):
        if b.dtype.kind not in "fc":
            np.testing.assert_array_equal(a, b)
            continue
        scale = abs(b[np.isfinite(b)]).max(initial=1)
        tolerance = 1e-4 if min(a.itemsize, b.itemsize) > 2 else 1e-2
        np.testing.assert_allclose(a, b, 10 * tolerance, tolerance * min(scale, 100))


def samples(entry, dtype):
    torch.manual_seed(0)
    # `sample_inputs` would search the stack for its test at every sample, which takes minutes.
    return list(entry.sample_inputs_func(entry, "cpu", dtype, False))


def judge(entry, device, dtype=torch.float32, pick=lambda samples: samples):
    """An entry passes if every sample that PyTorch takes gives PyTorch's result."""
    if (function := ours(entry)) is None:
        return Verdict("missing")
    verdict = Verdict("skipped")
    for sample in pick(samples(entry, dtype)) if dtype in entry.dtypes else []:
        given = (sample.input, *sample.args), sample.kwargs
        try:
            args, kwargs = tree_map(
                lambda x: upload(x, device), given, is_leaf=lambda x: isinstance(x, torch.Size)
            )
            got = arrays(function(*args, **kwargs))
        except (TypeError, ValueError, IndexError) as error:
            got = error
        try:
            wanted = arrays(entry(*given[0], **given[1]))
        except (RuntimeError, TypeError):
            continue
        if isinstance(got, Exception):
            if verdict.kind != "refused":
                verdict = Verdict("refused", f"{got}\nfor {sample.summary()}")
            continue
        try:
            compare(entry, sample, got, wanted)
        except AssertionError as error:
            return Verdict("wrong", f"{error}\nfor {sample.summary()}")
        verdict = Verdict("passed") if verdict.kind == "skipped" else verdict
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the entries whose names contain one")
    parser.add_argument("--sharded", action="store_true", help="across three workers")
    parser.add_argument(
        "--dtype", default="float32", choices=["float32", "float64", "complex64", "int64"]
    )
    parser.add_argument("--backend", default="numpy")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    kinds = collections.defaultdict(list)
    with tt.local(3 if options.sharded else 1, backend=options.backend) as cluster:
        device = cluster.sharded() if options.sharded else cluster.devices[0]
        for name, entry in ENTRIES.items():
            if any(part in name for part in options.names or [""]):
                try:
                    kind, detail = judge(entry, device, getattr(torch, options.dtype))
                except Exception as error:
                    kind, detail = "wrong", repr(error)
                kinds[kind].append(name)
                if detail:
                    print(f"{name} is {kind}: {' '.join(detail.split())}", flush=True)
    print("missing:", *kinds["missing"])
    print({kind: len(names) for kind, names in kinds.items()})
    raise SystemExit(bool(kinds["wrong"]))


if __name__ == "__main__":
    main()
