"""SciPy is the reference. The ranges reach both the series and the fits."""

import numpy as np
import scipy.special

from teletensor_protocol import dtypes
from tests.ops.harness import Case, differing, others, sample

ROUGH = "Special functions"


def case(name, row, reference, *ranges, edges=(), ulps=32, scale=0, **options):
    def samples(make):
        yield sample(*(make(40, low=low, high=high) for low, high in ranges))
        yield sample(*(make(2, 0) for _ in ranges))
        if edges:
            yield differing(ROUGH, sample(*np.array(edges, make.dtype).reshape(len(edges), -1).T))

    function = getattr(scipy.special, reference) if isinstance(reference, str) else reference

    return Case(f"special.{name}", row, dtypes.FLOATING, samples, function, ulps, scale, **options)


def airy_ai(x):
    return scipy.special.airy(x)[0]


def polygamma_samples(make):
    return [sample(n, make(9, low=0.2, high=9)) for n in range(4)]


def integer_pairs(make):
    return [sample(make(2, 30, low=-11, high=11), make(2, 1, low=-11, high=11))]


LIMITS = (0, np.inf, -np.inf, np.nan)
PARTS = [(0, 1), (1, 0), (0, 0), (-1, 1), (1, np.inf), (np.inf, 1), (np.nan, 1)]
# PyTorch's own are good only to about 6 digits.
WAVES = {"scale": 1, "differs": ROUGH}

CASES = [
    case("exp2", "exp2", np.exp2, (-9, 9), edges=LIMITS),
    case("erf", "erf", "erf", (-3, 3), edges=(*LIMITS, 1e-4)),
    case("erfc", "erfc", "erfc", (-2, 2.5), edges=LIMITS),
    case("erfcx", "erfcx", "erfcx", (-2, 30), edges=LIMITS),
    case("erfinv", "erfinv", "erfinv", (-0.99, 0.99), edges=(*LIMITS, 1, -1, 1e-4)),
    case("ndtri", "ndtri", "ndtri", (0.01, 0.99), edges=(*LIMITS, 1, 0.5, 1e-4)),
    case("ndtr", None, "ndtr", (-2, 3), edges=LIMITS, scale=0.1),
    case("log_ndtr", None, "log_ndtr", (-60, 2), edges=LIMITS),
    case("gammaln", "lgamma", "gammaln", (-5, 30), edges=(0, 1, -2, np.inf), scale=1),
    case("digamma", "digamma", "digamma", (-3, 30), edges=(*LIMITS, -2), scale=9),
    case("zeta", "zeta", "zeta", (1.1, 6), (0.3, 4), edges=[(1, 1), (0, 1), (2, -1), (3, -1.25)]),
    case("gammainc", "igamma", "gammainc", (0.1, 60), (0, 60), edges=PARTS, **WAVES),
    case("gammaincc", "igammac", "gammaincc", (0.1, 60), (0, 60), edges=PARTS, **WAVES),
    case("i0e", "i0e", "i0e", (-30, 30), edges=LIMITS),
    case("i1e", "i1e", "i1e", (-30, 30), edges=LIMITS),
    case("i0", None, "i0", (-10, 10)),
    case("scaled_modified_bessel_k0", "k0e", "k0e", (0.01, 9), edges=LIMITS),
    case("scaled_modified_bessel_k1", "k1e", "k1e", (0.01, 9), edges=LIMITS),
    case("bessel_j0", "j0", "j0", (-20, 20), **WAVES),
    case("bessel_j1", "j1", "j1", (-20, 20), **WAVES),
    case("bessel_y0", "y0", "y0", (0.1, 20), **WAVES),
    case("bessel_y1", "y1", "y1", (0.1, 20), **WAVES),
    case("airy_ai", "airy_ai", airy_ai, (-9, 9), **WAVES),
    case("xlogy", None, "xlogy", (-9, 9), (0, 9), edges=[(0, 0), (0, np.nan), (1, 0)], scale=1),
    Case(
        "special.polygamma",
        None,
        (dtypes.float64,),
        polygamma_samples,
        scipy.special.polygamma,
        32,
        1,
        differs=ROUGH,
    ),
    Case("gcd", "gcd", dtypes.INTEGER, integer_pairs, np.gcd, refuses=dtypes.INEXACT),
    Case("lcm", None, dtypes.INTEGER, integer_pairs, np.lcm, refuses=others(dtypes.INTEGER)),
]
