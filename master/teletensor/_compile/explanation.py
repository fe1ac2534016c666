"""The text of `explain`."""

from __future__ import annotations

import textwrap

from teletensor._core.tracing.calls import TracedCall
from teletensor._core.tracing.recorder import Break
from teletensor._core.tracing.stages import Run


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def explained(name: str, entry: TracedCall | Break) -> str:
    if isinstance(entry, Break):
        return f"{name} breaks, and so runs plainly: {entry}"
    trace = entry.trace
    copies = len(trace.stages) - len(trace.programs)
    lines = [f"{name} runs as {_count(len(trace.programs), 'program')}, with no break."]
    if copies:
        lines.append(f"Between them it copies {_count(copies, 'tensor')} from worker to worker.")
    if trace.tape.has_guards:
        lines.append("It looks at a float argument in Python, so another value may trace again.")
    runs = (stage for stage, _ in trace.stages if isinstance(stage, Run))
    for number, run in enumerate(runs, 1):
        program = run.program
        sizes = [
            _count(program.whole.steps, "op"),
            _count(len(run.inputs), "input"),
            _count(len(run.outputs), "result"),
        ]
        lines.append(f"Program {number}, on {program.worker.address}: {', '.join(sizes)}")
        lines.append(textwrap.indent(program.explain(), "  "))
    return "\n".join(lines)
