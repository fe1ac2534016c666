"""Matrix products on the GPU: runs the steps that `product_plan.py` chooses."""

import functools
from collections.abc import Sequence

from teletensor_protocol import dtypes
from teletensor_protocol.layout import Layout
from teletensor_protocol.ops.linalg import Activation
from teletensor_worker.backends.cuda import cublas, product_plan, staging
from teletensor_worker.backends.cuda.chain import NULL, chain
from teletensor_worker.backends.cuda.gpu import Gpu
from teletensor_worker.backends.cuda.kernel import Launch
from teletensor_worker.backends.cuda.product_plan import Place


def prepare_product(
    gpu: Gpu,
    out: Layout,
    a: Layout,
    b: Layout,
    addends: Sequence[Layout] = (),
    *,
    alpha: float = 1,
    activation: Activation = "none",
    tf32: bool = False,
    budget: int = product_plan.SCRATCH_BYTES,
) -> Launch:
    """out = activation(alpha * a @ b + addends), as a function of those arrays' addresses.

    Shapes are as for `matmul`, with no size of 0, and the addends broadcast to `out`. That has the
    factors' common dtype, which is inexact, or float32 if they are halves. An activation needs
    float32 or halves. A call can be captured in a graph.
    """

    @functools.cache  # The pieces of a large product differ only in where they start.
    def prepare(step: product_plan.Copy | product_plan.Gemm) -> Launch:
        if isinstance(step, product_plan.Copy):
            make = staging.prepare_sum if step.adds else staging.prepare_copy
            return make(gpu, step.target.layout, step.source.layout)
        return cublas.Gemm(
            gpu.stream.ptr,
            *(_by_rows(step.out), _any_way(step.a), _any_way(step.b)),
            step.addend and _by_rows(step.addend),
            has_bias=step.bias is not None,
            alpha=alpha,
            activation=activation if step.is_last else "none",
            tf32=tf32,
        )

    leads = [*(each.offset for each in (out, a, b, *addends)), 0]

    def anywhere(place: Place) -> Place:
        offset = (leads[place.slot] + place.layout.offset) % product_plan.ALIGNMENT
        return Place(0, place.layout._replace(offset=offset))

    plan = product_plan.plan(out, a, b, addends, dtypes.promote(a.dtype, b.dtype), budget)
    steps = [
        (
            prepare(step.moved(anywhere)),
            [(x.slot, x.layout.start) if x else (NULL, 0) for x in step.places],
        )
        for step in plan.steps
    ]
    return chain(gpu, steps, plan.scratch_bytes)


def _by_rows(place: Place) -> cublas.Matrices:
    x, pitch = place.layout, product_plan.row_pitch(place.layout)
    assert pitch is not None
    return cublas.Matrices(x.dtype, x.shape, x.strides[0], True, pitch)


def _any_way(place: Place) -> cublas.Matrices:
    x, runs = place.layout, product_plan.runs(place.layout)
    assert runs is not None
    return cublas.Matrices(x.dtype, x.shape, x.strides[0], *runs)
