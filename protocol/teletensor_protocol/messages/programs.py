"""Programs: lists of op-table calls that are sent once, and run by a short message.

A program's values are numbered runs of bytes: its inputs first, then the results of its steps in
order. Its id comes from the same series as those of storages, and `freed` drops it.
"""

from typing import NamedTuple, Protocol, TypeAlias

from teletensor_protocol.dtypes import DType


class Step(NamedTuple):
    signature: bytes  # As for a call. The size of its results must not depend on the data.
    inputs: tuple[int | bytes, ...]  # A view's value. A scalar's bits, or its place in `numbers`.
    target: int | None  # The value that it writes in place.
    site: int


class DefineProgram(NamedTuple):
    program: int
    inputs: tuple[int, ...]  # How many bytes each has.
    numbers: tuple[DType, ...]
    seeds: int  # How many more numbers there are, int64s that follow from a run's seed.
    outputs: tuple[int, ...]  # The values that become the caller's storages.
    steps: int  # How many there are.
    first: tuple[Step, ...]  # The others follow in ExtendProgram.


class ExtendProgram(NamedTuple):
    program: int
    steps: tuple[Step, ...]


class RunProgram(NamedTuple):
    program: int
    inputs: tuple[int, ...]  # Storage ids.
    offsets: tuple[int, ...]  # The byte at which each input starts. Empty if all are 0.
    numbers: bytes  # Their bits, end to end.
    seed: int
    outputs: tuple[int, ...]  # Unused ids.
    site: int


class ExplainProgram(NamedTuple):
    program: int


class Explanation(NamedTuple):
    text: str


Request: TypeAlias = DefineProgram | ExtendProgram | RunProgram | ExplainProgram
Result: TypeAlias = Explanation


class _Signed(Protocol):
    @property
    def signature(self) -> bytes: ...


def step_weight(step: _Signed) -> int:
    """What it counts for against the limits on steps. One with many operands counts for more."""
    return 1 + len(step.signature) // 256


def header_weight(header: DefineProgram) -> int:
    return 8 + (len(header.inputs) + len(header.numbers) + len(header.outputs)) // 16


def derived_seed(seed: int, which: int) -> int:
    """The stride is the golden ratio's share of 2**63, so nearby seeds have none in common."""
    return (seed + (which + 1) * 0x4F1BBCDCBFA53E0B) % 2**63
