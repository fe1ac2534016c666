"""The protocol's version and size limits, and sizes as people write them."""

import re

VERSIONS = (1, 1)  # The oldest and the newest that this code speaks.
DEFAULT_PORT = 7711

MAX_RANK = 32
MAX_OPERANDS = 1024
SHIFT_STEP = 16  # Moving a view by so many bytes does not change how it is aligned.
MAX_HEADER_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = 4 << 20
MAX_PASSAGE_BYTES = 32 << 20  # In a chunk between workers that share a host.
MAX_FRAME_BYTES = 4 + MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES
MAX_LIST_LENGTH = 1 << 16
MAX_STORAGES = 1 << 22  # For each client.
MAX_PROGRAM_STEPS = 1 << 16
MAX_PROGRAM_INPUTS = 1 << 14  # Tensors, and again numbers.
MAX_CLIENT_STEPS = 1 << 18  # In all of a client's programs, as `messages.programs` weighs them.
MAX_CLIENTS = 1024
MAX_BYTES = 2**63 - 1
SECRET_BYTES = 16  # The least length of a routing id and of a session key.
MAX_SECRET_BYTES = 255

# Flow control, in each direction. A frame costs its length plus FRAME_COST until it is
# acknowledged, so the window bounds the number of small frames too.
WINDOW_BYTES = 32 << 20
FRAME_COST = 256
PULLED_CHUNKS = 8  # How many a worker asks another for at a time.

_UNITS = {"": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("i", 1024))
}


def parse_size(text: str) -> int:
    """Reads a positive number of bytes, such as `1000000`, `512MB` or `1.5 GiB`."""
    match = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?([kmgt]i?|)b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not 0 < size <= MAX_BYTES:
        raise ValueError(f"{text!r} is not a size; write it like 8GiB, 512MB or 1000000")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
