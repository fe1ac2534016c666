"""Prints, as JSON, every public name and the parameters that it takes."""

import inspect
import json

import teletensor as tt


def parameters(member):
    if not inspect.isfunction(member):
        return []
    found = inspect.signature(member).parameters.values()
    return [[each.name, each.kind.name, each.default is each.empty] for each in found]


SPACES = ["", "linalg", "fft", "array_api", "Tensor", "Cluster", "Device", "Generator"]
names = {}
for space in SPACES:
    owner = getattr(tt, space) if space else tt
    for name in dir(owner):
        if not name.startswith("_"):
            names[f"{space}.{name}"] = parameters(inspect.getattr_static(owner, name))
print(json.dumps(names))
