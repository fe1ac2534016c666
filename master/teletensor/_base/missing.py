"""Names that a module lacks: those that it has yet to import, and those that only PyTorch has."""

from collections.abc import Collection, Sequence
from typing import NoReturn

from teletensor_protocol import imports

ADVICE = (
    "; if PyTorch has it, use PyTorch itself on a worker: `import teletensor.torch`, "
    'and move tensors with `.to("tt")`'
)


def refuse(owner: str, name: str, obj: object = None) -> NoReturn:
    advice = "" if name.startswith("_") else ADVICE
    raise AttributeError(f"{owner} has no attribute {name!r}{advice}", name=name, obj=obj)


def refusing_others(module: dict[str, object]) -> None:
    """Given a module's globals. Type checkers do not see this, and so still catch a wrong name."""
    owner = f"module {module['__name__']!r}"
    module["__getattr__"] = lambda name: refuse(owner, name)


def deferring(
    package: dict[str, object], submodules: Collection[str], parts: Sequence[str]
) -> None:
    """Likewise, for a package that imports some names on first use, or when it is listed.

    They are its `submodules`, and the public names of the modules `parts`, which it tries in turn.
    """
    own = package["__name__"]

    def take_names(part: str) -> None:
        for name, value in vars(imports.load(f"{own}.{part}")).items():
            if not name.startswith("_"):
                package.setdefault(name, value)

    def every_name() -> list[str]:
        for part in parts:
            take_names(part)
        for name in submodules:
            find(name)
        return [*package]

    def find(name: str) -> object:
        if name in submodules:
            return imports.load(f"{own}.{name}")
        if name == "__all__":
            # Once imported, our `torch` is a name here, and `import *` would hide PyTorch with it.
            return [each for each in every_name() if not each.startswith("_") and each != "torch"]
        for part in () if name.startswith("_") else parts:
            take_names(part)
            if name in package:
                return package[name]
        refuse(f"module {own!r}", name)

    package.update(__getattr__=find, __dir__=every_name)
