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


_GAMMA_TRIES = 10  # Each succeeds 19 times in 20, or more.
_HALVINGS = 32


@lowers("_standard_gamma")
def gamma(shape: tt.Tensor, *, generator: tt.Generator) -> tt.Tensor:
    """By Marsaglia and Tsang's method. A shape below 1 borrows from the one above it."""
    alpha = shape.to(dtypes.widen_half(shape.dtype))
    d = tt.where(alpha < 1, alpha + 1, alpha) - 1 / 3
    drawn = d
    for _ in range(_GAMMA_TRIES):
        z, u = tt.randn_like(d, generator=generator), tt.rand_like(d, generator=generator)
        v = (1 + z * (9 * d).rsqrt()) ** 3
        drawn = tt.where((v > 0) & (u.log() < z * z / 2 + d * (1 - v + v.log())), d * v, drawn)
    lowered = drawn * (1 - tt.rand_like(d, generator=generator)) ** (1 / alpha)
    return tt.where(alpha < 1, lowered, drawn).clamp_min(float(tt.finfo(shape.dtype).tiny))


@lowers("_standard_gamma_grad")
def gamma_slope(shape: tt.Tensor, drawn: tt.Tensor) -> tt.Tensor:
    """How a draw moves with the shape while its cumulative probability stays, for `rsample`."""
    alpha, x = shape.double(), drawn.double()
    step = 1e-5 * alpha.minimum(alpha.sqrt())
    rise = tt.special.gammainc(alpha + step, x) - tt.special.gammainc(alpha - step, x)
    density = ((alpha - 1) * x.log() - x - alpha.lgamma()).exp()
    return (-rise / (2 * step) / density).to(shape.dtype)


@lowers("_sample_dirichlet")
def dirichlet(shape: tt.Tensor, *, generator: tt.Generator) -> tt.Tensor:
    drawn, limits = gamma(shape.double(), generator=generator), tt.finfo(shape.dtype)
    return (drawn / drawn.sum(-1, True)).clamp(float(limits.tiny), 1 - float(limits.eps) / 2)


@lowers("poisson")
def poisson(rate: tt.Tensor, *, generator: tt.Generator) -> tt.Tensor:
    """Finds by bisection the first count whose cumulative probability passes a uniform draw."""
    rate = rate.double()
    draw, spread = tt.rand_like(rate, generator=generator), 10 * rate.sqrt() + 20
    low, high = (rate - spread).floor().clamp_min(0), (rate + spread).ceil()
    for _ in range(_HALVINGS):
        middle = ((low + high) / 2).floor()
        passes = tt.special.gammaincc(middle + 1, rate) > draw
        low, high = tt.where(passes, low, middle + 1), tt.where(passes, middle, high)
    return high


@lowers("rrelu_with_noise")
def rrelu(
    x: tt.Tensor,
    slopes: tt.Tensor,
    low: float,
    high: float,
    training: bool,
    *,
    generator: tt.Generator,
) -> tt.Tensor:
    if not training:
        return tt.where(x > 0, x, x * ((low + high) / 2))
    return x * slopes.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)
