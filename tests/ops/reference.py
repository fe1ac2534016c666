"""Writes docs/ops.md from the public functions and op table: `python -m tests.ops.reference`."""

import inspect
import itertools
import re
from pathlib import Path

import teletensor as tt
from teletensor_protocol.ops import TABLE
from teletensor_protocol.ops.elementwise import Ufunc

PAGE = Path(__file__).parents[2] / "docs/ops.md"

INTRODUCTION = """# Reference of ops

`python -m tests.ops.reference` writes this page, and a test checks it against the code. Names and
arguments are PyTorch's, apart from [these differences](differences.md). `help()` tells more about
each. "Forms" says whether a function is also a method `x.f()`, and whether there is an `x.f_()`.
"""

ROWS = """## The op table

What a worker can be asked, for writers of [clients](protocol.md#calls). Every function above is one
of these rows, a composition of them, or a view. A `?` marks an input that may be a scalar, and
"in place" a row that takes a target. The rules are in `protocol/teletensor_protocol/ops/`.

| Row | Family | Inputs | Attributes | In place |
|---|---|---|---|---|"""


def public(namespace):
    found = inspect.getmembers(namespace, inspect.isfunction)
    return {name: function for name, function in found if not name.startswith("_")}


def arguments(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def summary(function):
    return " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split()).replace("|", r"\|")


def functions():
    """(module, line) for every function, and for every method that is no form of one."""
    top, methods = public(tt), public(tt.Tensor)
    for prefix, found in [
        ("tt.", top),
        ("tt.linalg.", public(tt.linalg)),
        ("tt.fft.", public(tt.fft)),
        ("tt.special.", public(tt.special)),
        ("tt.nn.functional.", public(tt.nn.functional)),
        ("tt.nn.grad.", public(tt.nn.grad)),
    ]:
        for name, function in found.items():
            forms = [form for form in (name, f"{name}_") if found is top and form in methods]
            text = ", ".join("in place" if form.endswith("_") else "method" for form in forms)
            yield (
                function,
                f"| `{prefix}{name}{arguments(function)}` | {text} | {summary(function)} |",
            )
    for name, method in methods.items():
        if name.removesuffix("_") not in top:
            yield method, f"| `x.{name}{arguments(method)}` | | {summary(method)} |"


def row(op):
    parameters = inspect.signature(op.rule).parameters.values()
    inputs = [str(p).split(":")[0] for p in parameters if p.kind is not p.KEYWORD_ONLY]
    if isinstance(op.rule, Ufunc):
        inputs = list("abcd"[: op.rule.arity])
    inputs = [name + "?" * (at in op.scalars) for at, name in enumerate(inputs)]
    attrs = [f"`{p.name}`" for p in parameters if p.kind is p.KEYWORD_ONLY]
    inputs, attrs = ", ".join(f"`{name}`" for name in inputs), ", ".join(attrs)
    return (
        f"| `{op.name}` | {op.family.name.lower()} | {inputs} | {attrs} | {'yes' * op.in_place} |"
    )


def topic(entry):
    if entry[0].__module__.startswith("teletensor.nn."):
        return "Layers"
    name = re.sub(r".*\._?", "", entry[0].__module__.removesuffix(".api"))
    return "Clusters" if name in ("connect", "local", "dask", "joining") else name.capitalize()


def render():
    lines = [INTRODUCTION]
    for title, entries in itertools.groupby(sorted(functions(), key=topic), topic):
        lines += [f"## {title}\n", "| Function | Forms | What it does |", "|---|---|---|"]
        lines += [*(line for _, line in entries), ""]
    rows = sorted(TABLE.values(), key=lambda op: (op.family.name, op.name))
    return "\n".join([*lines, ROWS, *map(row, rows), ""])


if __name__ == "__main__":
    PAGE.write_text(render())
