"""The same few jobs through teletensor, a bare socket loop, torch.distributed.rpc and Dask.

Each contender is a client with a server of its own. A job returns what it read, for checking.
"""

import functools
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading

import msgpack
import numpy as np
import zmq

import teletensor as tt

SMALL = np.random.default_rng(0).standard_normal(1000, np.float32)
CHUNK = 1 << 18  # Elements: 1 MiB. Like teletensor, the bare loop doubles it for unencrypted reads.
TOKEN = "a token for the benchmark"

_spawn = multiprocessing.get_context("spawn")


class Daemon:
    """A teletensor worker on TCP."""

    def __init__(self, backend, *, secure=True):
        command = [sys.executable, "-m", "teletensor_worker", "--bind", "127.0.0.1:0"]
        command += ["--backend", backend, "--log-level", "error", *["--insecure"] * (not secure)]
        env = os.environ | {"TELETENSOR_TOKEN": TOKEN}
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)
        self.address = self.process.stdout.readline().split()[-1]
        self.access = {"token": TOKEN} if secure else {"insecure": True}

    def stop(self):
        with self.process:
            self.process.terminate()


class Teletensor:
    """`how` is "curve", "plain" or "local". `detour` maps the worker's address to another."""

    def __init__(self, backend, how, detour=lambda address: address):
        self.daemon = None if how == "local" else Daemon(backend, secure=how == "curve")
        if self.daemon:
            self.cluster = tt.connect(detour(self.daemon.address), **self.daemon.access)
        else:
            self.cluster = tt.local(1, backend=backend)
        self.small, self.big = tt.tensor(SMALL), None

    def var(self):
        return float(self.small.var())

    def in_place(self, count):
        x = tt.zeros(SMALL.size)
        for _ in range(count):
            x.add_(1)
        return float(x[0])

    def chain(self, count):
        x = tt.zeros(SMALL.size)
        for _ in range(count):
            x = x + 1
        return float(x[0])

    def upload(self, data):
        self.big = tt.tensor(data)
        return float(self.big[-1])

    def download(self):
        return self.big.numpy()

    def drop(self):
        self.big = None
        self.cluster.synchronize()

    def close(self):
        self.cluster.close()
        if self.daemon:
            self.daemon.stop()


class Arrays:
    """What the other contenders' servers hold and do, with NumPy or CuPy."""

    def __init__(self, backend):
        self._xp = importlib.import_module(backend)
        self._small = self._xp.asarray(SMALL)
        self._lock = threading.Lock()  # torch.distributed.rpc calls from many threads.
        self.x = self.big = None

    def var(self):
        return float(self._small.var())

    def reset(self):
        self.x = self._xp.zeros(SMALL.size, np.float32)

    def add_(self, number):
        self.x += number

    def add(self, number):
        self.x = self.x + number

    def locked(self, name, *args):
        with self._lock:
            return getattr(self, name)(*args)

    def first(self):
        return float(self.x[0])

    def allocate(self, size):
        self.big = self._xp.empty(size, np.float32)

    def last(self):
        return float(self.big[-1])


def _serve_bare(backend, secret, report):
    arrays, socket = Arrays(backend), zmq.Context().socket(zmq.ROUTER)
    if secret:
        socket.curve_server, socket.curve_secretkey = True, secret
    socket.sndhwm = 0
    report.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        route = socket.recv()
        name, answer, *args = msgpack.unpackb(socket.recv())
        if name == "write":
            part = arrays.big[args[0] : args[0] + CHUNK]
            if backend == "numpy":
                socket.recv_into(part)
            else:
                part.set(np.frombuffer(socket.recv(copy=False), np.float32))
        elif name == "read":
            for start in range(0, arrays.big.size, args[0]):
                part = arrays.big[start : start + args[0]]
                socket.send(route, zmq.SNDMORE)
                socket.send(part if backend == "numpy" else part.get(), copy=False)
        else:
            result = getattr(arrays, name)(*args)
            if answer:
                socket.send(route, zmq.SNDMORE)
                socket.send(msgpack.packb(result))


class Caller:
    """The small jobs, over `ask`, which waits for an answer, and `repeat`, which need not."""

    def var(self):
        return self.ask("var")

    def in_place(self, count):
        return self._count("add_", count)

    def chain(self, count):
        return self._count("add", count)

    def _count(self, name, count):
        self.ask("reset")
        self.repeat(name, count)
        return self.ask("first")


class Bare(Caller):
    """pyzmq and msgpack, with no checks and no recovery. Bulk data is never copied to be sent."""

    def __init__(self, backend, how):
        public, secret = zmq.curve_keypair() if how == "curve" else (None, None)
        ours, theirs = _spawn.Pipe()
        self._server = _spawn.Process(target=_serve_bare, args=(backend, secret, theirs))
        self._server.start()
        self._socket = zmq.Context().socket(zmq.DEALER)
        if secret:
            self._socket.curve_serverkey = public
            self._socket.curve_publickey, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.connect(f"tcp://127.0.0.1:{ours.recv()}")
        self._pack = msgpack.Packer().pack
        self._size, self._step = 0, CHUNK if secret else 2 * CHUNK

    def ask(self, name, *args):
        self._socket.send(self._pack((name, True, *args)))
        return msgpack.unpackb(self._socket.recv())

    def repeat(self, name, count):
        for _ in range(count):
            self._socket.send(self._pack((name, False, 1)))

    def upload(self, data):
        self._size = data.size
        self.ask("allocate", data.size)
        for start in range(0, data.size, CHUNK):
            self._socket.send(self._pack(("write", False, start)), zmq.SNDMORE)
            self._socket.send(data[start : start + CHUNK], copy=False)
        return self.ask("last")

    def download(self):
        data = np.empty(self._size, np.float32)
        self._socket.send(self._pack(("read", False, self._step)))
        for start in range(0, data.size, self._step):
            self._socket.recv_into(data[start : start + self._step])
        return data

    def drop(self):
        self.ask("allocate", 0)

    def close(self):
        self._server.kill()


_arrays = functools.cache(Arrays)


def _rpc_call(backend, name, *args):
    return _arrays(backend).locked(name, *args)


def _join_rpc(rank, rendezvous):
    os.environ |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{rendezvous}", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    return rpc


def _serve_rpc(rendezvous):
    _join_rpc(1, rendezvous).shutdown()


class TorchRpc(Caller):
    """Over TCP, unencrypted. Repeated calls are all sent at once, and may run in any order."""

    def __init__(self, backend):
        self._backend = backend
        self._folder = tempfile.TemporaryDirectory()
        rendezvous = os.path.join(self._folder.name, "rendezvous")
        self._server = _spawn.Process(target=_serve_rpc, args=(rendezvous,))
        self._server.start()
        self._rpc = _join_rpc(0, rendezvous)

    def ask(self, name):
        return self._rpc.rpc_sync("rank1", _rpc_call, (self._backend, name))

    def repeat(self, name, count):
        args = self._backend, name, 1
        for future in [self._rpc.rpc_async("rank1", _rpc_call, args) for _ in range(count)]:
            future.wait()

    def close(self):
        self._rpc.shutdown()
        self._server.join()
        self._folder.cleanup()


def dask_client(workers):
    from distributed import Client

    return Client(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


class DaskActor(Caller):
    """Over TCP, unencrypted. Repeated calls are all sent at once."""

    def __init__(self, backend):
        self._client = dask_client(1)
        self._actor = self._client.submit(Arrays, backend, actor=True).result()

    def ask(self, name):
        return getattr(self._actor, name)().result()

    def repeat(self, name, count):
        for future in [getattr(self._actor, name)(1) for _ in range(count)]:
            future.result()

    def close(self):
        self._client.close()
