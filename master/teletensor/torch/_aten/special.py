"""Special functions, and the rarer elementwise ops."""

from __future__ import annotations

import functools

import teletensor as tt
from teletensor.torch._aten.elementwise import apply, in_result_dtype
from teletensor.torch._layouts import Result
from teletensor.torch._rules import lowers

for _name in "digamma erf erfc erfinv exp2 i0 igamma igammac lgamma sinc xlogy".split():  # noqa: SIM905
    in_result_dtype(getattr(tt, _name), _name)

for _name in """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 entr erfcx i0e i1 i1e log_ndtr ndtri
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0 xlog1py zeta
""".split():  # noqa: SIM905
    in_result_dtype(getattr(tt.special, _name), f"special_{_name}")

for _name in dir(tt.special):
    if "_polynomial_" in _name:
        lowers(f"special_{_name}.*")(getattr(tt.special, _name))

for _name in ("gcd", "lcm", "fmax", "fmin", "heaviside", "logaddexp", "logaddexp2"):
    in_result_dtype(getattr(tt, _name), _name)

for _name in ("angle", "frexp.Tensor", "polar"):
    lowers(_name)(getattr(tt, _name.partition(".")[0]))


@lowers("polygamma")
def polygamma(n: int, x: tt.Tensor, *, result: Result) -> tt.Tensor:
    return apply(functools.partial(tt.special.polygamma, n), [x], result, result.dtype)


@lowers("polygamma_")
def polygamma_(x: tt.Tensor, n: int) -> tt.Tensor:
    return x.copy_(tt.special.polygamma(n, x))
