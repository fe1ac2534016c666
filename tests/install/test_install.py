"""Builds the packages, installs them outside the checkout, and uses them as a new user would."""

import json
import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.install.environments import (
    PROJECT,
    PYTHONS,
    ROOT,
    SETTINGS,
    Environment,
    floors,
    run,
    uv,
)
from tests.support import readme

OLDEST, NEWEST = PYTHONS[0], PYTHONS[-1]
EXTRAS = ["dask", "demo", "scipy"]  # Those with floors, but for CuPy's, which need a GPU.
TEST_TOOLS = [
    "hypothesis",
    "ipython",
    "psutil",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "safetensors",
]

# Between them, these use the libraries that we require, and run every op in every dtype.
QUICK_TESTS = [
    "tests/protocol",
    "tests/cli",
    "tests/files/test_load.py",
    "tests/files/test_save.py",
    "tests/api/test_tensor.py",
    "tests/ops/test_table.py::test_every_dtype",
]
PROGRESS_TEST = "tests/files/test_streaming.py::test_a_terminal_shows_a_bar_for_long_transfers_only"

USE_A_WORKER = """
import numpy as np, teletensor as tt
with tt.connect() as cluster:
    tt.save(tt.tensor(np.array([3, 0, 7])), "x.safetensors")
    cluster.publish("x", tt.load("x.safetensors"))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)
    return folder


@pytest.fixture(scope="module")
def wheel(built):
    (wheel,) = built.glob("*.whl")
    return wheel


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "dist-info" not in name}


def do_the_main_job(environment):
    """It must have been installed with the `demo` extra."""
    where = environment.run("python", "-c", "import teletensor; print(teletensor.__file__)")
    assert where.startswith(str(environment.prefix))
    assert list(
        environment.prefix.glob("lib/*/site-packages/teletensor_worker/backends/cuda/kernels/*.cu")
    )

    for source, promised in readme.programs():
        assert environment.run("python", "-c", source).splitlines() == promised

    shutil.copy(ROOT / "examples/digits.py", environment.home)
    assert "accuracy: 98.83%" in environment.run("python", "digits.py")

    token = environment.run("teletensor", "token")
    assert (environment.home / ".config/teletensor/token").read_text() == token
    with environment.worker() as address:
        environment.run("python", "-c", USE_A_WORKER, TELETENSOR_WORKERS=address)
        assert " up " in environment.run("teletensor", "status", address)
        status = json.loads(environment.run("teletensor", "status", "--json", address))
        assert status["workers"][0]["published"] == [{"name": "x", "nbytes": 24}]
        assert environment.run("teletensor", "topk", "x", "-k", 1, "-w", address) == "2\t7\n"
    assert environment.run("teletensor", "nonzero", "x.safetensors") == "0\n2\n"


def pass_the_quick_tests(environment, *more):
    environment.install(*TEST_TOOLS)
    options = ["-q", "--numprocesses", "auto", "--maxprocesses", 4, "-p", "no:cacheprovider"]
    tests = [ROOT / each for each in (*QUICK_TESTS, *more)]
    environment.run("python", "-m", "pytest", *options, *tests)


def test_the_wheel_holds_the_three_packages_whole_and_nothing_else(wheel):
    packages = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    sources = run("git", "ls-files", "-co", "--exclude-standard", *packages, cwd=ROOT).split()
    found = contents(wheel)
    assert found == {each.split("/", 1)[1]: (ROOT / each).read_bytes() for each in sources}
    assert {f"{package.split('/')[1]}/py.typed" for package in packages} <= found.keys()
    assert {
        f"teletensor_worker/backends/cuda/kernels/{name}" for name in ("nonzero.cu", "common.cuh")
    } <= {*found}


def test_the_oldest_build_backend_makes_the_same_wheel_from_the_checkout(wheel, tmp_path):
    pins = tmp_path / "pins.txt"
    oldest = floors(SETTINGS["build-system"]["requires"])
    pins.write_text("".join(f"{name}=={version}\n" for name, version in oldest.items()))
    uv("build", "--wheel", "--build-constraints", pins, "--out-dir", tmp_path, ROOT)
    assert contents(tmp_path / wheel.name) == contents(wheel)


def test_the_sdist_has_the_tests_and_no_secret(built):
    (sdist,) = built.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        tops = {name.split("/")[1] for name in archive.getnames()}
    assert {"docs", "examples", "tests"} <= tops
    assert tops.isdisjoint({".secrets", ".venv"})


def test_the_wheel_on_the_oldest_python(wheel, tmp_path):
    assert PROJECT["requires-python"] == f">={OLDEST}"
    environment = Environment(tmp_path, OLDEST)
    environment.install(wheel)
    source, promised = readme.programs()[0]  # With no extra at all.
    assert environment.run("python", "-c", source).splitlines() == promised
    environment.install(f"{wheel}[demo]")
    do_the_main_job(environment)


def test_a_git_url_through_pip(tmp_path):
    """This installs the last commit, and not the working tree."""
    environment = Environment(tmp_path, OLDEST)
    pip = [sys.executable, "-m", "pip", "--python", environment.python]
    run(*pip, "install", "--no-compile", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    environment.install(*PROJECT["optional-dependencies"]["demo"])
    do_the_main_job(environment)


def test_the_newest_python(wheel, tmp_path):
    environment = Environment(tmp_path, NEWEST)
    environment.install(f"{wheel}[{','.join(EXTRAS)}]")
    do_the_main_job(environment)
    pass_the_quick_tests(environment)


def test_the_oldest_dependencies(wheel, tmp_path):
    environment = Environment(tmp_path, OLDEST)
    extras = [f"--extra={name}" for name in EXTRAS]
    environment.install("--resolution", "lowest-direct", "-r", ROOT / "pyproject.toml", *extras)
    environment.install(wheel)
    do_the_main_job(environment)
    pass_the_quick_tests(environment, PROGRESS_TEST)

    optional = [each for name in EXTRAS for each in PROJECT["optional-dependencies"][name]]
    declared = floors(PROJECT["dependencies"] + optional)
    assert {name: environment.version_of(name) for name in declared} == declared
