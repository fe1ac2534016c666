"""Builds programs as the worker's passes see them, and runs their nodes one by one on NumPy."""

import numpy as np

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops import TABLE, Spec
from teletensor_worker import ops
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.ops.graph import Constant, Graph, Node, View

BACKEND = NumpyBackend()
NUMBER_DTYPES = {bool: dtypes.bool_, int: dtypes.int64, float: dtypes.float64}


def over(memory, view):
    return BACKEND.viewer(view.layout)(memory[view.value])


class Program:
    """Its inputs are `views`. Each method that adds a node returns views of its results."""

    def __init__(self, *arrays):
        self.arrays = arrays
        self.sizes = [array.nbytes for array in arrays]
        self.views = [View(at, Layout.contiguous(x.dtype, x.shape)) for at, x in enumerate(arrays)]
        self.nodes = []

    def _new(self, layout, nbytes):
        self.sizes.append(nbytes)
        return View(len(self.sizes) - 1, layout)

    def __call__(self, name, *operands, **attrs):
        inputs = tuple(
            Constant(NUMBER_DTYPES[type(x)], x) if type(x) in NUMBER_DTYPES else x for x in operands
        )
        layouts = [spec.layout() for spec in TABLE[name].infer(specs(inputs), attrs)]
        outputs = tuple(self._new(layout, layout.nbytes) for layout in layouts)
        self.nodes.append(Node(TABLE[name], inputs, attrs, outputs))
        return outputs[0] if len(outputs) == 1 else outputs

    def cast(self, x, dtype):
        return self("copy", x, shape=x.layout.shape, dtype=np.dtype(dtype))

    def reduce(self, name, x, dims, keepdim=True, **attrs):
        if name in ("sum", "mean", "prod", "var", "var_mean", "norm"):
            attrs.setdefault("dtype", x.layout.dtype)
        if name.startswith("var"):
            attrs = {"correction": 1.0, "root": False} | attrs
        return self(name, x, dims=tuple(dims), keepdim=keepdim, **attrs)

    def view(self, x, change):
        """`change` takes a NumPy array, and returns a view of it."""
        whole = np.empty(self.sizes[x.value], np.uint8)
        array = change(over({x.value: whole}, x))
        assert np.may_share_memory(array, whole)
        offset = (array.ctypes.data - whole.ctypes.data) // array.itemsize
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return View(x.value, Layout(array.dtype, offset, array.shape, strides))

    def assign(self, x, change, source):
        """Returns `x` as it is after `change(x)[...] = source`."""
        window = self.view(x, change).layout
        out = self._new(window, self.sizes[x.value])
        attrs = {"shape": window.shape, "dtype": window.dtype}
        self.nodes.append(Node(TABLE["copy"], (source,), attrs, (out,), base=x.value))
        return View(out.value, x.layout)

    def graph(self, results):
        kept = frozenset(view.value for view in results)
        return Graph(list(self.nodes), list(self.sizes), len(self.arrays), kept, {})

    def memory(self, sizes):
        """The inputs' bytes, and old data in every other value."""
        memory = [np.full(size, 0xEF, np.uint8) for size in sizes]
        for view, array in zip(self.views, self.arrays, strict=True):
            over(memory, view)[...] = array
        return memory

    def expected(self, results):
        memory = self.memory(self.sizes)
        for node in self.nodes:
            run_node(node, memory)
        return [over(memory, view) for view in results]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def logistic_steps(rows, columns):
    p = Program(normal(rows, columns), normal(rows), normal(columns))
    x, y, w = p.views
    for _ in range(2):
        errors = p("sub", p("sigmoid", p("matmul", x, w)), y)
        w = p("sub", w, p("mul", p("matmul", p.view(x, np.transpose), errors), 1 / rows))
    return p, [w]


def layer_norm_gradient(*shape):
    p = Program(normal(*shape), normal(*shape)[::-1], normal(shape[-1]))
    (h, grad, weight), (*batch, last) = p.views, range(len(shape))
    of_bias, g = p.reduce("sum", grad, batch), p("mul", grad, weight)
    along = p("mul", h, p.reduce("mean", p("mul", g, h), [last]))
    of_input = p("sub", p("sub", g, p.reduce("mean", g, [last])), along)
    return p, [of_input, p.reduce("sum", p("mul", grad, h), batch), of_bias]


def specs(inputs):
    return [Spec.of(x.layout if isinstance(x, View) else x.dtype) for x in inputs]


def run_node(node, memory):
    if node.base is not None:
        memory[node.writes[0]][:] = memory[node.base]
    kernel = ops.prepare(node.op, BACKEND, specs(node.inputs), node.attrs)
    outputs = [over(memory, view) for view in node.outputs]
    for out in outputs * kernel.zeroed:
        out[...] = 0
    with np.errstate(all="ignore"):
        kernel.run(
            outputs, [over(memory, x) if isinstance(x, View) else x.number for x in node.inputs]
        )


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = 3e-2 if theirs.dtype in dtypes.HALF else 2e-4
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale)
