"""Where the token is found, and the CURVE keys that come from it."""

import codecs
import contextlib
import functools
import hashlib
import os
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from teletensor_protocol import sockets

TOKEN_VARIABLE = "TELETENSOR_TOKEN"
TOKEN_FILE_VARIABLE = "TELETENSOR_TOKEN_FILE"  # For secrets that are mounted as files.
_SAFE_LENGTH = 16


class Keys(NamedTuple):
    """Z85-encoded, as ZeroMQ takes them."""

    worker_secret: bytes
    worker_public: bytes
    client_secret: bytes
    client_public: bytes

    def client_options(self) -> dict[int, bytes]:
        return sockets.curve_options(self.worker_public, self.client_secret)


@functools.lru_cache(maxsize=64)
def derive_keys(token: str) -> Keys:
    # Anyone who records a handshake can test guesses offline, so each guess is made slow.
    material = hashlib.pbkdf2_hmac("sha256", token.encode(), b"teletensor curve 1", 20_000, 64)
    worker, client = z85.encode(material[:32]), z85.encode(material[32:])
    return Keys(worker, zmq.curve_public(worker), client, zmq.curve_public(client))


def public_name(session_key: bytes) -> bytes:
    """Names a session to other workers, without letting them resume it."""
    return hashlib.sha256(session_key).digest()[:16]


def default_token_path() -> Path:
    return Path(os.path.expanduser("~/.config/teletensor/token"))


def clean(token: str) -> str:
    """Drops what editors and shells put around one."""
    try:
        token.encode()
    except UnicodeError:
        raise ValueError("the token is not UTF-8 text") from None
    return token.strip().removeprefix("\N{BYTE ORDER MARK}").strip()


def weakness(token: str) -> str | None:
    """A warning, if the token could be guessed."""
    if len(token) >= _SAFE_LENGTH:
        return None
    return (
        f"the token has under {_SAFE_LENGTH} characters, so anyone who records a connection can "
        "guess it; use a random one, such as `teletensor token` makes where there is none"
    )


def read_token(path: Path) -> str:
    data = Path(os.path.expanduser(path)).read_bytes()
    try:
        token = clean(data.decode().replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeError:
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        hint = " (it is UTF-16, as PowerShell's > writes)" * is_wide
        raise ValueError(
            f"the token file {path} is not UTF-8 text{hint}; save it as UTF-8"
        ) from None
    if not token:
        raise ValueError(f"the token file {path} is empty")
    return token


def find_token() -> str | None:
    """The token in the environment, else in the file that it names, else in the default file."""
    if token := clean(os.environ.get(TOKEN_VARIABLE, "")):
        return token
    if named := os.environ.get(TOKEN_FILE_VARIABLE):
        return read_token(Path(named))
    path = default_token_path()
    return read_token(path) if path.exists() else None


def create_token(path: Path) -> str:
    """Writes a new token that only its owner can read. If another process wins, returns theirs."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(secrets.token_hex(32).encode() + b"\n")
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)
    return read_token(path)
