"""Writes docs/classes.md from the docstrings: `python -m tests.ops.classes`."""

import inspect

import teletensor as tt
from tests.ops.reference import PAGE as OPS_PAGE
from tests.ops.reference import arguments, summary

PAGE = OPS_PAGE.with_name("classes.md")

INTRODUCTION = """# Reference of classes and errors

`python -m tests.ops.classes` writes this page from the docstrings, and a test checks it against
the code. `help()` tells more about each name. The ops of a `Tensor` are in [ops.md](ops.md).
"""


def members(kind):
    for name, member in inspect.getmembers_static(kind):
        if name.startswith("_"):
            continue
        if isinstance(member, property):
            yield name, member.fget
        elif inspect.isfunction(member) and "._ops." not in member.__module__:
            yield name + arguments(member), member


def render():
    lines = [INTRODUCTION]
    for kind in (tt.Cluster, tt.Device, tt.Tensor):
        lines += [f"## {kind.__name__}\n", inspect.getdoc(kind) + "\n"]
        lines += ["| Member | What it is |", "|---|---|"]
        lines += [*(f"| `{name}` | {summary(member)} |" for name, member in members(kind)), ""]
    lines += ["## Errors and warnings\n", "| Name | Is a | When |", "|---|---|---|"]
    for name, kind in inspect.getmembers(tt, inspect.isclass):
        if issubclass(kind, Exception):
            bases = ", ".join(f"`{base.__name__}`" for base in kind.__bases__)
            lines.append(f"| `tt.{name}` | {bases} | {summary(kind)} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(render())
