"""The cells of recurrent networks, and the CTC loss."""

from __future__ import annotations

import torch
from torch import Tensor

from teletensor.torch._aten.gradients import gradients
from teletensor.torch._rules import decomposes, handles

_IMPOSSIBLE = -1e30  # As a logarithm. Minus infinity would make gradients NaN.


def _wide(x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if bias is None else x + bias


@decomposes("_thnn_fused_lstm_cell", unchecked=True)
def lstm_cell(
    from_input: Tensor, from_state: Tensor, cell: Tensor, bias: Tensor | None, more: Tensor | None
) -> list[Tensor]:
    """The new state, the new cell, and the four gates."""
    enter, forget, candidate, leave = (_wide(from_input, bias) + _wide(from_state, more)).chunk(
        4, 1
    )
    gates = [enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()]
    new = gates[1] * cell + gates[0] * gates[2]
    return [each.to(cell.dtype) for each in (gates[3] * new.tanh(), new, torch.cat(gates, 1))]


@decomposes("_thnn_fused_lstm_cell_backward_impl", unchecked=True)
def lstm_cell_backward(
    of_state: Tensor | None,
    of_cell: Tensor | None,
    old: Tensor,
    new: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> list[Tensor | None]:
    enter, forget, candidate, leave = _wide(gates).chunk(4, 1)
    squashed = _wide(new).tanh()
    of_state = torch.zeros_like(new) if of_state is None else of_state
    of_new = _wide(of_state * leave * (1 - squashed * squashed), of_cell)
    parts = [
        of_new * candidate * enter * (1 - enter),
        of_new * old * forget * (1 - forget),
        of_new * enter * (1 - candidate * candidate),
        of_state * squashed * leave * (1 - leave),
    ]
    of_gates = torch.cat(parts, 1).to(new.dtype)
    return [of_gates, (of_new * forget).to(new.dtype), of_gates.sum(0) if has_bias else None]


@decomposes("_thnn_fused_gru_cell")
def gru_cell(
    from_input: Tensor, from_state: Tensor, state: Tensor, bias: Tensor | None, more: Tensor | None
) -> list[Tensor]:
    """The new state, and what the backward pass needs."""
    a, b = _wide(from_input, bias).chunk(3, 1), _wide(from_state, more).chunk(3, 1)
    reset, keep = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    candidate = (a[2] + reset * b[2]).tanh()
    saved = torch.cat([reset, keep, candidate, state, b[2]], 1)
    return [each.to(state.dtype) for each in (candidate + keep * (state - candidate), saved)]


@decomposes("_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad: Tensor, saved: Tensor, has_bias: bool) -> list[Tensor | None]:
    reset, keep, candidate, state, from_state = _wide(saved).chunk(5, 1)
    of_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    shared = [
        of_candidate * from_state * reset * (1 - reset),
        grad * (state - candidate) * keep * (1 - keep),
    ]
    both = [torch.cat([*shared, x], 1).to(grad.dtype) for x in (of_candidate, of_candidate * reset)]
    return [*both, (grad * keep).to(grad.dtype), *(x.sum(0) if has_bias else None for x in both)]


def _ctc(x: Tensor, targets: Tensor, steps: list[int], lengths: list[int], blank: int) -> Tensor:
    """Sums over the paths through the states: a blank, the first label, a blank, and so on."""
    rows = targets.split(lengths) if targets.dim() == 1 else targets
    labels = targets.new_full((len(lengths), 2 * max(lengths) + 1), blank, dtype=torch.int64)
    for states, row, length in zip(labels, rows, lengths, strict=True):
        states[1 : 2 * length : 2] = row[:length]

    def shifted(states: Tensor, count: int, value: float) -> Tensor:
        return torch.nn.functional.pad(states, (count, 0), value=value)[:, :-count]

    may_skip = labels != shifted(labels, 2, blank)
    last, ends = (torch.tensor(each, device=x.device).unsqueeze(1) for each in (steps, lengths))
    states = torch.arange(labels.shape[1], device=x.device)
    totals = x.new_full(labels.shape, _IMPOSSIBLE).masked_fill(states == 0, 0)
    for step, row in enumerate(x[: max(steps)].clamp_min(_IMPOSSIBLE)):
        skipping = shifted(totals, 2, _IMPOSSIBLE).where(may_skip, _IMPOSSIBLE)
        arrived = totals.logaddexp(shifted(totals, 1, _IMPOSSIBLE)).logaddexp(skipping)
        totals = (arrived + row.gather(1, labels)).where(last > step, totals)
    is_final = (states == 2 * ends) | (states == 2 * ends - 1)
    return -totals.where(is_final, _IMPOSSIBLE).logsumexp(1)


# The lengths differ with every batch, so a program for each would never be used again.
@decomposes("_ctc_loss", reads=True)
def ctc_loss(
    x: Tensor, targets: Tensor, steps: list[int], lengths: list[int], blank: int
) -> list[Tensor]:
    losses = _ctc(x, targets, steps, lengths, blank)
    return [losses.masked_fill(losses > -_IMPOSSIBLE / 2, torch.inf), x.new_empty(0)]


@decomposes("_ctc_loss_backward", reads=True)
def ctc_loss_backward(
    grad: Tensor,
    x: Tensor,
    targets: Tensor,
    steps: list[int],
    lengths: list[int],
    losses: Tensor,
    saved: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """PyTorch's gradient has an extra term, which a `log_softmax` before the loss cancels."""
    (exact,) = gradients(lambda x: _ctc(x, targets, steps, lengths, blank), [x], grad)
    result = exact + x.exp() * grad.unsqueeze(1)
    result = result.masked_fill(losses.isinf().unsqueeze(1), 0 if zero_infinity else torch.nan)
    is_past = torch.arange(len(x), device=x.device).unsqueeze(1) >= torch.tensor(
        steps, device=x.device
    )
    return result.masked_fill(is_past.unsqueeze(2), 0)


@handles("_ctc_loss.Tensor")
def ctc_loss_of_tensors(
    x: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, *rest: object
) -> object:
    return torch.ops.aten._ctc_loss(x, targets, steps.tolist(), lengths.tolist(), *rest)


@handles("_ctc_loss_backward.Tensor")
def ctc_loss_of_tensors_backward(
    grad: Tensor, x: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, *rest: object
) -> Tensor:
    return torch.ops.aten._ctc_loss_backward(
        grad, x, targets, steps.tolist(), lengths.tolist(), *rest
    )
