"""Runs a function of PyTorch's tensors as a program, which is traced once for each signature.

An ATen op, a list of them from an optimizer and a graph from `torch.compile` are all run so.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch.utils._pytree import TreeSpec, tree_flatten

import teletensor as tt
from teletensor._client import recording
from teletensor._client.session import Storage
from teletensor._core import tracing
from teletensor._core.dense import Dense
from teletensor._core.device import Device
from teletensor._core.dispatch import call
from teletensor.torch import _errors, _private, _tensors
from teletensor.torch._private import NAME, TensorFactory
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import elementwise

T = TypeVar("T")

Args: TypeAlias = Sequence[Any]
Kwargs: TypeAlias = Mapping[str, Any]
# Takes the arguments with teletensor's tensors in place of PyTorch's, and gives such tensors, in
# tuples and lists. It must hold on to no tensor, since it is kept.
Body: TypeAlias = Callable[[Args, Kwargs], Any]
Prepare: TypeAlias = Callable[[Args, Kwargs, Device], Body]

MAX_SIGNATURES = 2048  # For each op.


class _Scan:
    """One call's arguments, split into what a program depends on and what it is run with."""

    __slots__ = ("device", "is_traceable", "key", "numbers", "offsets", "storages", "tensors")

    def __init__(self, settings: object) -> None:
        self.key: list[object] = [settings]
        self.tensors: list[torch.Tensor] = []
        self.storages: list[Storage] = []
        self.offsets: list[int] = []
        self.numbers: list[float] = []
        self.device: Device | None = None
        self.is_traceable = True

    def add(self, value: Any, varies: bool) -> None:
        if isinstance(value, torch.Tensor):
            try:
                remote = value.untyped_storage()._remote
            except AttributeError:
                return self._add_foreign(value)
            if remote.device is not self.device:
                self._place(remote.device)
            self.key += value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
            self.tensors.append(value)
            self.storages.append(remote.storage)
            self.offsets.append(value.storage_offset())
        elif isinstance(value, list | tuple):
            self.key.append((len(value),))
            for each in value:
                self.add(each, varies)
        elif varies and _can_vary(value):
            self.key.append(type(value))
            self.numbers.append(value)
        elif type(value) is int or value is None:
            self.key.append(value)
        elif isinstance(value, float | bool | complex):
            self.key.append(repr(value))  # Equality would confuse 1.0 with 1, and 0.0 with -0.0.
        elif isinstance(value, torch.device):
            self._place(_tensors.worker_of(value))
        elif isinstance(value, torch.Generator):
            self.key.append(torch.Generator)
            self.is_traceable = False
        else:
            self.key.append(value)

    def _add_foreign(self, tensor: torch.Tensor) -> None:
        """As on CUDA, a CPU tensor of rank 0 may stand beside those of the device."""
        if tensor.device.type == NAME:
            _tensors.remote_of(tensor.untyped_storage())
        if not tensor.is_cpu or tensor.dim():
            first = self.tensors[0].device if self.tensors else NAME
            raise _errors.mixed_devices(first, tensor.device)
        self.key.append(tensor.dtype)
        self.add(tensor.item(), True)

    def _place(self, device: Device) -> None:
        if self.device is not None and self.device is not device:
            for storage in self.storages:
                storage.session.raise_if_lost()
            first, second = (f"{NAME}:{_tensors.index_of(each)}" for each in (self.device, device))
            raise _errors.mixed_devices(first, second + " of another cluster" * (first == second))
        self.device = device


def _can_vary(value: object) -> bool:
    """0 and 1 are the defaults of `alpha` and its kin, which are worth programs of their own."""
    return type(value) is float or (type(value) is int and not 0 <= value <= 1)


def _substitute(
    value: object,
    varies: bool,
    tensors: Iterator[tt.Tensor],
    numbers: Iterator[float],
    device: Device,
) -> Any:
    """Puts back, as a body wants them, the tensors and numbers that `_Scan.add` took out."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu:
            number = _substitute(value.item(), True, tensors, numbers, device)
            attrs = {"shape": (), "dtype": _tensors.as_dtype(value.dtype)}
            return call(elementwise.copy, [number], attrs, device=device)[0]
        tensor = next(tensors).conj() if value.is_conj() else next(tensors)
        return -tensor if value.is_neg() else tensor
    if isinstance(value, list | tuple):
        return [_substitute(each, varies, tensors, numbers, device) for each in value]
    return next(numbers) if varies and _can_vary(value) else value


def _running_on(device: Device, work: Callable[[], T]) -> T:
    before = _tensors.current.pinned
    try:
        _tensors.current.pinned = device
        return _private.inside_kernel(work)
    finally:
        _tensors.current.pinned = before


class _Output(NamedTuple):
    """How a result becomes a tensor of PyTorch's."""

    layout: Layout  # The offset counts from that of the argument, if it is a view of one.
    argument: int | None  # The tensor argument that it is, or is a view of.
    is_argument: bool
    blueprint: TensorFactory | None  # If it has a new storage all to itself.


class _Plan:
    """All that is known of one signature."""

    __slots__ = ("body", "is_single", "leaves", "outputs", "places", "structure", "trace")

    def __init__(self, body: Body) -> None:
        self.body = body
        self.trace: tracing.Trace | None = None
        self.outputs: list[_Output] = []
        self.structure: TreeSpec | None = None
        self.leaves: list[Any] = []  # With None in the `places` of tensors.
        self.places: list[int] = []
        self.is_single = False

    def run_body(
        self, scan: _Scan, args: Args, kwargs: Kwargs, varying: Container[int | str], *, trace: bool
    ) -> Any:
        device = scan.device
        assert device is not None

        def run(tensors: list[tt.Tensor], numbers: list[float]) -> list[tt.Tensor]:
            given = iter(tensors), iter(numbers), device
            result = self.body(
                [_substitute(value, at in varying, *given) for at, value in enumerate(args)],
                {key: _substitute(value, key in varying, *given) for key, value in kwargs.items()},
            )
            return self._describe(result, tensors)

        tensors = [tt.Tensor._wrap(_tensors.dense_of(each)) for each in scan.tensors]
        if trace:
            traced = _running_on(device, lambda: tracing.trace(run, tensors, scan.numbers))
            results, self.trace = traced
        else:
            results = _running_on(device, lambda: run(tensors, scan.numbers))
        return self.assemble(scan, [_tensors.backing(each).storage for each in results])

    def _describe(self, result: object, arguments: list[tt.Tensor]) -> list[tt.Tensor]:
        leaves, self.structure = tree_flatten(result)
        self.places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, tt.Tensor)]
        self.leaves = [None if isinstance(leaf, tt.Tensor) else leaf for leaf in leaves]
        tensors = [leaves[at] for at in self.places]
        same = {id(each): at for at, each in enumerate(arguments)}
        owners = {id(_tensors.backing(each).storage): at for at, each in enumerate(arguments)}
        users = Counter(_tensors.backing(each).storage for each in tensors)
        outputs = []
        for tensor in tensors:
            dense = _tensors.backing(tensor)
            layout, plan = dense.layout, None
            owner = same.get(id(tensor), owners.get(id(dense.storage)))
            if owner is not None:
                start = _tensors.backing(arguments[owner]).layout
                moved = start.offset * start.dtype.itemsize // layout.dtype.itemsize
                layout = layout._replace(offset=layout.offset - moved)
            elif _tensors.is_whole(dense) and users[dense.storage] == 1:
                index = _tensors.index_of(dense.device)
                plan = _tensors.blueprint(index, layout.dtype, layout.shape, layout.strides)
            outputs.append(_Output(layout, owner, id(tensor) in same, plan))
        self.outputs = outputs
        self.is_single = isinstance(result, tt.Tensor) and outputs[0].blueprint is not None
        return tensors

    def assemble(self, scan: _Scan, storages: Sequence[Storage]) -> Any:
        device = scan.device
        assert device is not None and self.structure is not None
        leaves = self.leaves.copy()
        made: dict[Storage, torch.UntypedStorage] = {}
        for at, output, storage in zip(self.places, self.outputs, storages, strict=True):
            layout, argument, is_argument, blueprint = output
            if blueprint is not None:
                leaves[at] = _tensors.build(blueprint, device, storage)
                continue
            if argument is None:
                if storage not in made:
                    made[storage] = _tensors.new_storage(_tensors.Remote(device, storage))
                theirs = made[storage]
            elif is_argument:
                leaves[at] = scan.tensors[argument]
                continue
            else:
                base = scan.tensors[argument]
                theirs = base.untyped_storage()
                moved = scan.offsets[argument] * base.itemsize // layout.dtype.itemsize
                layout = layout._replace(offset=layout.offset + moved)
            leaves[at] = _tensors.wrap(tt.Tensor._wrap(Dense(device, storage, layout)), theirs)
        return leaves[0] if self.structure.is_leaf() else self.structure.unflatten(leaves)


def cached(
    prepare: Prepare,
    varying: Container[int | str] = (),
    settings: Callable[[], object] = torch.get_default_dtype,
    max_signatures: int = MAX_SIGNATURES,
) -> _private.Kernel:
    """A function of PyTorch's tensors, which runs the body that `prepare` gives for a signature.

    Numbers in the arguments whose positions or names are `varying` may change with no new trace.
    `settings` gives whatever global state the body depends on.
    """
    plans: dict[tuple[object, ...], _Plan] = {}

    def kernel(*args: object, **kwargs: object) -> object:
        scan = _Scan(settings())
        add, key = scan.add, scan.key
        for at, value in enumerate(args):
            add(value, at in varying)
        for name, value in kwargs.items():
            key.append(name)
            add(value, name in varying)
        device = scan.device
        assert device is not None
        key.append(device)
        plan = plans.get(signature := tuple(key))
        if plan is not None and plan.trace is not None:
            storages = plan.trace.run_storages(scan.storages, scan.offsets, scan.numbers)
            if storages is not None and plan.is_single:
                return _tensors.build(plan.outputs[0].blueprint, device, storages[0])  # type: ignore[arg-type]
            if storages is not None:
                return plan.assemble(scan, storages)
        if plan is None:
            body = _running_on(device, functools.partial(prepare, args, kwargs, device))
            plan = plans[signature] = _Plan(body)
            if len(plans) > max_signatures:
                plans.pop(next(iter(plans)), None)
        # Other threads may be using the plan that is there, so this fills in a new one.
        fresh = _Plan(plan.body)
        is_nested = recording.current() is not None
        result = fresh.run_body(
            scan, args, kwargs, varying, trace=scan.is_traceable and not is_nested
        )
        if fresh.trace is not None:
            plans[signature] = fresh
        return result

    return kernel


def plain(prepare: Prepare) -> _private.Kernel:
    """Like `cached`, for a body that reads values, or whose results' sizes depend on them."""

    def kernel(*args: object, **kwargs: object) -> object:
        scan = _Scan(None)
        scan.add([*args, *kwargs.values()], False)
        assert scan.device is not None
        plan = _Plan(prepare(args, kwargs, scan.device))
        return plan.run_body(scan, args, kwargs, (), trace=False)

    return _errors.translating(kernel)
