"""Functions with no kernel of their own, which take several ops. `T` is teletensor or torch."""

from everyday_cases import HALF, MATRIX, Below, Normal, X, case

_SQUARE = Normal((8192, 8192))

COMPOSED_OPS = {
    "aminmax of rows": case(lambda T, x: tuple(x.aminmax(dim=1)), X),
    "diag of 8,192": case(lambda T, v: v.diag(), Normal((8192,))),
    "eye of 8,192": case(lambda T, x: T.eye(len(x), device=x.device), _SQUARE),
    "tril": case(lambda T, x: x.tril(), _SQUARE),
    "rows by a mask": case(lambda T, x: x[x[:, 0] > 0], X),
    "repeat_interleave with counts": case(
        lambda T, x, counts: x.repeat_interleave(counts, 0), _SQUARE, Below(4, (8192,))
    ),
    "stack of 128": case(lambda T, x: T.stack(x.view(128, -1).unbind()), HALF),
    "matmul with out": case(
        lambda T, m, out: T.mm(m, m, out=out), MATRIX, MATRIX._replace(scale=1)
    ),
}
