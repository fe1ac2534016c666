"""`make lint` checks the layers. It takes a package as a whole, and this takes each file."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_names(node):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            continue
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif not isinstance(child, ast.expr):
            yield from imported_names(child)


def test_no_file_is_in_an_import_cycle():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts[1:]).removesuffix(".__init__"): path
        for folder in ("master", "worker", "protocol")
        for path in (ROOT / folder).rglob("*.py")
    }
    graph = {
        module: {
            name if name in paths else name.rpartition(".")[0]
            for name in imported_names(ast.parse(path.read_text()))
        }
        for module, path in paths.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("teletensor._core.tensor") < order.index("teletensor._ops.views")
