"""What the service raises. Bad arguments raise ValueError, TypeError or IndexError instead."""

from typing import Self


class Error(Exception):
    """The base of all errors that come from the service."""


class ConnectError(Error):
    """A worker could not be reached or started."""


class AuthenticationError(Error):
    """The token is missing or is not the worker's."""


class WorkerLostError(Error):
    """A worker cannot be reached, or no longer has the tensors it was given."""


class ProtocolError(Error):
    """Master and worker do not understand each other."""


class VersionConflict(Error):
    """A published name is not at the version that `if_version` asks for. Nothing has changed."""


class RemoteError(Error):
    """An op failed on a worker. Only the tensors that depend on it are spoiled."""


class OutOfMemoryError(RemoteError, MemoryError):
    """A worker has no room for a tensor."""

    def __new__(cls, *args: object) -> Self:
        """Dask's tblib unpickles through this, and MemoryError's own refuses a second base."""
        return Exception.__new__(cls, *args)


class GatherError(OutOfMemoryError, ValueError):
    """No worker has room for all of a sharded tensor, and the op needs it whole."""


class RemoteIndexError(RemoteError, IndexError):
    """An index that only the worker could see was out of range."""


class RemoteValueError(RemoteError, ValueError):
    """An op was not defined for values that only the worker could see."""


class RemoteOSError(RemoteError, OSError):
    """A worker's disk is full, or a file there is damaged or forbidden."""


class RemoteFileNotFoundError(RemoteOSError, FileNotFoundError):
    """A worker has no such file."""


class DownloadWarning(UserWarning):
    """NumPy or another library is downloading a large tensor without having been told to."""


for _public in (
    DownloadWarning,
    Error,
    ConnectError,
    AuthenticationError,
    WorkerLostError,
    ProtocolError,
    VersionConflict,
    RemoteError,
    OutOfMemoryError,
):
    _public.__module__ = "teletensor"  # So that a traceback shows the name to catch.
