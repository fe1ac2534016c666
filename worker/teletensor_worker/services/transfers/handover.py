"""Hands a passage's key from one worker to another, if they share a host and a user.

The key goes over an abstract Unix socket, which only processes on this host can reach, and on which
the kernel tells each end who the other is. Its address comes from the transfer's secret. Nothing
here waits: the master has the two workers act in turn.
"""

import hashlib
import hmac
import os
import socket
import struct
import sys

from teletensor_worker.backends.passage import Key

_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group.
_MAX_MESSAGE_BYTES = 256
_BACKLOG = 8


def _address(secret: bytes) -> str:
    return f"\0teletensor-{hashlib.sha256(b'address' + secret).hexdigest()}"


def _proof(secret: bytes) -> bytes:
    """Any process can see the address, but this takes the secret."""
    return hashlib.sha256(b"proof" + secret).digest()


def _socket() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("this system has no abstract sockets")
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _is_our_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def listen(secret: bytes) -> socket.socket:
    listener = _socket()
    try:
        listener.bind(_address(secret))
        listener.listen(_BACKLOG)
    except OSError:
        listener.close()
        raise
    return listener


def connect(secret: bytes) -> socket.socket:
    """To the worker that listens for this secret."""
    connection = _socket()
    try:
        connection.connect(_address(secret))
        if not _is_our_user(connection):
            raise PermissionError("the other worker is another user's")
    except OSError:
        connection.close()
        raise
    return connection


def send(connection: socket.socket, secret: bytes, key: Key) -> None:
    message = _proof(secret) + key.handle
    if key.descriptors:
        socket.send_fds(connection, [message], key.descriptors)
    else:
        connection.sendall(message)


def receive(listener: socket.socket, secret: bytes) -> tuple[socket.socket, Key]:
    """The key, and a connection to keep open for as long as its memory is mapped."""
    proof = _proof(secret)
    for _ in range(_BACKLOG):
        connection, _ = listener.accept()
        message, descriptors = b"", list[int]()
        try:
            connection.setblocking(False)
            if _is_our_user(connection):
                message, descriptors, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, 1)
        except OSError:
            pass
        if hmac.compare_digest(message[: len(proof)], proof):
            return connection, Key(message[len(proof) :], descriptors)
        connection.close()
        for descriptor in descriptors:
            os.close(descriptor)
    raise PermissionError("no worker of this user has sent a key")


def has_ended(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1)
    except BlockingIOError:
        return False
    except OSError:
        return True
