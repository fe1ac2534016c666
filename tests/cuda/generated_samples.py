"""Generated kernels to compile: every formula for each kind of dtype, and every shape of kernel."""

import contextlib
from types import SimpleNamespace

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import TABLE, Spec
from teletensor_protocol.ops.elementwise import Ufunc
from teletensor_worker.backends.cuda.generator.launches import Launches
from teletensor_worker.backends.expression import Loop
from teletensor_worker.ops.fusion import fuse
from teletensor_worker.ops.fusion.single import plan
from teletensor_worker.ops.lowering import Operand, lower
from tests.fusion.programs import layer_norm_gradient, logistic_steps
from tests.fusion.random_programs import random_program

MULTIPROCESSORS = 2
FORMULAS_IN_A_KERNEL = 24
KINDS = ("bool", "int8", "uint32", "int64", "bfloat16", "float32", "float64")
KINDS += ("complex64", "complex128")


def formulas(dtype):
    """A kernel's fixed cost is most of its compile time, so many formulas share one."""
    layout, stores = Layout.contiguous(dtype, (3,)), []
    for op in (op for op in TABLE.values() if isinstance(op.rule, Ufunc)):
        with contextlib.suppress(TypeError):
            (spec,) = op.infer([Spec.of(layout)] * op.rule.arity, {})
            inputs = [Operand(at, layout) for at in range(op.rule.arity)]
            if built := lower(op, [Operand(9 + len(stores), spec.layout())], inputs, {}, None):
                stores += built.loops[0].stores
    for start in range(0, len(stores), FORMULAS_IN_A_KERNEL):
        loop = Loop((3,), tuple(stores[start : start + FORMULAS_IN_A_KERNEL]))
        yield from Launches([[loop]], None, MULTIPROCESSORS).kernels


def call(name, *inputs, **attrs):
    op = TABLE[name]
    outputs = [spec.layout() for spec in op.infer([*map(Spec.of, inputs)], attrs)]
    return plan(op, outputs, inputs, attrs, MULTIPROCESSORS)[0].kernels


def single_calls():
    def tensor(dtype, *shape):
        return Layout.contiguous(dtypes.BY_NAME[dtype], shape)

    seed, number, small = dtypes.int64, dtypes.float64, {"shape": (8,)}
    turned = Layout(dtypes.float16, 0, (256, 128), (1, 256))
    yield from call("copy", turned, shape=turned.shape, dtype=dtypes.int16)
    yield from call("add", tensor("float32", 2**31 + 1), number)
    yield from call("lt", tensor("uint64", 4), dtypes.int64)
    yield from call("remainder", tensor("int16", 4), tensor("int16", 4))
    yield from call("linspace", number, number, count=8, dtype=dtypes.float16)
    yield from call("linspace", dtypes.complex128, number, count=8, dtype=dtypes.complex64)
    yield from call("pow", tensor("complex64", 4), dtypes.complex128)
    yield from call("randint", seed, seed, seed, **small, dtype=dtypes.int32)
    yield from call("bernoulli", seed, tensor("float32", 8), **small, dtype=dtypes.bool_)
    for dtype in (dtypes.float32, dtypes.float64):
        for name in ("normal", "cauchy"):
            yield from call(name, seed, number, number, **small, dtype=dtype)
        yield from call("exponential", seed, number, **small, dtype=dtype)
    for shape, dim in [((9, 1001), 1), ((3, 10**6), 1), ((10**4, 64), 0)]:
        yield from call("softmax", tensor("bfloat16", *shape), dim=dim, dtype=dtypes.bfloat16)
    across = {"dims": (1,), "keepdim": False}
    yield from call("norm", tensor("float16", 9, 64), **across, dtype=dtypes.float16, p=2.0)
    yield from call("norm", tensor("float64", 9, 64), **across, dtype=dtypes.float64, p=2.0)
    yield from call("norm", tensor("complex64", 9, 64), **across, dtype=dtypes.float32, p=2.0)
    yield from call("prod", tensor("int8", 9, 64), **across, dtype=dtypes.int64)
    yield from call("prod", tensor("float32", 9, 64), **across, dtype=dtypes.float32)
    yield from call("max", tensor("uint64", 9, 64), **across)


def programs():
    kernels = []
    compiler = SimpleNamespace(multiprocessors=MULTIPROCESSORS, compile=kernels.append)
    made = [logistic_steps(200, 64), layer_norm_gradient(100, 768), *map(random_program, range(6))]
    for program, results in made:
        fuse(program.graph(results), compiler)
    return kernels


def kernels():
    each_kind = (kernel for name in KINDS for kernel in formulas(dtypes.BY_NAME[name]))
    return list(dict.fromkeys([*each_kind, *single_calls(), *programs()]))
