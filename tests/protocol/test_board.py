import mmap
import os
import subprocess
import sys
import time

import pytest

from teletensor_protocol import board
from teletensor_protocol.nameless import nameless_file

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not board.IS_SAFE, reason="has no board")

WRITER = """
import itertools, mmap, sys
from teletensor_protocol.board import Board
shown = Board(memoryview(mmap.mmap(int(sys.argv[1]), 0)))
for packet in itertools.cycle([bytes([mark]) * 60 * mark for mark in range(1, 256)]):
    shown.show(packet)
"""


def test_a_reader_never_gets_a_packet_that_was_being_replaced():
    fd = nameless_file(board.BYTES)
    watched = board.Board(memoryview(mmap.mmap(fd, 0)))
    with subprocess.Popen([sys.executable, "-c", WRITER, str(fd)], pass_fds=[fd]) as writer:
        os.close(fd)
        try:
            count, deadline = 0, time.monotonic() + 60
            while count < 200:
                assert time.monotonic() < deadline
                for packet in filter(None, watched.watch([])):
                    assert packet == packet[:1] * 60 * packet[0]
                    count += 1
        finally:
            writer.kill()


def test_a_packet_that_does_not_fit_is_not_shown():
    memory = memoryview(bytearray(board.BYTES))
    board.Board(memory).show(b"short")
    board.Board(memory).show(bytes(board.BYTES))
    assert [*filter(None, board.Board(memory).watch([]))] == [b"short"]
