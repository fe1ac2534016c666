"""Every message, as a frozen record. docs/protocol.md says what each one means.

On the wire a message is an array of its name and its fields. The codec checks the fields against
the annotations here, so code past the codec can rely on them.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout


class Signature(NamedTuple):
    """All that a call's checks depend on. It travels encoded, so both ends can cache by it."""

    op: str
    inputs: tuple[Layout | DType, ...]  # A bare dtype stands for a scalar.
    target: Layout | None  # Where an in-place op writes.
    attrs: dict[str, object]


# What a command asks for.


class Call(NamedTuple):
    signature: bytes
    inputs: tuple[int | bytes, ...]  # Storage ids, and the bits of scalars.
    outputs: tuple[int, ...]  # Unused ids for the results, or the id of the target.
    site: int  # Comes back in a Failure. The master numbers its user's source lines with it.


class Write(NamedTuple):
    storage: int
    layout: Layout


class Read(NamedTuple):
    storage: int
    layout: Layout


class Resize(NamedTuple):
    storage: int
    nbytes: int


class Synchronize(NamedTuple):
    pass


class Dismiss(NamedTuple):
    origin: int


class Memory(NamedTuple):
    pass


class Noop(NamedTuple):
    pass


Request: TypeAlias = Call | Write | Read | Resize | Synchronize | Dismiss | Memory | Noop


# What a reply says.


class Done(NamedTuple):
    pass


class Data(NamedTuple):
    dtype: DType


class Scalar(NamedTuple):
    dtype: DType
    bits: bytes

    @staticmethod
    def of(value: np.generic) -> "Scalar":
        return Scalar(value.dtype, value.tobytes())


class Usage(NamedTuple):
    allocated: int
    limit: int


FailureKind: TypeAlias = Literal["invalid", "memory", "index", "value", "internal"]


class Failure(NamedTuple):
    origin: int  # The number of the command that failed first.
    site: int
    op: str
    kind: FailureKind
    message: str


Result: TypeAlias = Done | Data | Scalar | Usage | Failure


# From master to worker.


class Hello(NamedTuple):
    versions: tuple[int, int]
    session: bytes
    incarnation: bytes | None  # None opens the session. A worker's incarnation resumes it.
    ack: int
    lease: float


class Command(NamedTuple):
    seq: int
    ack: int
    wants_reply: bool
    freed: tuple[int, ...]
    request: Request


class Ack(NamedTuple):
    ack: int


class Bye(NamedTuple):
    pass


ToWorker: TypeAlias = Hello | Command | Ack | Bye


# From worker to master.


class Limits(NamedTuple):
    header: int
    payload: int
    window: int


class Welcome(NamedTuple):
    version: int
    session: bytes
    incarnation: bytes
    received: int
    lease: float
    limits: Limits
    ops: tuple[str, ...]
    backend: str
    hardware: str
    gpus: int


class Reply(NamedTuple):
    seq: int
    result: Result


class Progress(NamedTuple):
    done: int


ClosedCode: TypeAlias = Literal[
    "bye", "version", "busy", "protocol", "restarted", "expired", "stopped", "broken"
]


class Closed(NamedTuple):
    session: bytes
    code: ClosedCode
    reason: str


ToMaster: TypeAlias = Welcome | Reply | Progress | Closed
