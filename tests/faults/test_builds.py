"""A client that waits for a compiler or a library holds up nobody else."""

import contextlib
import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import teletensor as tt
import teletensor.nn.functional as F
from teletensor_worker.backends.cuda import gil
from tests.faults.rig import MiB, connect
from tests.support.workers import eventually

PATIENCE = 60


class Builder:
    """A worker whose builds can be held up."""

    def __init__(self, workers, folder, backend, *arguments):
        self._folder = folder
        launcher = [Path(__file__).with_name("building_worker.py"), folder]
        self.worker = workers.start(*arguments, launcher=launcher, backend=backend)

    def connect(self):
        return connect(self.worker, timeout=PATIENCE)

    @contextlib.contextmanager
    def held(self, build, start):
        """Gives what `start` returns, once the worker is in that build."""
        os.mkfifo(path := self._folder / build)
        os.link(path, own := self._folder / f"{build}.own")
        started = start()
        with open(own, "w"):
            own.unlink()
            yield started


@pytest.fixture(scope="module")
def on_cpu(lasting_workers, tmp_path_factory):
    return Builder(lasting_workers, tmp_path_factory.mktemp("builds"), "numpy")


@pytest.fixture(scope="module")
def on_gpu(lasting_workers, tmp_path_factory):
    builder = Builder(lasting_workers, tmp_path_factory.mktemp("builds"), "cupy")
    yield builder
    builder.worker.kill()
    assert "WARNING" not in builder.worker.log()


def numbers(cluster, *values):
    return tt.tensor(values, device=cluster.devices[0])


@pytest.mark.parametrize("wrap", [lambda function: function, tt.compile], ids=["plain", "compiled"])
def test_others_are_served_and_its_own_commands_keep_their_order(on_cpu, wrap, threads):
    with on_cpu.connect() as ours, on_cpu.connect() as theirs:
        x, y = numbers(ours, 1, 2), numbers(theirs, 3, 4)
        with on_cpu.held("neg", lambda: wrap(lambda x: -x + x * 10)(x)) as result:
            x += 1
            waiting = threads.submit(lambda: (result + x).tolist())
            for _ in range(20):
                assert (-y).tolist() == [-3, -4]
            with on_cpu.connect() as newcomer:
                assert numbers(newcomer, 5, 6).sum().item() == 11
            assert not waiting.done()
        assert waiting.result(PATIENCE) == [11, 21]


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_each_client_goes_on_when_its_own_build_ends(on_cpu, first_to_end):
    with on_cpu.connect() as one, on_cpu.connect() as other, on_cpu.connect() as third:
        x, y, gates = (
            numbers(one, 1, -2),
            numbers(other, 3, -4),
            [contextlib.ExitStack() for _ in "xy"],
        )
        results = [
            (gates[0].enter_context(on_cpu.held("neg", x.neg)), [-1, 2]),
            (gates[1].enter_context(on_cpu.held("abs", y.abs)), [3, 4]),
        ]
        for at in (first_to_end, 1 - first_to_end):
            assert numbers(third, 5, 6).sum().item() == 11
            gates[at].close()
            assert results[at][0].tolist() == results[at][1]


def test_a_client_that_leaves_meanwhile_leaves_nothing(on_cpu):
    with on_cpu.connect() as theirs:
        memory, ours = theirs.devices[0].memory, on_cpu.connect()
        x = tt.ones(MiB, device=ours.devices[0])
        with on_cpu.held("neg", x.neg):
            ours.close()
            assert numbers(theirs, 5, 6).sum().item() == 11
        eventually(lambda: memory().allocated == 0)


def test_a_reader_keeps_its_version_of_a_table_that_changes_meanwhile(on_cpu):
    with on_cpu.connect() as reader, on_cpu.connect() as writer:
        writer.publish("items", {"id": numbers(writer, 0, 1), "x": numbers(writer, 5, 6)})
        with on_cpu.held("neg", reader.get("items")["x"].neg) as negated:
            writer.upsert("items", {"id": [1], "x": [7]}, key="id")
            assert writer.get("items")["x"].tolist() == [5, 7]
        assert negated.tolist() == [-5, -6]
        writer.unpublish("items")


def test_a_change_waits_for_a_reader_if_the_table_has_no_room_for_a_copy(
    workers, tmp_path, threads
):
    builder = Builder(workers, tmp_path, "numpy", "--memory-limit", 6 * MiB)
    with builder.connect() as reader, builder.connect() as writer:
        writer.publish("rows", tt.ones(1024, 1024, device=writer.devices[0]))
        with builder.held("neg", reader.get("rows")[0, :2].neg) as negated:
            appending = threads.submit(writer.append, "rows", np.zeros((1, 1024), "f4"))
            with pytest.raises(TimeoutError):
                appending.result(0.2)
        appending.result(PATIENCE)
        assert negated.tolist() == [-1, -1]
        assert writer.get("rows")[-2:, 0].tolist() == [1, 0]


def test_threads_are_used_again(on_cpu):
    process = psutil.Process(on_cpu.worker.process.pid)
    with on_cpu.connect() as ours:
        x = numbers(ours, 1, 2)
        before = process.num_threads()
        for _ in range(20):
            x = -x
        assert x.tolist() == [1, 2]
        assert process.num_threads() <= before + 1


def test_a_worker_stops_in_the_middle_of_a_build(workers, tmp_path):
    builder = Builder(workers, tmp_path, "numpy")
    ours = builder.connect()
    with contextlib.closing(ours), builder.held("neg", numbers(ours, 1, 2).neg):
        builder.worker.process.terminate()
        assert builder.worker.process.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it loads a library from memory")
def test_a_caller_that_keeps_the_gil_frees_it_in_the_chosen_functions(tmp_path, threads):
    maps = psutil.Process().memory_maps()
    libc = next(each.path for each in maps if Path(each.path).name.startswith(("libc.", "libc-")))
    keeping = ctypes.PyDLL(None, handle=gil.freeing(libc, {"creat": 2, "open": 2})._handle)
    os.mkfifo(gate := tmp_path / "gate")

    def find_a_reader():
        with contextlib.suppress(OSError):  # Which it raises until one waits in `open`.
            return os.open(gate, os.O_WRONLY | os.O_NONBLOCK)

    found = []
    searching = threads.submit(eventually, lambda: found.append(find_a_reader()) or found[-1])
    os.close(keeping.open(bytes(gate), os.O_RDONLY))
    searching.result()
    os.close(found[-1])
    assert keeping.getpid() == os.getpid()


def attention(x):
    heads = x.view(1, 4, 1024, 64).half()
    return F.scaled_dot_product_attention(heads, heads, heads).float()


def convolution(x, stride=1):
    return F.conv2d(x.view(8, 8, 64, 64), x[:576].view(8, 8, 3, 3), stride=stride)


FIRST_CALLS = {
    "a generated kernel": ("kernel", tt.erf),
    "a written kernel": ("kernel", lambda x: F.max_pool2d(x.view(1, 1, 512, 512), 2)),
    "several written kernels": ("kernel", lambda x: x.topk(300)[0]),
    "CuPy's kernel": ("cupy", lambda x: x.view(-1, 2).to(tt.complex64).prod(1).real),
    "a convolution": ("plan", convolution),
    "attention": ("plan", attention),
    "a program's plan": ("plan", tt.compile(lambda x: convolution(x, 2).relu())),
    "a program's kernel": ("kernel", tt.compile(lambda x: (x.sin() * x).cos())),
}


def layers(x):
    for _ in range(8):
        x = (x @ x).tanh().cumsum(1) / 16
    return x


@pytest.mark.gpu
@pytest.mark.parametrize("name", FIRST_CALLS)
def test_others_run_and_replay_graphs_during_a_gpus_first_call(on_gpu, on_cpu, name, threads):
    (build, function), random = FIRST_CALLS[name], np.random.default_rng(0)
    data, square = random.uniform(-1, 1, (2, 1 << 18)).astype("f4"), random.random((16, 16), "f4")
    with on_cpu.connect():
        wanted, wanted_square = (
            [function(tt.tensor(x)).numpy() for x in data],
            layers(tt.tensor(square)).numpy(),
        )
    with on_gpu.connect() as one, on_gpu.connect() as twin, on_gpu.connect() as theirs:
        xs = [tt.tensor(x, device=own.devices[0]) for x, own in zip(data, (one, twin), strict=True)]
        y = tt.tensor(square, device=theirs.devices[0])
        earlier, compiled = tt.compile(lambda y: layers(y.T)), tt.compile(layers)
        for _ in range(3):  # So that the kernels which graphs need do not come to the gate.
            earlier(y).numpy()
        compiled(y).numpy()
        with on_gpu.held(build, lambda: threads.submit(lambda: function(xs[0]).numpy())) as first:
            second = threads.submit(lambda: function(xs[1]).numpy())
            for _ in range(4):  # The first of these would capture a graph.
                np.testing.assert_allclose(compiled(y), wanted_square, atol=1e-4)
            assert not first.done()
        for _ in range(50):  # While the build goes on.
            np.testing.assert_allclose(compiled(y), wanted_square, atol=1e-4)
        for result, expected in zip((first, second), wanted, strict=True):
            np.testing.assert_allclose(result.result(PATIENCE), expected, atol=2e-3)
        np.testing.assert_allclose(compiled(y), wanted_square, atol=1e-4)
        assert "replayed from CUDA graphs" in compiled.explain(y)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_crowd_makes_the_same_first_calls_at_once(workers, tmp_path, on_cpu):
    functions = [function for _, function in FIRST_CALLS.values()] + [
        lambda x: tt.fft.rfft(x.view(256, -1), norm="forward").abs(),
        lambda x: tt.linalg.svdvals(x[:256].view(16, 16)),
        lambda x: x[x > 0.5].sort()[0],
        tt.compile(lambda x: layers(x[:256].view(16, 16))),
    ]
    data = np.random.default_rng(0).uniform(-1, 1, (6, 1 << 18)).astype("f4")
    builder = Builder(workers, tmp_path, "cupy")

    def work(at):
        with builder.connect() as own, on_cpu.connect() as reference:
            x, y = (tt.tensor(data[at], device=each.devices[0]) for each in (own, reference))
            for function in functions[at // 2 * 4 :] + functions[: at // 2 * 4]:
                wanted = function(y).numpy()
                for _ in range(3):
                    np.testing.assert_allclose(function(x), wanted, atol=2e-3)

    with ThreadPoolExecutor(len(data)) as crowd:
        list(crowd.map(work, range(len(data))))
    assert "WARNING" not in builder.worker.log()


@pytest.mark.gpu
def test_a_bad_index_stays_with_its_client(on_gpu):
    def look_up(x, at):
        return x[at].to(tt.complex64).cumprod(0).real[at]

    with on_gpu.connect() as ours, on_gpu.connect() as theirs:
        x, y, compiled = numbers(ours, 0.0, 0.5), numbers(theirs, 0.0, 0.5), tt.compile(look_up)
        good, bad = numbers(theirs, 1, 0), numbers(ours, 1, 7)
        with on_gpu.held("cupy", lambda: compiled(x, bad)) as spoiled:
            assert y.add_(1)[good].tolist() == [1.5, 1]
        with pytest.raises(IndexError, match="index 7"):
            spoiled.numpy()


@pytest.mark.gpu
def test_a_client_that_leaves_during_a_plan_leaves_nothing(on_gpu):
    with on_gpu.connect() as theirs:
        memory, ours = theirs.devices[0].memory, on_gpu.connect()
        x = tt.ones(1 << 18, device=ours.devices[0])
        with on_gpu.held("plan", lambda: tt.compile(convolution)(x, 3)):
            ours.close()
            assert numbers(theirs, 5, 6).tolist() == [5, 6]
        eventually(lambda: memory().allocated == 0, PATIENCE)
