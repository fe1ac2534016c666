"""Storages that cannot be written: those from `cluster.get`, and copies that stand for views."""

from teletensor._base.errors import RemoteValueError
from teletensor._client.session import Storage
from teletensor_protocol.messages.published import READ_ONLY


class Borrowed(Storage):
    """Its capacity stays 0, so that any `resize_` asks the worker and is refused."""

    __slots__ = ()


class Snapshot(Storage):
    """A copy where a view was asked for, so that what is written to it would be lost."""

    __slots__ = ()


def refuse_writes(storage: Storage) -> None:
    storage.__class__ = Snapshot


def check_writable(storage: Storage) -> None:
    """Raises now what the worker would answer later."""
    if type(storage) is Borrowed:
        raise RemoteValueError(READ_ONLY)
    if type(storage) is Snapshot:
        raise ValueError("windows that span the cuts between shards are a copy, and are read-only")
