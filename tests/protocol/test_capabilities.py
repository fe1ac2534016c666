import pytest

import teletensor as tt
from teletensor_protocol import capabilities, codec
from teletensor_protocol import messages as m

WELCOME = m.Welcome(1, b"s", b"i", 0, 1.0, m.Limits(1, 2, 3), ("add",), "numpy", "CPU", 0, "", b"")


def frame_of(fields):
    header = codec.pack(fields)
    return len(header).to_bytes(4, "little") + header


def test_a_welcome_of_the_first_release_offers_no_optional_request():
    welcome, _ = codec.decode_to_master(frame_of(("welcome", *WELCOME[:12])))
    assert welcome == WELCOME
    assert len(capabilities.lacking(welcome)) == len(capabilities.OPTIONAL)
    assert m.Call not in capabilities.lacking(welcome)


def test_a_worker_offers_all_that_we_know(device):
    assert not capabilities.lacking(device._welcome)


def test_a_request_of_a_later_release_is_parsed_alone_and_in_a_batch():
    frame = frame_of(("command", 1, 0, True, (), ("dance", 3, b"steps")))
    expected = m.Command(1, 0, True, (), m.Unknown("dance"))
    assert codec.decode_to_worker(frame)[0] == expected
    assert codec.decode_to_worker(codec.join([frame]))[0].messages == (expected,)


def test_it_fails_alone_and_says_to_upgrade(device):
    x = tt.arange(3, device=device)
    with pytest.raises(tt.ProtocolError, match="no request 'dance'; upgrade"):
        device._ask(x._data.storage.session, m.Unknown("dance"), m.Done)
    assert x.tolist() == [0, 1, 2]
