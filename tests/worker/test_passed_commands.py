"""When a copy is given up while commands overtake it, on the worker's core with no sockets."""

import random

import pytest

from teletensor_protocol import messages as m
from tests.fuzz.callers import ADD_IN_PLACE, Crowd, Peer
from tests.fuzz.rig import Rig


@pytest.fixture
def crowd():
    peers = {name: Peer(name) for name in "ab"}
    for peer in peers.values():
        peer.is_frozen = True
    with Rig(lambda source: peers[source.name]) as rig:
        crowd = Crowd(rig, random.Random(0), list(peers.values()))
        yield crowd
        crowd.finish()
    assert not rig.findings


def test_a_read_gives_up_although_its_frees_have_run_first(crowd):
    away, slow = crowd.peers
    crowd.read(late := crowd.take(away))
    crowd.outwait()
    copy = crowd.take(slow)
    crowd.send(m.Caller(1))
    crowd.pause(3)
    crowd.garbage.append(copy)
    crowd.read(late)
    slow.is_frozen = False
    crowd.outwait()
    assert not crowd.expected


def test_a_read_that_has_been_answered_does_not_make_another_copy_give_up(crowd):
    away, slow = crowd.peers
    copy = crowd.take(away)
    crowd.send(m.Call(ADD_IN_PLACE, (copy, copy), (copy,), 0))
    crowd.send(m.Caller(1))
    crowd.read(crowd.take(slow))
    crowd.send(m.Caller(2))
    crowd.pause(6)
    slow.is_frozen = False
    crowd.outwait()
    assert crowd.rig.counts["same"] == 1
    assert not crowd.rig.counts["lost"]
