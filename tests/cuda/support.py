"""Puts NumPy's views on the GPU with their strides and alignment, for prepared launches."""

import numpy as np

from teletensor_protocol.ops import Spec
from teletensor_worker.ops.registry import LAUNCHERS
from tests.support.layouts import layout_of, storage_of, view_of


class Placed:
    """A copy of the whole storage that a view lies in."""

    def __init__(self, gpu, array):
        self.layout = layout_of(array)
        host = storage_of(array).view(np.uint8)
        self._memory = gpu.empty(host.size, np.uint8)
        self._memory.set(host)
        self.address = gpu.address(self._memory) + self.layout.start

    def get(self):
        return view_of(self._memory.get(), self.layout)


def poisoned(gpu, shape, dtype):
    """An output in which an element that is not written will show."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = 0xCD
    return Placed(gpu, array)


def launcher_of(gpu, op, outputs, inputs, attrs):
    """The row's kernel for these operands, and the values that its launch takes."""
    kinds = [x.layout if isinstance(x, Placed) else np.asarray(x).dtype for x in inputs]
    kernel = LAUNCHERS[op](op, gpu, [x.layout for x in outputs], kinds, attrs)
    return kernel, [x.address if isinstance(x, Placed) else x for x in (*outputs, *inputs)]


def run(gpu, op, *inputs, in_place=False, **attrs):
    """Runs a row's launcher on arrays and numbers, and returns the results."""
    inputs = [Placed(gpu, x) if isinstance(x, np.ndarray) else x for x in inputs]
    specs = [Spec.of(x.layout if isinstance(x, Placed) else np.asarray(x).dtype) for x in inputs]
    results = op.infer(specs, attrs)
    outputs = inputs[:1] if in_place else [poisoned(gpu, x.shape, x.dtype) for x in results]
    kernel, values = launcher_of(gpu, op, outputs, inputs, attrs)
    kernel.launch(*values)
    return outputs[0].get() if len(outputs) == 1 else [x.get() for x in outputs]


def on_device(gpu, array):
    """A contiguous copy, as an array."""
    copy = gpu.empty(array.size, array.dtype).reshape(array.shape)
    copy.set(np.ascontiguousarray(array))
    return copy
