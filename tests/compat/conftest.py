"""Tries this checkout against the last release, which is installed from git's history."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.workers import TOKEN

RELEASE = "df076fe"
ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"


class Version(NamedTuple):
    """One version of the three packages, which child processes can be made to import."""

    paths: list[Path]

    def environment(self, *paths, workers=()):
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [*self.paths, *paths])),
            "TELETENSOR_TOKEN": TOKEN,
            "TELETENSOR_WORKERS": ",".join(worker.address for worker in workers),
        }

    def start_worker(self, workers, *arguments):
        return workers.start(*arguments, env=self.environment())

    def run(self, *arguments, workers=(), imports=(), cwd=None):
        """Runs Python, and returns what it printed."""
        done = subprocess.run(
            [sys.executable, "-P", *map(str, arguments)],
            env=self.environment(*imports, workers=workers),
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout


@pytest.fixture(scope="session")
def release_tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("release")
    archive = subprocess.run(f"git archive {RELEASE}", shell=True, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the last release, {RELEASE}, is not in this folder's git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=tree, check=True)
    return tree


@pytest.fixture(scope="session")
def old(release_tree, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", site, release_tree]
    subprocess.run([sys.executable, *install], check=True)
    version = Version([site])
    assert version.run("-c", "import teletensor; print(teletensor.__file__)").startswith(str(site))
    return version


@pytest.fixture(scope="session")
def new():
    return Version([ROOT / folder for folder in ("master", "worker", "protocol")])
