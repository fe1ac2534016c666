"""Requests for files under a --data-dir, and their results. See docs/protocol-files.md.

A path is bytes, since a file's name need not be text. A handle is a number that the client picks.
"""

from typing import NamedTuple, TypeAlias

from teletensor_protocol.dtypes import DType
from teletensor_protocol.layout import Layout, Shape

MAX_BLOCK_BYTES = 16 << 20  # The most that one request reads, skips or writes.
TOKEN_BYTES = 16


class FindFiles(NamedTuple):
    pattern: bytes
    after: bytes  # The last path of the previous page.


class OpenFile(NamedTuple):
    handle: int
    path: bytes
    stamp: bytes  # Unless empty, the file must be the one that had this stamp.
    first: int  # How many of its tensors to leave out of the answer.


class ReadFile(NamedTuple):
    handle: int
    name: str
    source: Layout  # Over the tensor's elements, in the order that the file has them.
    storage: int
    layout: Layout


class SkipFile(NamedTuple):
    handle: int
    name: str
    element: int


class CreateFile(NamedTuple):
    handle: int
    path: bytes
    size: int
    token: bytes  # Unless empty, other workers can join with it.


class JoinFile(NamedTuple):
    handle: int
    path: bytes
    token: bytes


class WriteFileHeader(NamedTuple):
    handle: int
    member: str
    offset: int
    data: bytes


class WriteFile(NamedTuple):
    handle: int
    member: str
    offset: int
    storage: int
    layout: Layout


class CommitFile(NamedTuple):
    handle: int
    # If given, it commits only when the last such request was answered no longer ago than this, and
    # answers whether it did. So it cannot happen after its client has given up on it.
    seconds: float | None = None


class CloseFile(NamedTuple):
    handle: int


class FoundFiles(NamedTuple):
    paths: tuple[bytes, ...]
    more: bool


class StoredTensor(NamedTuple):
    name: str  # Empty in a .npy file.
    dtype: DType
    shape: Shape
    fortran_order: bool
    compressed: bool
    refusal: str  # Unless empty, why it cannot be loaded. Only the name means anything then.
    tile: Shape = ()  # Unless empty, it is best read a tile of this shape at a time.
    is_optional: bool = False  # The refusal counts only if it is asked for by name.
    warning: str = ""  # For whoever loads it, or passes over it.


class FileContents(NamedTuple):
    stamp: bytes  # Tells this version of the file from others, on one worker.
    digest: bytes  # Of samples of its bytes, so it is the same for a copy on another worker.
    total: int
    tensors: tuple[StoredTensor, ...]


Request: TypeAlias = (
    FindFiles
    | OpenFile
    | ReadFile
    | SkipFile
    | CreateFile
    | JoinFile
    | WriteFileHeader
    | WriteFile
    | CommitFile
    | CloseFile
)
Result: TypeAlias = FoundFiles | FileContents
