"""Special functions that no short formula over other rows gives. They are elementwise."""

from teletensor_protocol.dtypes import ALL, INTEGER, REAL, DType
from teletensor_protocol.ops.elementwise import Gives, Ufunc
from teletensor_protocol.ops.table import Family, Op


def _function(
    name: str, arity: int = 1, takes: tuple[DType, ...] = REAL, gives: Gives = Gives.INEXACT
) -> Op:
    rule = Ufunc(name, arity, takes, gives)
    return Op(name, Family.ELEMENTWISE, rule, in_place=True, scalars=range(arity))


exp2 = _function("exp2", takes=ALL)
gcd = _function("gcd", 2, INTEGER, Gives.SAME)

erf = _function("erf")
erfc = _function("erfc")
erfcx = _function("erfcx")
erfinv = _function("erfinv")
ndtri = _function("ndtri")

lgamma = _function("lgamma")
digamma = _function("digamma")
zeta = _function("zeta", 2)
igamma = _function("igamma", 2)
igammac = _function("igammac", 2)

i0e = _function("i0e")
i1e = _function("i1e")
k0e = _function("k0e")
k1e = _function("k1e")
j0 = _function("j0")
j1 = _function("j1")
y0 = _function("y0")
y1 = _function("y1")
airy_ai = _function("airy_ai")
