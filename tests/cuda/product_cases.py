"""Layouts of products, for the plan's tests and for cuBLAS's."""

import numpy as np


def cases(make):
    """name: (a, b, *addends). `make(*shape)` gives a new array."""
    return {
        "plain": (make(24, 40), make(40, 16)),
        "transposed": (make(40, 24).T, make(16, 40).T),
        "inner blocks": (make(30, 50)[3:27, 5:45], make(45, 30)[1:41, 7:23]),
        "every other": (make(24, 80)[:, ::2], make(80, 32)[::2, ::2]),
        "flipped": (make(24, 40)[::-1], make(40, 16)[:, ::-1]),
        "expanded": (np.broadcast_to(make(40), (24, 40)), np.broadcast_to(make(40, 1), (40, 16))),
        "dot": (make(700), make(700)),
        "strided dot": (make(1400)[::2], make(700)[::-1]),
        "matrix and vector": (make(24, 40), make(40), make(24)),
        "transposed and vector": (make(40, 24).T, make(40, 3)[:, 1]),
        "vector and matrix": (make(40), make(40, 16), make(16)),
        "vector and batch": (make(40), make(3, 40, 16)),
        "batch and vector": (make(3, 24, 40), make(40), make(3, 1)),
        "outer": (make(24, 1), make(1, 16)),
        "batch": (make(5, 24, 40), make(5, 16, 40).mT, make(16)),
        "flipped batch": (make(5, 24, 40)[::-1], make(5, 40, 16)),
        "linear": (make(2, 3, 24, 40), make(16, 40).T, make(16), make(2, 3, 24, 16)),
        "last tokens": (make(6, 9, 40)[:, -1:], make(16, 40).T),
        "shared left": (make(24, 40), make(5, 40, 16), make(24, 16)),
        "shared left, columns": (make(24, 40), make(5, 40, 1), make(24, 1)),
        "shared and staged": (make(5, 40, 24).mT, make(40, 32)[:, ::2]),
        "few heads": (make(2, 24, 7, 8).swapaxes(1, 2), make(2, 16, 7, 8).transpose(0, 2, 3, 1)),
        "many heads": (make(6, 24, 7, 8).swapaxes(1, 2), make(6, 7, 8, 16), make(6, 1, 1, 16)),
        "broadcast batches": (make(6, 1, 4, 8), make(7, 8, 5), make()),
        "awkward addends": (make(24, 40), make(40, 16), make(24, 1), make(16, 24).T),
        "two biases": (make(24, 40), make(40, 16), make(16), make(17)[1:]),
        "long sum": (make(2, 3000)[:, ::2], make(1500, 3), make(3)),
        "odd and large": (make(257, 259), make(261, 259).T, make(261)),
    }
