"""What a user is told who asks for a name of PyTorch's that does not exist here."""

from typing import NoReturn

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
