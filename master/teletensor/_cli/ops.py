"""`teletensor topk`, `var` and `nonzero`"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

import teletensor as tt
from teletensor._cli import options, source
from teletensor_protocol.blocks import runs
from teletensor_protocol.formats import common, draft

_DEFAULT_K = 10
_ROWS_FETCHED = 1 << 16


class Answer(NamedTuple):
    tensors: dict[str, tt.Tensor]  # What is saved.
    headings: list[str]
    rows: Iterator[Iterable[object]]  # What is printed. Nothing is fetched before it is wanted.


Op = Callable[[tt.Tensor, argparse.Namespace], Answer]


def add_to(commands: options.Commands) -> None:
    add = _command(
        commands, "topk", _topk, "the largest or smallest elements along a dimension"
    ).add_argument
    add("-k", type=int, help=f"how many (default: {_DEFAULT_K}, or all if there are fewer)")
    add("--dim", type=int, default=-1, help="along which dimension (default: the last)")
    add("--smallest", action="store_true", help="instead of the largest")

    add = _command(commands, "var", _var, "the variance").add_argument
    add("--dim", type=int, action="append", help="may be repeated (default: over all dimensions)")
    add(
        "--correction",
        type=float,
        default=1.0,
        metavar="N",
        help="divide by the count less this (default: 1)",
    )

    _command(commands, "nonzero", _nonzero, "the coordinates of the elements that are not zero")


def _command(commands: options.Commands, name: str, op: Op, what: str) -> argparse.ArgumentParser:
    details = f"Prints or saves {what}, for a file or a published name."
    parser = commands.add_parser(name, help=f"print or save {what}", description=details)
    parser.add_argument(
        "-o",
        "--output",
        type=partial(_output, holds_one=op is not _topk),
        metavar="FILE",
        help="save the result on this machine, instead of printing it",
    )
    source.add_to(parser)
    parser.set_defaults(run=partial(_run, op))
    return parser


def _output(path: str, *, holds_one: bool) -> str:
    """Refuses now what would otherwise be refused after all of the work."""
    try:
        suffix = draft.format_to_write(path)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if suffix == common.NPY and not holds_one:
        raise argparse.ArgumentTypeError("values and indices need a .npz or .safetensors file")
    if not os.path.isdir(folder := os.path.dirname(os.path.expanduser(path)) or "."):
        raise argparse.ArgumentTypeError(f"there is no folder {folder!r}")
    return path


def _run(op: Op, args: argparse.Namespace) -> int:
    with source.opened(args) as x:
        tensors, headings, rows = op(x, args)
        if args.output is None:
            if sys.stdout.isatty():
                print(*headings, sep="\t")
            sys.stdout.writelines("\t".join(map(str, row)) + "\n" for row in rows)
        elif common.format_of(args.output) == common.NPY:
            (lone,) = tensors.values()
            tt.save(lone, args.output)
        else:
            tt.save(tensors, args.output)
    return 0


def _topk(x: tt.Tensor, args: argparse.Namespace) -> Answer:
    k = args.k
    if k is None:  # It is for topk to refuse a dim that is out of range.
        k = min(_DEFAULT_K, x.shape[args.dim]) if -x.ndim <= args.dim < x.ndim else 1
    values, indices = x.topk(k, args.dim, largest=not args.smallest)

    def rows() -> Iterator[Iterable[object]]:
        if x.ndim == 0:
            yield [values.scalar()]
            return
        dim = args.dim % x.ndim
        found, places = (np.moveaxis(each.numpy(), dim, -1) for each in (values, indices))
        for (*others, _), value, place in zip(
            np.ndindex(found.shape), found.flat, places.flat, strict=True
        ):
            yield *others[:dim], place, *others[dim:], value

    return Answer({"values": values, "indices": indices}, [*_dims(range(x.ndim)), "value"], rows())


def _var(x: tt.Tensor, args: argparse.Namespace) -> Answer:
    if not (x.is_floating_point() or x.is_complex()):
        x = x.double()
    # A variance soon overflows float16, and NumPy's formats cannot hold bfloat16.
    dtype = tt.float32 if x.dtype in (tt.float16, tt.bfloat16) else None
    result = x.var(args.dim, correction=args.correction, dtype=dtype)

    def rows() -> Iterator[Iterable[object]]:
        for at, value in np.ndenumerate(result.numpy()):
            yield *at, value

    kept = [dim for dim in range(x.ndim) if args.dim and not {dim, dim - x.ndim} & {*args.dim}]
    return Answer({"var": result}, [*_dims(kept), "var"], rows())


def _nonzero(x: tt.Tensor, args: argparse.Namespace) -> Answer:
    result = x.nonzero()

    def rows() -> Iterator[Iterable[object]]:
        for run in runs(len(result), _ROWS_FETCHED):
            yield from result[run].tolist()

    return Answer({"nonzero": result}, _dims(range(x.ndim)), rows())


def _dims(dims: Iterable[int]) -> list[str]:
    return [f"dim{dim}" for dim in dims]
