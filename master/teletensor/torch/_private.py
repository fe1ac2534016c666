"""The private interfaces of PyTorch that the device stands on.

When a release of PyTorch moves one, this is the file to mend, or for those of `torch.compile`,
`_private_compiler.py`. `_versions.py` says which releases have been tried.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch._decomp
import torch.utils.backend_registration

from teletensor.torch import _shield
from teletensor_protocol.layout import Shape

T = TypeVar("T")

NAME = "tt"
KEY = "PrivateUse1"

Operator: TypeAlias = torch._ops.OpOverload
Context: TypeAlias = torch.autograd.function.BackwardCFunction
# Its arguments are those of an operator's schema, so they differ from one to the next.
Kernel: TypeAlias = Callable[..., Any]

_Key = torch._C.DispatchKey
_CPU = torch._C.DispatchKeySet(_Key.CPU)
_AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastPrivateUse1)
_LAYERS_ABOVE = functools.reduce(
    torch._C.DispatchKeySet.add, [_Key.AutocastCPU, _Key.AutogradFunctionality], _AUTOCAST
)

# A registration lasts as long as its library.
_aten = torch.library.Library("aten", "IMPL")
_ours = torch.library.Library("teletensor", "DEF")
_everything = torch.library.Library("_", "IMPL")

decompositions: dict[Operator, Kernel] = torch._decomp.decomposition_table


# Operators


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    is_keyword: bool
    is_written: bool
    is_out: bool


def operator(name: str) -> Operator | None:
    """The ATen operator called something like `add.Tensor`, if this release has it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def name_of(op: Operator) -> str:
    return str(op.name()).removeprefix("aten::")


def operator_names() -> list[str]:
    names = torch._C._dispatch_get_all_op_names()
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def overloads(packet: str) -> list[Operator]:
    found = getattr(torch.ops.aten, packet, None)
    return [getattr(found, each) for each in found.overloads()] if found else []


@functools.cache
def parameters(op: Operator) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(
            each.name,
            str(each.type),
            each.default_value,
            each.kwarg_only,
            each.alias_info is not None and each.alias_info.is_write,
            each.is_out,
        )
        for each in op._schema.arguments
    )


@functools.cache
def returned_arguments(op: Operator) -> tuple[str | None, ...]:
    """For each result, the name of the argument that it is, or None if it is new."""
    written = [each for each in op._schema.arguments if each.alias_info]
    names = {frozenset(each.alias_info.before_set): each.name for each in written}
    results = op._schema.returns
    return tuple(r.alias_info and names[frozenset(r.alias_info.before_set)] for r in results)


def is_dispatched(op: Operator) -> bool:
    """Some operators are TorchScript's alone."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def has_kernel(op: Operator, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def register(op: Operator, kernel: Kernel, key: str = KEY) -> None:
    _hide_from_compiler(kernel)
    (_aten if op.namespace == "aten" else _ours).impl(op, kernel, key)


def _hide_from_compiler(function: Kernel) -> None:
    """Between two graphs, `torch.compile` would try to trace the kernels that eager code calls."""
    frames = torch._C._dynamo.eval_frame
    if code := getattr(function, "__code__", None):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def define(*schemas: str) -> list[Operator]:
    """Adds operators to `torch.ops.teletensor`."""
    return [getattr(torch.ops.teletensor, _ours.define(each)).default for each in schemas]


def register_fallback(kernel: Kernel, key: str = KEY) -> None:
    _everything.fallback(kernel, key)


def on_metadata(op: Operator) -> Kernel:
    """The CPU's kernel of an operator that touches no element, such as a view."""
    return functools.partial(op._handle.redispatch_boxed, _CPU)


def as_composite(op: Operator) -> Kernel:
    """PyTorch's own definition of an operator in terms of others, past any kernel of ours."""
    return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)


def without_autocast() -> contextlib.AbstractContextManager[None]:
    guard: contextlib.AbstractContextManager[None] = torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)
    return guard


# These take functions. Ctrl-C could leave a context manager written in Python half entered.


def inside_kernel(work: Callable[[], T]) -> T:
    """The calls that a kernel makes are none of autocast's business, autograd's or a mode's."""
    with torch._C._ExcludeDispatchKeyGuard(_LAYERS_ABOVE), torch._C.DisableTorchFunction():
        return work()


def with_autograd_inside_kernel(work: Callable[[], T]) -> T:
    with (
        torch._C._SetExcludeDispatchKeyGuard(_Key.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        return work()


def put_mode_at_bottom(mode: torch.overrides.TorchFunctionMode, *, present: bool) -> None:
    """Adds or removes a mode under those of the `with` blocks that this thread is inside."""
    depth = torch._C._len_torch_function_stack()
    others = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    for each in [mode] * present + [other for other in reversed(others) if other is not mode]:
        torch._C._push_on_torch_function_stack(each)


# Tensors with no memory behind them. `create_empty_tensor` takes no device index, and DLPack does.

_DL_EXTENSION_DEVICE = 12
_DL_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}  # By NumPy's kind; V is bfloat16.
_DL_AFTER_ADDRESS = struct.Struct("iiiBBHPPQPP")
_DL_MANAGED_TENSOR = struct.Struct(f"Q{_DL_AFTER_ADDRESS.size}s")

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"
_structs: dict[int, ctypes.Array[ctypes.c_char]] = {}  # One for each thread.


class TensorFactory:
    """Makes tensors of one device, dtype and layout, each with a storage of its own."""

    __slots__ = ("_fields", "_sizes")

    def __init__(self, index: int, kind: str, itemsize: int, shape: Shape, strides: Shape) -> None:
        self._sizes = (ctypes.c_int64 * (2 * len(shape) + 1))(*shape, *strides)
        at = ctypes.addressof(self._sizes)
        device, dtype = (_DL_EXTENSION_DEVICE, index), (_DL_CODES[kind], 8 * itemsize, 1)
        self._fields = _DL_AFTER_ADDRESS.pack(
            *device, len(shape), *dtype, at, at + 8 * len(shape), 0, 0, 0
        )

    def make(self, address: int) -> torch.Tensor:
        managed = _structs.get(thread := threading.get_ident())
        if managed is None:
            managed = _structs[thread] = ctypes.create_string_buffer(_DL_MANAGED_TENSOR.size)
            _keep_for_ever(managed)  # A dying tensor looks there for a deleter.
        _DL_MANAGED_TENSOR.pack_into(managed, 0, address, self._fields)
        return torch._C._from_dlpack(_new_capsule(managed, _CAPSULE_NAME, None))


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that sees to its own ops, as fake tensors are."""
    return bool(torch._C._dispatch_keys(tensor).has(_Key.Python))


def storage_at(address: int, index: int, nbytes: int) -> torch.UntypedStorage:
    device = torch.device(NAME, index)
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)


def intercept_storages(
    allocate: Callable[[int, torch.device], torch.UntypedStorage],
    resize: Callable[[torch.UntypedStorage, int], None],
) -> None:
    """The device has no allocator in C++, and PyTorch would follow the null pointer to one."""
    base = torch._C.StorageBase

    def new(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        device = kwargs.get("device")
        if device is None or (device := torch.device(device)).type != NAME:
            return base.__new__(cls, *args, **kwargs)
        if not args or isinstance(args[0], int):
            return allocate(args[0] if args else 0, device)
        return torch.UntypedStorage(*args).to(device=device)

    def write_file(self: torch.UntypedStorage, *args: object) -> object:
        return base._write_file(self.cpu() if self.device.type == NAME else self, *args)

    def set_from_file(self: torch.UntypedStorage, *args: object) -> object:
        if self.device.type != NAME:
            return base._set_from_file(self, *args)
        return self.copy_(base._set_from_file(torch.UntypedStorage(self.nbytes()), *args))

    def new_empty(self: torch.UntypedStorage) -> torch.UntypedStorage:
        return allocate(0, self.device) if self.device.type == NAME else base.new(self)

    def resize_(self: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        (resize if self.device.type == NAME else base.resize_)(self, size)
        return self

    def byteswap(self: torch.UntypedStorage, size: int) -> None:
        base._byteswap(here := self.cpu(), size)
        if here is not self:
            self.copy_(here)

    torch.UntypedStorage._byteswap = byteswap
    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage._write_file = write_file
    torch.UntypedStorage._set_from_file = set_from_file
    torch.UntypedStorage.new = new_empty
    torch.UntypedStorage.resize_ = resize_


# The device guard, and the autograd engine


class _Guard(torch._C._acc.DeviceGuard):
    __slots__ = ()  # Looking in a dict of attributes would lose a pending exception.
    type_ = _shield.method_giving(torch._C._autograd.DeviceType.PrivateUse1)


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    __slots__ = ()
    is_available = is_built = has_primary_context = _shield.method_giving(True)


class _Engine:
    """Runs backward passes in the calling thread: the engine has a queue for "tt:0" alone."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(*args, **kwargs)
        except BaseException as raised:
            error = raised
        try:
            _shield.raise_error_set_aside()
            if "opt_ready_stream && opt_parent_stream" in str(error):
                raise RuntimeError(
                    f'importing teletensor.torch made "{NAME}" PyTorch\'s one accelerator, so '
                    "gradients cannot be computed on a GPU of this machine; use another process"
                ) from None
            raise error
        finally:
            del error  # Its traceback holds this frame, and the tensors of the whole pass.


def register_device(module: ModuleType) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(f'PyTorch has room for one added device, and "{taken}" has taken it')
    _shield.shield_signal_handlers()
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(
        NAME, module, _Hooks(), _Guard()
    )
    # Transformer layers read this, to learn whether the device has their nested-tensor kernels.
    torch.utils.backend_registration._privateuse1_backend_name = taken
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)


def subclass_generator(members: dict[str, Any], applies: Callable[[Any], bool]) -> None:
    """Makes `torch.Generator(device)` a CPU generator with these members, if `applies(device)`."""
    base = torch._C.Generator
    ours = type(base)("Generator", (base,), {"__module__": "teletensor.torch", **members})

    class StandIn(type(base)):  # type: ignore[misc]
        def __call__(cls, device: object = "cpu") -> torch.Generator:
            if cls is not stand_in:
                return super().__call__(device)
            if not applies(device):
                return base(device)
            generator = ours()
            generator.location = torch.device(device)
            return generator

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(base if cls is stand_in else cls, instance)

    stand_in = StandIn("Generator", (base,), {"__module__": "torch", "__doc__": base.__doc__})
    torch.Generator = stand_in
