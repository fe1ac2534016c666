"""Random ops. `rand`, `randn` and the `*_like` forms are PyTorch's `empty`, then one of these."""

from __future__ import annotations

import teletensor as tt
from teletensor.torch._layouts import Result, inverse, permuted
from teletensor.torch._rules import lowers
from teletensor_protocol import dtypes

# These take their arguments as teletensor's methods do.
for _name in ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_"):
    lowers(f"{_name}.*")(getattr(tt.Tensor, _name))
lowers("uniform_")(tt.Tensor.uniform_)
lowers("multinomial")(tt.multinomial)
lowers("bernoulli")(tt.bernoulli)


@lowers("random_.*")
def random_(x: tt.Tensor, *bounds: int | None, generator: tt.Generator) -> tt.Tensor:
    return x.random_(*bounds, generator=generator)


def _functional(name: str, method: str) -> None:
    """`torch.compile` asks for these in place of the ones above."""

    @lowers(name)
    def lowering(x: tt.Tensor, *parameters: float, generator: tt.Generator) -> tt.Tensor:
        drawn: tt.Tensor = getattr(tt.empty_like(x), method)(*parameters, generator=generator)
        return drawn


for _name in ("cauchy", "exponential", "geometric", "log_normal", "uniform", "random.*"):
    _functional(_name, _name.partition(".")[0] + "_")
_functional("normal_functional", "normal_")
_functional("bernoulli.p", "bernoulli_")
_functional("bernoulli.Tensor", "bernoulli_")


@lowers("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def normal(
    mean: tt.Tensor | float, std: tt.Tensor | float, *, generator: tt.Generator
) -> tt.Tensor:
    return tt.normal(mean, std, generator=generator)


@lowers("normal.float_float")
def normal_of_size(
    mean: float, std: float, *, generator: tt.Generator, result: Result
) -> tt.Tensor:
    shape, dtype, _, device = result
    return tt.normal(mean, std, shape, generator=generator, dtype=dtype, device=device)


@lowers("randperm.*")
def randperm(n: int, *, generator: tt.Generator, result: Result) -> tt.Tensor:
    return tt.randperm(n, generator=generator, dtype=result.dtype, device=result.device)


@lowers("native_dropout")
def dropout(
    x: tt.Tensor, p: float, train: bool | None, *, generator: tt.Generator, results: list[Result]
) -> list[tt.Tensor]:
    if train is False:
        return [x, tt.ones_like(x, dtype=dtypes.bool_)]
    order = results[0].order
    x = permuted(x, order)
    kept = tt.rand(x.shape, generator=generator, dtype=dtypes.float32, device=x.device) >= p
    scaled = x * kept * (0.0 if p == 1 else 1 / (1 - p))
    return [permuted(each, inverse(order)) for each in (scaled, kept)]
