"""The text of one kernel, with the arguments that it takes, and the statements for expressions."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from teletensor_protocol import dtypes
from teletensor_protocol.dtypes import DType
from teletensor_worker.backends import expression as ex
from teletensor_worker.backends.cuda.divisor import divisor, struct
from teletensor_worker.backends.cuda.kernel import ADDRESS, WATCH, Kernel, Late, c_type
from teletensor_worker.backends.expression import Expr
from teletensor_worker.backends.repetition import Repetition

_NUMBER_CODES = {dtypes.bool_: "?", dtypes.int64: "q", dtypes.uint64: "Q", dtypes.float64: "d"}
_NUMBER_CODES[dtypes.complex128] = "16s"  # `struct` has no code for it, so it goes as its bytes.
_MAX_UNROLLED_LOOP = 320  # Instructions.

# For each slot, in the order in which a call supplies them: a number's dtype, or None.
Slots: TypeAlias = Mapping[int, DType | None]
Argument: TypeAlias = Late | np.generic | npt.NDArray[np.void]


def _literal(element: np.generic) -> str:
    kind, size = c_type(element.dtype), element.dtype.itemsize
    if isinstance(element, np.complexfloating):
        return f"{kind}{{{_literal(element.real)}, {_literal(element.imag)}}}"
    return f"reinterpret<{kind}>(u{8 * size}({element.view(f'u{size}'):#x}ull))"


class Source:
    def __init__(self, slots: Slots, index_bits: int, is_watched: bool) -> None:
        self.slots = slots
        self._names = {slot: f"p{at}" for at, slot in enumerate(slots)}
        self._index_bits = index_bits
        self._is_watched = is_watched
        self._sizes: list[int] = []
        self._settings: dict[Expr, str] = {}
        self._lines: list[str] = []
        self._indent = "  "
        self._variables = 0

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def bookmark(self) -> Callable[[str], None]:
        """Returns a function that adds a line here, until one is added further up."""
        at, indent = len(self._lines), self._indent
        return lambda text: self._lines.insert(at, indent + text)

    @contextlib.contextmanager
    def scope(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[2:]
        self.line("}")

    def unrolled(self, counter: str, count: int) -> contextlib.AbstractContextManager[None]:
        self.line("#pragma unroll")
        return self.scope(f"for (int {counter} = 0; {counter} < {count}; ++{counter})")

    def name(self, prefix: str) -> str:
        self._variables += 1
        return f"{prefix}_{self._variables}"

    def let(self, prefix: str, value: str, kind: str = "Index") -> str:
        name = self.name(prefix)
        self.line(f"{kind} {name} = {value};")
        return name

    def size(self, value: int) -> str:
        """A size, a stride or an offset, which is passed and not compiled."""
        self._sizes.append(value)
        return f"sizes.at[{len(self._sizes) - 1}]"

    def digits(self, number: str, counts: Sequence[int]) -> list[str]:
        """Splits a number into coordinates, fastest first. The last count is not needed."""
        rest, digits = self.let("n", number), []
        for count in counts[:-1]:
            fields = ", ".join(map(self.size, divisor(count, self._index_bits)))
            digits.append(self.let("c", f"Divisor<Index>{{{fields}}}.take_digit({rest})"))
        return [*digits, rest][: len(counts)]

    def pointer(self, slot: int, dtype: DType | str) -> str:
        element = dtype if isinstance(dtype, str) else c_type(dtype)
        return f"static_cast<{element}*>({self._names[slot]})"

    def compute(self, nodes: Iterable[Expr], names: dict[Expr, str]) -> None:
        """Writes a statement for each node that has no name yet, and gives it one."""
        for node in nodes:
            if node not in names:
                value = self._value(node, [names[arg] for arg in node.args])
                names[node] = self.let("e", value, f"const {c_type(node.dtype)}")

    def _value(self, node: Expr, args: list[str]) -> str:
        kind, listed = c_type(node.dtype), ", ".join(args)
        if node.op == ex.NUMBER:
            assert isinstance(node.detail, int)
            return self._names[node.detail]
        if node.op == ex.SETTING:
            return self._settings.setdefault(node, f"s{len(self._settings)}")
        if node.op == ex.LITERAL:
            return _literal(node.element())
        if node.op in (ex.CAST, ex.REINTERPRET):
            return f"{node.op}<{kind}>({listed})"
        if isinstance(node.detail, Repetition):
            return self._repeat(node.detail, *args)
        if node.op == ex.FAULT:
            return f"report({listed}, watch, Fault::{node.detail})"
        return f"{node.op}({listed})"

    def _repeat(self, loop: Repetition, is_needed: str, *args: str) -> str:
        names = dict(zip(loop.state + loop.fixed, args, strict=True))
        kind, body = c_type(loop.state[0].dtype), ex.walk(loop.updates)
        names |= {node: self.let("r", names[node], kind) for node in loop.state}
        table, turn = self.name("rows"), self.name("turn")
        if numbers := ", ".join(f"{kind}({number.hex()})" for row in loop.rows for number in row):
            self.line(f"static constexpr {kind} {table}[][{len(loop.row)}] = {{{numbers}}};")
        is_short = len(loop.rows) * sum(node.cost for node in body) <= _MAX_UNROLLED_LOOP
        self.line("#pragma unroll" if is_short else "#pragma unroll 1")
        goes_on = f"{is_needed} && {turn} < {len(loop.rows)}"
        with self.scope(f"for (int {turn} = 0; {goes_on}; ++{turn})"):
            inner = names | {node: f"{table}[{turn}][{at}]" for at, node in enumerate(loop.row)}
            self.compute(body, inner)
            following = [self.let("r", inner[update], kind) for update in loop.updates]
            for node, value in zip(loop.state, following, strict=True):
                self.line(f"{names[node]} = {value};")
        self.compute(ex.walk([loop.result]), names)
        return names[loop.result]

    def finish(self, threads: int) -> tuple[Kernel, list[Argument]]:
        """The kernel, and its arguments for `Gpu.prepare`."""
        parameters: dict[str, Argument] = {}
        for name, dtype in zip(self._names.values(), self.slots.values(), strict=True):
            if dtype is None:
                parameters[f"void* {name}"] = ADDRESS
            else:
                parameters[f"{c_type(dtype)} {name}"] = Late(_NUMBER_CODES[dtype])
        if self._is_watched:
            parameters["Watch watch"] = WATCH
        for node, name in self._settings.items():
            parameters[f"{c_type(node.dtype)} {name}"] = node.element()
        sizes = struct(self._sizes, self._index_bits)
        parameters[f"Sizes<Index, {len(self._sizes)}> sizes"] = sizes
        lines = [
            '#include "generated.cuh"',
            "namespace primitives {",
            f"using Index = i{self._index_bits};",
            f"__global__ void __launch_bounds__({threads}) generated({', '.join(parameters)}) {{",
            *["  if (watch.tripped()) return;"] * self._is_watched,
            "  const u32 thread = threadIdx.x;",
            "  Index block = blockIdx.x;",
            *self._lines,
            "}}",
        ]
        kernel = Kernel("generated.cu", "primitives::generated", "\n".join(lines))
        return kernel, list(parameters.values())
