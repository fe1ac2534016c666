"""Storages that come from `cluster.get`. Workers refuse to write to them."""

from teletensor._base.errors import RemoteValueError
from teletensor._client.session import Storage
from teletensor_protocol.messages.published import READ_ONLY


class Borrowed(Storage):
    """Its capacity stays 0, so that any `resize_` asks the worker and is refused."""

    __slots__ = ()


def check_writable(storage: Storage) -> None:
    """Raises now what the worker would answer later."""
    if type(storage) is Borrowed:
        raise RemoteValueError(READ_ONLY)
