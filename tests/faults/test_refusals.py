"""A worker that cannot be used is reported long before the timeout, with what to do."""

import socket

import pytest

import teletensor as tt
from teletensor_protocol import limits
from tests.faults.rig import connect, raises_within
from tests.support.workers import TOKEN


@pytest.mark.parametrize("token", ["wrong", None])
def test_a_wrong_or_missing_token(worker, token):
    with raises_within(2, tt.AuthenticationError, "token=.*TELETENSOR_TOKEN"):
        connect(worker, token=token, timeout=60)


def test_nothing_listening():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with raises_within(5, tt.ConnectError, f"{address}.*Check the address"):
            tt.connect(address, token=TOKEN, timeout=60)


def test_no_common_protocol_version(worker, monkeypatch):
    monkeypatch.setattr(limits, "VERSIONS", (7, 9))
    with raises_within(2, tt.ProtocolError, "versions 7 to 9 .* upgrade teletensor"):
        connect(worker, timeout=60)
