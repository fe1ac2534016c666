"""The terms on which a worker serves: what its operator has set, and what it tells a client."""

from dataclasses import dataclass
from pathlib import Path

from teletensor_protocol import capabilities, limits
from teletensor_protocol import messages as m
from teletensor_protocol.board import Board
from teletensor_protocol.lane import Lane
from teletensor_protocol.ops import TABLE
from teletensor_protocol.schema import MalformedError
from teletensor_worker.backends.base import Backend
from teletensor_worker.executor.session import Session


@dataclass(frozen=True)
class Policy:
    memory_limit: int
    client_memory_limit: int = limits.MAX_BYTES
    strict_memory: bool = False  # Refuses an op whose scratch memory cannot be kept in the limit.
    max_lease: float = 12 * 3600.0
    advertised: str = ""  # Where other workers reach this one, if not where the master does.
    guest_key: bytes = b""  # Lets other workers pull what was offered to them, and no more.
    data_dir: Path | None = None
    data_formats: tuple[str, ...] = ()  # Those that it serves besides the three plain ones.
    state_dir: Path | None = None
    shared: memoryview | None = None  # What a worker from `tt.local` shares with its master.
    lane: Lane | None = None  # Likewise.
    board: Board | None = None  # For the replies that go by the lane.


def check_hello(route: bytes, hello: m.Hello) -> tuple[m.ClosedCode, str] | None:
    """Why no worker of this release would take it, if none would. Raises MalformedError."""
    (oldest, newest), (our_oldest, our_newest) = hello.versions, limits.VERSIONS
    if max(oldest, our_oldest) > min(newest, our_newest):
        return "version", (
            f"the client speaks protocol versions {oldest} to {newest} and the worker "
            f"{our_oldest} to {our_newest}; upgrade teletensor on the older side"
        )
    secrets_fit = all(limits.SECRET_BYTES <= len(s) <= 255 for s in (route, hello.session))
    if not secrets_fit or not hello.lease >= 0:
        raise MalformedError(
            f"the routing id and the session key need {limits.SECRET_BYTES} to 255 random "
            "bytes each, and the lease must not be negative"
        )
    return None


def welcome(
    hello: m.Hello, session: Session, incarnation: bytes, backend: Backend, policy: Policy
) -> m.Welcome:
    return m.Welcome(
        version=min(hello.versions[1], limits.VERSIONS[1]),
        session=session.key,
        incarnation=incarnation,
        received=session.received,
        lease=session.lease,
        limits=m.Limits(limits.MAX_HEADER_BYTES, limits.MAX_PAYLOAD_BYTES, limits.WINDOW_BYTES),
        ops=tuple(TABLE),
        backend=backend.name,
        hardware=backend.hardware,
        gpus=backend.gpus,
        advertised=policy.advertised,
        guest_key=policy.guest_key,
        requests=capabilities.OPTIONAL,
    )
