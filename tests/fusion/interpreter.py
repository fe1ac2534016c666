"""Runs loops on NumPy, so that the passes can be tested with no GPU."""

import numpy as np

from teletensor_worker.backends import expression as ex
from teletensor_worker.ops.fusion.tasks import Loops
from tests.fusion.programs import run_node


def _offsets(access, shape):
    steps = zip(np.indices(shape, sparse=True), access.strides, strict=True)
    return access.offset + sum(coordinates * stride for coordinates, stride in steps)


def _statistic(node, args, loop):
    axes = tuple(loop.reduced)
    x, *indices = (np.broadcast_to(arg, loop.shape) for arg in args)
    name, result = node.detail
    if name.startswith(("Greatest", "Least")):
        best = (np.max if name.startswith("Greatest") else np.min)(x, axes, keepdims=True)
        if result == "value":
            return best
        return np.where(x == best, indices[0], 2**31 - 1).min(axes, keepdims=True)
    x = x.astype(node.dtype)
    if result == "origin":
        return np.zeros(())
    squared = name == "SumOfSquares" or result == "second_moment"
    return (np.prod if name == "Product" else np.sum)(x * x if squared else x, axes, keepdims=True)


def _value(node, args, loop, memory):
    if node.op == ex.LOAD:
        offsets = _offsets(node.access, loop.shape)
        assert offsets.min() >= 0
        return memory[node.access.slot].view(node.dtype)[offsets]
    if node.op == ex.POSITION:
        return _offsets(node.access, loop.shape)
    if node.op in (ex.SETTING, ex.LITERAL):
        return node.element()
    if node.op == ex.REDUCE:
        return _statistic(node, args, loop)
    if node.op == ex.SUBTOTAL:  # The first share takes every group.
        others = tuple({*range(len(loop.shape))} - loop.reduced)
        return np.broadcast_to(args[0] * args[1], loop.shape).sum(others, keepdims=True)
    if node.op == ex.REINTERPRET:
        return args[0].view(node.dtype)
    if node.op == "moderate_quotient":
        return args[0] / args[1]
    if node.op == "joined":
        return np.stack(np.broadcast_arrays(*args), -1).view(node.dtype)[..., 0]
    if node.op == "add_scaled":
        return args[0] + args[2] * args[1]
    if node.op == "rsqrt":
        return 1 / np.sqrt(args[0])
    return args[0] if node.op == ex.CAST else getattr(np, node.op)(*args)


def run_tasks(tasks, memory):
    for task in tasks:
        if not isinstance(task, Loops):
            run_node(task, memory)
            continue
        if task.base is not None:
            memory[task.writes[0]][:] = memory[task.base]
        for loop in task.loops:
            for access, _ in loop.subtotals:
                memory[access.slot][:] = 0
            values = {}
            for node in ex.walk(loop.roots):
                with np.errstate(all="ignore"):
                    value = _value(node, [values[arg] for arg in node.args], loop, memory)
                    values[node] = np.asarray(value).astype(node.dtype)
            for access, value in loop.stores:
                offsets, elements = np.broadcast_arrays(_offsets(access, loop.shape), values[value])
                memory[access.slot].view(value.dtype)[offsets] = elements
