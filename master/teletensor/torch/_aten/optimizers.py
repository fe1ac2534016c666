"""The fused optimizers, and gradient scaling. Each is one program for a whole list of tensors."""

from __future__ import annotations

from typing import TypeAlias

import teletensor as tt
from teletensor._ops.composites import wide
from teletensor.torch._layouts import overwrite
from teletensor.torch._rules import lowers

Tensors: TypeAlias = list[tt.Tensor]
Rate: TypeAlias = tt.Tensor | float

_SCHEDULED = ("lr", "beta1", "beta2", "momentum", "weight_decay")


class _Step:
    """What the optimizers share: gradients that may be scaled, and a step that may be skipped."""

    def __init__(
        self, maximize: bool, scale: tt.Tensor | None, found_inf: tt.Tensor | None
    ) -> None:
        self._maximize, self._scale = maximize, scale
        self._is_skipped = None if found_inf is None else found_inf.reshape(()) == 1

    def gradient(self, stored: tt.Tensor) -> tt.Tensor:
        grad = wide(stored)
        if self._scale is not None:
            self.write(stored, grad := grad / self._scale.reshape(()))
        return -grad if self._maximize else grad

    def write(self, target: tt.Tensor, value: tt.Tensor) -> None:
        skipped = self._is_skipped
        overwrite(target, value if skipped is None else tt.where(skipped, target, value))


def _adam(name: str, *, decoupled: bool) -> None:
    @lowers(name, numbers=_SCHEDULED)
    def step(
        parameters: Tensors,
        grads: Tensors,
        means: Tensors,
        squares: Tensors,
        greatest: Tensors,
        counts: Tensors,
        *,
        lr: Rate,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: tt.Tensor | None,
        found_inf: tt.Tensor | None,
    ) -> None:
        update = _Step(maximize, grad_scale, found_inf)
        # Far from 1, a power in float32 is exact enough. Near it, the difference from 1 is not.
        count = tt.stack([each.reshape(()) for each in counts]).double()
        sizes, roots = lr / (1 - beta1**count), (1 - beta2**count).sqrt()
        for at, stored in enumerate(parameters):
            parameter, grad = wide(stored), update.gradient(grads[at])
            if decoupled:
                parameter = parameter * (1 - lr * weight_decay)
            elif weight_decay != 0:
                grad = grad + parameter * weight_decay
            mean = wide(means[at]).lerp(grad, 1 - beta1)
            square = wide(squares[at]) * beta2 + grad * grad * (1 - beta2)
            update.write(means[at], mean)
            update.write(squares[at], square)
            if amsgrad:
                update.write(greatest[at], square := square.maximum(greatest[at]))
            size, root = (each[at].to(mean.dtype) for each in (sizes, roots))
            update.write(stored, parameter - size * mean / (square.sqrt() / root + eps))


_adam("_fused_adam_.*", decoupled=False)
_adam("_fused_adamw_.*", decoupled=True)


@lowers("_fused_sgd_.*", numbers=_SCHEDULED)
def sgd(
    parameters: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Rate,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: tt.Tensor | None,
    found_inf: tt.Tensor | None,
) -> None:
    update = _Step(maximize, grad_scale, found_inf)
    for at, stored in enumerate(parameters):
        parameter, grad = wide(stored), update.gradient(grads[at])
        if weight_decay != 0:
            grad = grad + parameter * weight_decay
        if velocities:
            kept = wide(velocities[at]) * momentum
            velocity = grad if is_first_step else kept + grad * (1 - dampening)
            update.write(velocities[at], velocity)
            grad = grad + velocity * momentum if nesterov else velocity
        update.write(stored, parameter - grad * lr)


@lowers("_fused_adagrad_.*", numbers=_SCHEDULED)
def adagrad(
    parameters: Tensors,
    grads: Tensors,
    sums: Tensors,
    counts: Tensors,
    *,
    lr: Rate,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: tt.Tensor | None,
    found_inf: tt.Tensor | None,
) -> None:
    update = _Step(maximize, grad_scale, found_inf)
    for stored, scaled, total, count in zip(parameters, grads, sums, counts, strict=True):
        parameter, grad = wide(stored), update.gradient(scaled)
        if weight_decay != 0:
            grad = grad + parameter * weight_decay
        update.write(total, squares := wide(total) + grad * grad)
        size = lr / (1 + (count - 1) * lr_decay)
        update.write(stored, parameter - size * grad / (squares.sqrt() + eps))


@lowers("_amp_foreach_non_finite_check_and_unscale_")
def unscale(grads: Tensors, found_inf: tt.Tensor, factor: tt.Tensor) -> None:
    if grads:
        are_finite = tt.stack([grad.isfinite().all() for grad in grads])
        found_inf.masked_fill_(~are_finite.all(), 1)
    for grad in grads:
        overwrite(grad, grad * factor.reshape(()))


@lowers("_amp_update_scale_")
def update_scale(
    scale: tt.Tensor,
    successes: tt.Tensor,
    found_inf: tt.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> None:
    has_failed, grown = found_inf.reshape(()) != 0, scale * growth
    is_due = successes + 1 == interval
    kept = tt.where(is_due & grown.isfinite(), grown, scale)
    scale.copy_(tt.where(has_failed, scale * backoff, kept))
    successes.copy_(tt.where(has_failed | is_due, 0, successes + 1))
