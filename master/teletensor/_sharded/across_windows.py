"""Pooling and convolution along the sharded dimension. Only the rows at each cut move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from teletensor._core.dispatch import call
from teletensor._sharded import cuts, moving
from teletensor._sharded.aligning import keep_failures
from teletensor._sharded.cuts import Pieces, Span
from teletensor._sharded.job import Job, across
from teletensor_protocol.layout import Shape
from teletensor_protocol.ops import convolution, pooling
from teletensor_protocol.ops.rules import resized
from teletensor_protocol.ops.windows import Windows, indices_from, indices_into

if TYPE_CHECKING:
    from teletensor._core.device import Device
    from teletensor._core.tensor import Tensor

_CONVOLUTIONS = (convolution.convolution, convolution.convolution_backward_input)
_PARTS = 4  # A shard's indices are renumbered in so many steps, and so need little room.


def _windows(job: Job, whole: Shape) -> tuple[int, int, int, Windows, list[Span]] | None:
    """The dimension to cut: in the first input, in the results, and among those with windows.

    Then those windows, and the input's spans. `whole` ends with the sizes that have windows.
    """
    x, dim = job.inputs[0], job.inputs[0].sharded_dim
    kernel = job.inputs[1].shape[2:] if job.op in _CONVOLUTIONS else job.attrs["kernel"]
    if dim is None or len(cuts.filled(x)) < 2 or x.size <= cuts.GATHERED_ELEMENTS:
        return None
    if dim < (first := x.ndim - len(kernel)):
        return None

    def along(dim: int) -> Windows:
        return Windows.of(whole[dim - x.ndim], kernel, job.attrs, dim - first)

    windows, spans = along(dim), [span for span, _ in cuts.filled(x)]
    if windows.size < windows.reach * len(spans) and x.size > cuts.UNSHARDED_ELEMENTS:
        # The rows at the cuts outnumber the shards' own, so another dimension may serve better.
        count, longest = len(job.helpers), max(range(first, x.ndim), key=x.shape.__getitem__)
        if (other := along(longest)).size >= cuts.SLICES_FOR_EACH * other.reach * count:
            dim, windows = longest, other
            spans = [span for span in cuts.even_cut(job.helpers, x.shape[dim]) if span.length]
        elif max(x.shape[: 1 if job.op in _CONVOLUTIONS else first], default=1) >= count:
            return None
    return dim, dim - job.attrs.get("channels_last", False), dim - first, windows, spans


def _kept(spans: list[Span], bounds: list[int], length: int) -> list[tuple[Device, range]]:
    """The result's cut, given where each of `spans` after the first would have it start."""
    ends = [0, *(min(max(bound, 0), length) for bound in bounds), length]
    triples = zip(spans, ends, ends[1:], strict=False)
    return [(own.device, range(start, stop)) for own, start, stop in triples if start < stop]


def _calls(
    job: Job, dim: int, devices: Sequence[Device], read: list[range], made: list[range]
) -> Iterator[list[Tensor]]:
    """Each worker's inputs. Weights go whole, and any other has one element for each window."""

    def parts(x: Tensor, runs: list[range]) -> list[Tensor]:
        cut = (Span(each, run.start, run.stop) for each, run in zip(devices, runs, strict=True))
        return cuts.recut(x, dim, tuple(cut))

    x, *others = job.inputs
    if job.op in _CONVOLUTIONS:
        columns = [parts(x, read), moving.on_each(moving.on(others[0], devices[0]), devices)]
    else:
        columns = [parts(x, read), *(parts(each, made) for each in others)]
    return ([column.pop(0) for column in columns] for _ in devices)


def _cropped(x: Tensor, dim: int, kept: range, written: range) -> Tensor:
    return x.narrow(dim, kept.start - written.start, len(kept)).contiguous()


@across(
    *(pooling.max_pool2d, pooling.avg_pool2d, pooling.stochastic_pool2d),
    *(pooling.stochastic_mean2d, convolution.convolution),
)
def _forward(job: Job) -> list[Pieces] | None:
    x = job.inputs[0]
    if (found := _windows(job, x.shape)) is None:
        return None
    dim, result_dim, at, windows, spans = found
    bounds = [windows.first_from(own.start - windows.reach // 2) for own in spans[1:]]
    devices, kept = zip(*_kept(spans, bounds, job.outputs[0].shape[result_dim]), strict=True)
    cells = [windows.cells_for_windows(each) for each in kept]
    made, rows = [windows.made_of(each) for each in cells], []
    calls = _calls(job, dim, devices, cells, made)
    for own, read, written in zip(kept, cells, made, strict=True):
        results = call(job.op, next(calls), job.attrs)
        results = [_cropped(each, result_dim, own, written) for each in results]
        for indices in results[1:]:
            for part in indices.chunk(_PARTS, result_dim):
                part.copy_(indices_from(part, at, read, x.shape[-1]))
            keep_failures(indices)
        rows.append(results)
    return [Pieces(result_dim, shards) for shards in zip(*rows, strict=True)]


@across(
    pooling.max_pool2d_backward, pooling.avg_pool2d_backward, convolution.convolution_backward_input
)
def _backward(job: Job) -> list[Pieces] | None:
    """Here the input has an element for each window, and the result one for each cell."""
    grad, name = job.inputs[0], "sizes" if job.op in _CONVOLUTIONS else "shape"
    whole = job.attrs[name]
    if (found := _windows(job, whole)) is None:
        return None
    dim, result_dim, at, windows, spans = found
    bounds = [own.start * windows.stride for own in spans[1:]]
    devices, kept = zip(*_kept(spans, bounds, windows.size), strict=True)
    cells = [windows.cells_for_gradients(each) for each in kept]
    made, shards = [windows.made_of(each) for each in cells], []
    calls = _calls(job, dim, devices, made, made)
    for own, written in zip(kept, cells, strict=True):
        inputs = next(calls)
        if job.op is pooling.max_pool2d_backward:
            inputs[1] = indices_into(inputs[1], at, written, whole[-1])
        attrs = {**job.attrs, name: resized(whole, dim - grad.ndim + len(whole), len(written))}
        (result,) = call(job.op, inputs, attrs)
        del inputs
        shards.append(_cropped(result, result_dim, own, written))
    return [Pieces(result_dim, shards)]
