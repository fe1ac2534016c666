"""Ctrl-C, and other signals, at any point."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import zmq

from teletensor_protocol import sockets
from tests.faults.rig import running
from tests.support.workers import TOKEN, eventually, run_program


@pytest.mark.slow
@pytest.mark.parametrize("how", ["local", "connect"])
def test_360_interrupts_in_ops_transfers_resize_and_nonzero(worker, how):
    source = Path(__file__).with_name("interrupted.py").read_text()
    env = os.environ | {"TELETENSOR_TOKEN": TOKEN, "TELETENSOR_WORKERS": worker.address}
    printed = run_program(source, how, 25, env=env)
    assert (
        printed
        == "Ops 100\nUpload 25\nDownload 25\nResize 100\nNonzero 100\nLongUpload 10\nleft 0\n"
    )


def test_ctrl_c_in_the_terminal_spares_local_workers():
    source = """
        import teletensor as tt
        tt.local(1, backend="numpy")
        x = tt.ones(2)
        try:
            print("ready")
            while True:
                x.numpy()
        except KeyboardInterrupt:
            print("interrupted")
        input()
        print(x.tolist())
    """
    with running(source) as program:
        assert program.stdout.readline() == "ready\n"
        os.killpg(program.pid, signal.SIGINT)
        assert program.communicate("\n")[0] == "interrupted\n[1.0, 1.0]\n"


def test_a_signal_handler_that_calls_in_is_served_or_refused_but_never_hangs(worker):
    source = """
        import signal, teletensor as tt
        x, total, outcomes = tt.ones(1), tt.zeros(1), []

        def handler(*_):
            try:
                outcomes.append(x.item())
            except RuntimeError as error:
                outcomes.append(str(error)[:16])

        signal.signal(signal.SIGALRM, handler)
        added = 0
        while len(outcomes) < 50 or len(set(outcomes)) < 2:
            seen = len(outcomes)
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + seen * 1e-5)
            while len(outcomes) == seen:
                total += 1
                added += 1
        print(sorted(map(str, set(outcomes))), total.item() == added)
    """
    with running(source, worker) as program:
        assert program.stdout.readline() == "['1.0', 'a signal handler'] True\n"
        assert program.wait() == 0


def test_exiting_while_an_interrupted_upload_is_still_being_sent(proxy):
    source = """
        import signal, time, numpy as np, teletensor as tt
        cluster = tt.connect(lease=0)
        def interrupt_once_under_way(*_):
            if cluster.stats().bytes_sent > 30 << 20:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt_once_under_way)
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        try:
            tt.tensor(np.ones(200 << 20, np.uint8))
        except KeyboardInterrupt:
            print("interrupted")
        time.sleep(0.3)
    """
    proxy.bytes_per_second = 20e6
    env = os.environ | {"TELETENSOR_TOKEN": TOKEN, "TELETENSOR_WORKERS": proxy.address}
    assert run_program(source, env=env) == "interrupted\n"


@pytest.mark.parametrize(
    ("command", "status"),
    [("teletensor", 130), ("teletensor_worker", 0), ("teletensor_worker.health", 130)],
)
@pytest.mark.parametrize("slow", [["zmq"], ["logging", "typing"]], ids=["late", "early"])
def test_ctrl_c_in_a_command_that_is_still_importing_prints_nothing(
    tmp_path, command, status, slow
):
    for module in slow:
        (tmp_path / f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    script = tmp_path / command.replace("_", "-")
    script.write_text(f"import {command.partition('.')[0]}, zmq")
    for start in [["-m", command], [f"-m{command}"], [script]][: 2 if "." in command else 3]:
        arguments = [sys.executable, *start, "--help"]
        done = subprocess.run(arguments, capture_output=True, cwd=tmp_path, timeout=60)
        assert (done.returncode, done.stdout, done.stderr) == (status, b"", b"")


@pytest.mark.slow
def test_ctrl_c_while_connecting_or_starting_leaves_no_descriptor_or_process(worker):
    source = """
        import _thread, random, signal, time, psutil, teletensor as tt
        from teletensor._core.defaults import open_clusters
        me, rng = psutil.Process(), random.Random(0)
        tt.connect().close()
        while _thread._count():  # Those of that connection are ending.
            time.sleep(0.01)
        before = me.num_fds(), me.num_threads()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for start, count in [(tt.connect, 60), (lambda: tt.local(2, backend="numpy"), 8)]:
            for _ in range(count):
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 8e-3))
                    start()
                    for _ in range(1000):  # A signal that comes as a sleep begins waits it out.
                        time.sleep(0.01)
                    print("lost an interrupt")
                except KeyboardInterrupt:
                    pass
                for cluster in open_clusters():
                    cluster.close()
        end = time.time() + 10
        while (me.num_fds() > before[0] or me.num_threads() > before[1]) and time.time() < end:
            time.sleep(0.01)
        print(me.num_fds() - before[0], max(me.num_threads() - before[1], 0), me.children())
    """
    env = os.environ | {"TELETENSOR_TOKEN": TOKEN, "TELETENSOR_WORKERS": worker.address}
    assert run_program(source, env=env) == "0 0 []\n"


def test_a_signal_handler_that_defines_a_program_while_one_is_being_defined(worker):
    source = """
        import signal, sys, teletensor as tt
        x = tt.ones(1)

        def handler(*_):
            try:
                tt.compile(lambda x: x * 2 + 1)(x)
            except RuntimeError as error:
                print(str(error)[:16])

        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "make_room":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, handler)
        sys.setprofile(interrupt)
        print(tt.compile(lambda x: x * 3 + 1)(x).item())
    """
    with running(source, worker) as program:
        assert program.stdout.read() == "a signal handler\n4.0\n"


def test_ctrl_c_between_the_two_frames_of_a_socket_s_event(worker):
    with zmq.Context() as context:
        watched = sockets.Monitored(
            context.socket(zmq.DEALER), worker.address, {zmq.LINGER: 0}, zmq.EVENT_ALL
        )
        with contextlib.closing(watched):
            watched.monitor.recv()  # As far as the interrupted call got.
            eventually(lambda: zmq.EVENT_DISCONNECTED in dict(watched.events()))
