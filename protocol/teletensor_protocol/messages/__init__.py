"""Every message, as a frozen record. docs/protocol.md says what each one means.

On the wire a message is an array of its name and its fields. The codec checks the fields against
the annotations here, so code past the codec can rely on them.
"""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import files, passages, programs, published, status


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


class ShiftedCall(NamedTuple):
    """A call whose views lie further on than its signature says, so that one plan serves a loop."""

    signature: bytes
    inputs: tuple[int | bytes, ...]
    outputs: tuple[int, ...]
    site: int
    shifts: tuple[int, ...]  # Bytes, in multiples of SHIFT_STEP: each input's, then the target's.


class Write(NamedTuple):
    storage: int
    layout: Layout


class Read(NamedTuple):
    storage: int
    layout: Layout


class SharedWrite(NamedTuple):
    storage: int
    layout: Layout
    offset: int  # Where the elements are, in the memory that a local worker shares with its master.


class SharedRead(NamedTuple):
    storage: int
    layout: Layout
    offset: int


class Resize(NamedTuple):
    storage: int
    nbytes: int


class Synchronize(NamedTuple):
    pass


class Dismiss(NamedTuple):
    origin: int


class Memory(NamedTuple):
    pass


class OwnMemory(NamedTuple):
    reset: bool  # Once it has been told, the peak starts again from what is allocated.


class Noop(NamedTuple):
    pass


class Caller(NamedTuple):
    """Later commands are from another thread or task, and need not wait for the others' copies."""

    number: int  # The first is 0.


class Ticket(NamedTuple):
    """Good for one chunk of a copy between workers."""

    number: int
    secret: bytes


class Source(NamedTuple):
    """How one session's worker gets at what another session has offered to it."""

    name: str  # For messages.
    endpoint: str
    public_key: bytes
    guest_key: bytes  # Empty if that worker is insecure.
    session: bytes  # The public name of the session there.
    receiver: bytes
    patience: float
    refusal_is_final: bool


class Offer(NamedTuple):
    storage: int
    layout: Layout
    ticket: Ticket
    receiver: bytes
    patience: float
    by_passage: bool = False  # The receiver has entered this session's passage.


class Take(NamedTuple):
    storage: int
    layout: Layout
    ticket: Ticket
    source: Source
    site: int


class Unknown(NamedTuple):
    """Stands for a request of a later release, which fails alone."""

    name: str


TensorRequest: TypeAlias = (
    Call
    | ShiftedCall
    | Write
    | Read
    | SharedWrite
    | SharedRead
    | Resize
    | Synchronize
    | Dismiss
    | Memory
    | OwnMemory
    | Noop
    | Caller
    | Offer
    | Take
    | Unknown
)
Request: TypeAlias = (
    TensorRequest
    | passages.Request
    | programs.Request
    | files.Request
    | published.Request
    | status.Request
)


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


class OwnUsage(NamedTuple):
    allocated: int
    peak: int


FailureKind: TypeAlias = Literal[
    "invalid", "memory", "index", "value", "missing", "file", "lost", "internal"
]


class Failure(NamedTuple):
    origin: int  # Random, so that it names one failure on every worker that it spreads to.
    site: int
    op: str
    kind: FailureKind
    message: str
    worker: str = ""  # Where it happened, if not on the worker that reports it.


Result: TypeAlias = (
    Done
    | Data
    | Scalar
    | Usage
    | OwnUsage
    | Failure
    | programs.Result
    | files.Result
    | published.Result
    | status.Result
)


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
    also: tuple[int, ...] = ()  # Later replies that have come ahead of an earlier one.


class Batch(NamedTuple):
    messages: tuple[Command | Ack, ...]


class Bye(NamedTuple):
    pass


class Pull(NamedTuple):
    """From another worker, which needs no session."""

    session: bytes
    receiver: bytes
    taken: int
    wanted: tuple[Ticket, ...]
    patience: float
    can_wait: bool = False  # Understands `Absent`, and wants that in place of failures.
    is_held_up: bool = False  # Will take nothing for now, since it waits for a worker that is away.


class Absent(NamedTuple):
    """A source and its master are out of touch. Either tells the destination, while it lasts."""

    session: bytes  # The public name of the session on the source.


ToWorker: TypeAlias = Hello | Command | Batch | Ack | Bye | Pull | Absent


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
    advertised: str
    guest_key: bytes
    requests: tuple[str, ...] = ()  # The optional ones that it has. See `capabilities`.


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


class Chunk(NamedTuple):
    """Answers a Pull."""

    number: int
    result: Data | Failure


class ChunkPart(NamedTuple):
    """Comes before a Chunk that is too long for one payload. The Chunk has the last part."""

    number: int
    place: int  # Among the parts, from 0.


class ChunkInPassage(NamedTuple):
    """Answers a Pull in place of a Chunk."""

    number: int
    slot: int


ToMaster: TypeAlias = (
    Welcome | Reply | Progress | Closed | Chunk | ChunkPart | ChunkInPassage | Absent
)
