"""Clean Python environments, and what pyproject.toml says may be in them."""

import contextlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]
PYTHONS = [each.split()[-1] for each in PROJECT["classifiers"] if ":: Python :: 3." in each]

# None of the caller's settings may lead back to the checkout, or to their own workers.
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "PYTEST", "TELETENSOR", "VIRTUAL_ENV"))
}


def run(*command, env=CLEAN, cwd=None):
    done = subprocess.run(
        list(map(str, command)),
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--no-config", *arguments)


def floors(requirements):
    """The version after each requirement's `>=`."""
    return {
        each.name: Version(bound.version)
        for each in map(Requirement, requirements)
        for bound in each.specifier
        if bound.operator == ">="
    }


def find_python(version, folder):
    """One that is here, else one from micromamba, else a request that uv will download."""
    with contextlib.suppress(AssertionError):
        return uv("python", "find", "--system", "--no-project", version).strip()
    if not shutil.which("micromamba"):
        return version
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--prefix", folder, *channel, f"python={version}")
    return folder / "bin/python"


class Environment:
    """A virtual environment, with an empty folder that its programs have for a home."""

    def __init__(self, folder, version):
        self.prefix, self.home = folder / "venv", folder / "home"
        self.python = self.prefix / "bin/python"
        self.home.mkdir()
        uv("venv", "--python", find_python(version, folder / "python"), self.prefix)
        path = os.pathsep.join([str(self.python.parent), os.defpath])
        self.variables = CLEAN | {"HOME": str(self.home), "PATH": path}
        assert self.run("python", "--version").startswith(f"Python {version}.")

    def install(self, *arguments):
        """Only wheels, so that a dependency with none for this Python is an error."""
        uv("pip", "install", "--python", self.python, "--only-binary", ":all:", *arguments)

    def run(self, *command, **variables):
        return run(*command, env=self.variables | variables, cwd=self.home)

    def version_of(self, name):
        program = f"import importlib.metadata as m; print(m.version({name!r}))"
        return Version(self.run("python", "-c", program))

    @contextlib.contextmanager
    def worker(self):
        """Gives its address."""
        with subprocess.Popen(
            ["teletensor-worker", "--bind", "127.0.0.1:0"],
            env=self.variables,
            cwd=self.home,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                line = process.stdout.readline()
                assert line.startswith("listening on ")
                yield line.split()[-1]
            finally:
                process.kill()
