"""The rules for ATen's ops, by family. `_rules.py` says how to write one."""

from teletensor.torch._aten import (  # noqa: F401 (importing them fills in the rules)
    attention,
    convolution,
    creation,
    elementwise,
    embedding_bags,
    gradients,
    indexing,
    linalg,
    optimizers,
    pooling,
    products,
    random,
    reductions,
    sequences,
    special,
    storage,
    transfers,
)


def register() -> None:
    """What has to go above autograd, or on another device's key."""
    attention.register()
    storage.register()
