"""Tests that take `cluster` or `device` run against a real worker process on each backend here."""

import gc
import os
import signal
from pathlib import Path

import pytest

import teletensor as tt
from teletensor_worker import ops
from tests.support.leaks import leaving_nothing
from tests.support.machine import has_gpu
from tests.support.workers import Workers

pytest.register_assert_rewrite("tests.support.arrays", "tests.ops.harness")
ops.register_all()  # For the tests that run a worker's code in their own process.


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, and its children would inherit that."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection():
    gc.disable()  # Until `pytest_collection_finish`. Nearly all that is made meanwhile stays.


def pytest_collection_modifyitems(config, items):
    """Over half of the cases need a GPU. Without one, even skipping them takes a while."""
    if not has_gpu():
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish():
    """The checks for leaks collect garbage often, and need not look at modules and test items."""
    gc.collect()
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True)
def private_settings(tmp_path_factory, monkeypatch):
    """No test sees the token or the workers of whoever runs it. Compiled kernels are shared."""
    for variable, folder in [
        ("XDG_CACHE_HOME", ".cache"),
        ("CUPY_CACHE_DIR", ".cupy/kernel_cache"),
    ]:
        monkeypatch.setenv(variable, os.environ.get(variable) or str(Path.home() / folder))
    home = tmp_path_factory.getbasetemp() / "home"
    home.mkdir(exist_ok=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("TELETENSOR_TOKEN", raising=False)
    monkeypatch.delenv("TELETENSOR_TOKEN_FILE", raising=False)
    monkeypatch.delenv("TELETENSOR_WORKERS", raising=False)


@pytest.fixture(scope="session", params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def shared_cluster(backend):
    with tt.local(1, backend=backend) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The default cluster. The test must leave no tensor and no unraised failure behind."""
    with leaving_nothing(shared_cluster):
        yield shared_cluster


@pytest.fixture
def device(cluster):
    return cluster.devices[0]


@pytest.fixture
def workers(tmp_path):
    """Starts worker daemons on TCP, and ends them after the test."""
    with Workers(tmp_path) as workers:
        yield workers
