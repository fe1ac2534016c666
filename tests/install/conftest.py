"""These tests download packages, and are collected only by `make test-install`."""

import os

import pytest

if not os.environ.get("TELETENSOR_TEST_INSTALL"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def private_settings():
    """Leaves HOME to the installers. An `Environment` gives its programs one of their own."""
