"""These tests need what tests/compose/run prepares, and are not collected without it."""

import os

import pytest

from tests.compose.stack import Stack

if not os.environ.get("TELETENSOR_TEST_COMPOSE"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def private_settings():
    """Leaves HOME as it is, since Docker keeps its settings and plugins there."""


@pytest.fixture(scope="session")
def running_stack():
    return Stack()


@pytest.fixture
def stack(running_stack):
    yield running_stack
    for worker in running_stack.workers:
        worker.restore()
