"""Most of these tests call the command in this process, since an interpreter is slow to start."""

from typing import NamedTuple

import pytest

from teletensor import _cli
from teletensor._core.defaults import open_clusters
from tests.support.workers import TOKEN, Workers


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def token(private_settings, monkeypatch):
    monkeypatch.setenv("TELETENSOR_TOKEN", TOKEN)
    for variable in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="package")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="package")
def pair(tmp_path_factory, data_dir, backend):
    """Two workers, which tests must leave as they found them."""
    options = ["--memory-limit", "64MiB", "--metrics-bind", "127.0.0.1:0", "--data-dir", data_dir]
    with Workers(tmp_path_factory.mktemp("pair")) as workers:
        yield [workers.start(*options, backend=backend) for _ in range(2)]


@pytest.fixture
def teletensor(capsys):
    def run(*arguments):
        before = open_clusters()
        try:
            status = _cli.run(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        assert open_clusters() == before
        return Ran(status, *capsys.readouterr())

    return run


@pytest.fixture
def refused(teletensor):
    """Runs a command that must fail with one line, and returns that line."""

    def run(*arguments, status=1):
        ran = teletensor(*arguments)
        assert (ran.status, ran.out) == (status, "")
        (line,) = ran.err.splitlines()
        assert line.startswith("teletensor")
        return line

    return run
