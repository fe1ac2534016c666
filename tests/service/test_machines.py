"""Machines that lack something: POSIX, a working CuPy, a recent card, or descriptors."""

import os
import sys

import psutil
import pytest

import teletensor as tt
from teletensor_worker.backends.cuda import cards
from teletensor_worker.errors import StartupError
from tests.support.workers import TOKEN, eventually, pid_of, run_program

# Every process that finds this file on its path does without what Windows lacks.
WITHOUT_POSIX = """
import os, shutil, signal, socket, subprocess, sys, tempfile, threading
tempfile._O_TMPFILE_WORKS = False
for module in ("fcntl", "resource", "termios"):
    sys.modules[module] = None
for module, names in {
    os: "O_NONBLOCK O_DIRECTORY O_NOFOLLOW O_NOCTTY O_TMPFILE O_CLOEXEC eventfd fork getuid sysconf"
    " sched_getaffinity sched_yield register_at_fork pread pwrite preadv fchmod statvfs",
    signal: "SIGALRM SIGPIPE SIGHUP SIGSTOP setitimer",
    socket: "AF_UNIX SOCK_NONBLOCK",
}.items():
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
socket.socketpair = lambda pair=socket.socketpair: pair(1)
"""


def test_local_workers_files_and_the_command_need_no_posix(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_POSIX)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    source = """
        import teletensor as tt
        from teletensor import _cli
        with tt.local(2, backend="numpy") as cluster:
            x = tt.arange(300_000, device=cluster.sharded())
            print(x.device.devices[0].address[:16], x.sum().item())
            tt.save(x[:2], "x.npy")
            print(tt.load("x.npy").tolist())
            try:
                tt.connect(cluster.devices[0].address, insecure=True)
            except tt.AuthenticationError:
                print("closed to others")
        _cli.run(["nonzero", "x.npy"])
    """
    printed = run_program(source, env=env | {"CUDA_VISIBLE_DEVICES": ""}, cwd=tmp_path)
    assert printed == "tcp://127.0.0.1: 44999850000\n[0, 1]\nclosed to others\n1\n"


def test_a_driver_with_a_broken_cupy_gets_one_warning_with_the_cure(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise ImportError('libnvrtc.so.13:\\n no such file')")
    (tmp_path / "nvidia-smi").touch(0o700)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")  # As in a task of Dask's.
    said = r"CPU, .* libnvrtc.so.13: no such file.*teletensor\[cuda13\]"
    with pytest.warns(RuntimeWarning, match=said) as caught, tt.local() as cluster:
        (device,) = cluster.devices
        process = psutil.Process(pid_of(device))
        assert device.backend == "numpy"
        assert "MALLOC_TRIM_THRESHOLD_" not in process.environ()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_card_that_is_too_old_is_refused_by_name():
    cards.check(0, "Tesla T4", (7, 5))
    with pytest.raises(StartupError, match=r"GPU 1, Tesla V100, is too old: .* 7\.0, .* 7\.5"):
        cards.check(1, "Tesla V100", (7, 0))


@pytest.mark.gpu
def test_an_idle_worker_gives_its_pool_back_to_the_driver(workers):
    worker, nbytes = workers.start(backend="cupy"), 1 << 30

    def mapped():  # CUDA maps the card's memory into the addresses of the process.
        return psutil.Process(worker.process.pid).memory_info().vms

    with worker.connect() as cluster:
        kept = tt.ones(1)
        tt.empty(8 * nbytes, dtype=tt.uint8)[0].item()
        busy = mapped()
        eventually(lambda: cluster.devices[0].memory() and mapped() < busy - 4 * nbytes)
        assert kept.item() == 1


def test_connections_take_few_descriptors_and_too_few_are_a_connect_error(workers):
    source = """
        import os, resource, sys, psutil, teletensor as tt
        count = psutil.Process().num_fds
        tt.connect(sys.argv[1]).close()
        before, clusters = count(), [tt.connect(sys.argv[1]) for _ in range(20)]
        print((count() - before) / 20 <= 7)
        outcomes = set()
        for spare in range(16):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count() + spare, 4096))
            for start in (lambda: tt.connect(sys.argv[1]), lambda: spare < 5 and tt.local(1)):
                try:
                    outcomes.add(bool(cluster := start()) and cluster.close())
                except tt.ConnectError as error:
                    outcomes.add(str(error))
            resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        print(*filter(None, outcomes), sep="\\n")
        print(tt.ones(1).item())
        for cluster in clusters:
            cluster.close()
        print(count() - before)
    """
    env = os.environ | {"TELETENSOR_TOKEN": TOKEN}
    few, said, one, left = run_program(source, workers.start().address, env=env).splitlines()
    assert (few, one, left) == ("True", "1.0", "0")
    assert said.endswith("Too many open files; close some, or raise the limit with `ulimit -n`")
