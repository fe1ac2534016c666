"""How much an op that works in steps should take on at once."""

from teletensor_worker.backends.base import Backend


def block_size(backend: Backend) -> int:
    """In elements: few enough for a CPU's cache, or enough to fill a GPU."""
    return 1 << (23 if backend.name == "cupy" else 18)
