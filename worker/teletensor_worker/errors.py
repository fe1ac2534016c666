"""What can go wrong in a command, split by whose fault it is."""

import secrets

from teletensor_protocol.messages import Failure, FailureKind

_MAX_MESSAGE_CHARS = 1000


def new_failure(op: str, kind: FailureKind, message: str, site: int = 0) -> Failure:
    return Failure(secrets.randbits(63), site, op, kind, message[:_MAX_MESSAGE_CHARS])


class RefusedError(Exception):
    """A command was given up before it wrote anything."""

    kind: FailureKind


class InvalidError(RefusedError):
    """The client broke a rule that it could have checked itself."""

    kind = "invalid"


class NoRoomError(RefusedError):
    kind = "memory"


class BadIndexError(RefusedError):
    """An index tensor points outside its dimension."""

    kind = "index"

    @staticmethod
    def of(index: int, size: int) -> "BadIndexError":
        return BadIndexError(f"index {index} is out of range for a dimension of size {size}")


class BadValueError(RefusedError):
    """The op is not defined for the values in its inputs."""

    kind = "value"

    @staticmethod
    def of_weight() -> "BadValueError":
        return BadValueError("the weights must be finite and not negative")

    @staticmethod
    def of_few_weights(found: int, wanted: int) -> "BadValueError":
        return BadValueError(f"cannot draw {wanted} samples from {found} weights that are not zero")


class MissingError(RefusedError):
    """There is no such file."""

    kind = "missing"


class FileError(RefusedError):
    """A disk is full, or a file is damaged or forbidden."""

    kind = "file"


class SpoiledError(Exception):
    """A command met a storage that an earlier failure has spoiled."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class DeviceLostError(Exception):
    """The CUDA context is ruined, and every tensor with it."""


class StartupError(Exception):
    """The worker cannot start. The message tells the operator why."""
