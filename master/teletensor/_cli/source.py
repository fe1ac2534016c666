"""The tensor that an op's command line names: in files, or published."""

import argparse
import contextlib
import os
from collections.abc import Collection, Iterator

import teletensor as tt
from teletensor._cli import options
from teletensor._files import local, remote_load
from teletensor_protocol.formats import common, patterns

_LEASE = 30.0  # Enough to ride out a dropped connection. Nobody comes back to a command that died.
_NAMES_SHOWN = 20


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("source")
    add = group.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="a file that tt.load reads, part files to join on dim 0, or a published name",
    )
    add("--name", help="which tensor, where there are several")
    add(
        "--shard-dim",
        type=int,
        default=0,
        metavar="DIM",
        help="where a file is cut between several workers (default: 0)",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--remote", action="store_true", help="FILE is under the workers' --data-dir")
    add("--published", action="store_true", help="FILE is a published name, whatever it looks like")
    options.add_connection(parser, timeout=10.0)


@contextlib.contextmanager
def opened(args: argparse.Namespace) -> Iterator[tt.Tensor]:
    """Its cluster is closed afterwards."""
    if args.published and len(args.files) > 1:
        raise ValueError("--published takes one name")
    is_file = args.remote or len(args.files) > 1 or _looks_like_a_file(args.files[0])
    is_published = args.published or not is_file
    addresses = options.addresses(args.workers)
    if addresses or is_published or args.remote:
        names = map(str, addresses or [options.THIS_MACHINE])
        cluster = tt.connect(*names, insecure=args.insecure, timeout=args.timeout, lease=_LEASE)
    else:
        cluster = tt.local()
    with cluster:
        yield _get(cluster, args) if is_published else _load(cluster, args)


def _looks_like_a_file(text: str) -> bool:
    """A published name may end like a file of any format but the first three."""
    if text.lower().endswith(common.SUFFIXES) or patterns.is_pattern(text):
        return True
    path = os.path.expanduser(text)
    return os.path.isfile(path) or (common.format_of(path) is not None and os.path.exists(path))


def _get(cluster: tt.Cluster, args: argparse.Namespace) -> tt.Tensor:
    (name,) = args.files
    try:
        found: tt.Tensor | dict[str, tt.Tensor] = cluster.get(name)
    except KeyError:
        raise LookupError(f"{name!r} is neither a file here nor a published name") from None
    if isinstance(found, dict):
        return found[_pick(name, found, args.name)]
    _pick(name, None, args.name)
    return found


def _load(cluster: tt.Cluster, args: argparse.Namespace) -> tt.Tensor:
    devices = cluster.devices
    device = cluster.sharded(args.shard_dim) if len(devices) > 1 else devices[0]
    # Only the headers, since a file of several tensors may be far too large to load whole.
    with contextlib.closing(
        remote_load.FileSource(device) if args.remote else local.FileSource()
    ) as file_source:
        file = file_source.describe(args.files[:1])[0]
    names = [
        name for name, each in file.tensors.items() if name == args.name or not each.is_optional
    ]
    name = _pick(file.path, None if file.is_nameless else names, args.name)
    found = tt.load(args.files, name=name or None, device=device, remote=args.remote)
    return found[name] if isinstance(found, dict) else found


def _pick(source: str, names: Collection[str] | None, wanted: str | None) -> str:
    """The name of the tensor that is meant. `names` is None for a tensor that has none."""
    if names is None:
        if wanted is not None:
            raise ValueError(f"{source} is one tensor, which has no name; leave out --name")
        return ""
    if wanted is not None and wanted in names:
        return wanted
    if wanted is None and len(names) == 1:
        return next(iter(names))
    if not names:
        raise ValueError(f"{source} holds no tensor")
    shown = [repr(name) for name in names]
    if len(shown) > _NAMES_SHOWN:
        shown[_NAMES_SHOWN:] = [f"and {len(shown) - _NAMES_SHOWN} more"]
    problem = "holds several tensors" if wanted is None else f"has no tensor {wanted!r}"
    raise ValueError(f"{source} {problem}; give --name one of {', '.join(shown)}")
