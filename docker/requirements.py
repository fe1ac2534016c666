"""Prints what it takes to build and run the project in this folder, with the extras named."""

import sys
import tomllib
from pathlib import Path

settings = tomllib.loads(Path("pyproject.toml").read_text())
project = settings["project"]
extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
print(*settings["build-system"]["requires"], *project["dependencies"], *extras, sep="\n")
