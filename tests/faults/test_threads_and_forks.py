"""One cluster shared by threads, inherited by a child, or used after its close."""

import numpy as np
import pytest

import teletensor as tt
from tests.faults.rig import connect, running


def test_eight_threads_on_one_cluster_with_drops(proxy, threads):
    def work(seed):
        rng = np.random.default_rng(seed)
        for turn in range(25):
            data = rng.integers(-2, 3, 200_000 if turn % 8 == 0 else 50)
            x = tt.tensor(data)
            shared.add_(1)
            if turn == 3 * seed:
                proxy.drop()
            assert np.array_equal((x * seed).numpy(), data * seed)
            assert np.array_equal(x.nonzero().numpy(), np.argwhere(data))
            assert x.resize_(len(data) + 9).sum().item() == data.sum()

    with connect(proxy, timeout=10) as cluster:
        shared = tt.zeros(1)
        list(threads.map(work, range(8)))
        cluster.synchronize()
        assert shared.item() == 8 * 25


@pytest.mark.parametrize("start", ["tt.connect()", "tt.local(1, backend='numpy')"])
def test_forked_children_start_afresh_and_leave_their_busy_parent_alone(worker, start):
    source = f"""
        import gc, os, sys, threading, teletensor as tt
        cluster = {start}
        x, counter, counted, done = tt.ones(3), tt.zeros(1), 0, threading.Event()

        def count():
            global counted
            while not done.is_set():
                counted += 1
                assert counter.add_(1).item() == counted

        def refused(use):
            try:
                use()
            except ValueError as error:
                return "inherited through fork" in str(error)

        thread = threading.Thread(target=count)
        thread.start()
        for _ in range(3):
            if os.fork() == 0:
                uses = x.numpy, x.sum, cluster.synchronize, lambda: tt.ones(1, device=x.device)
                print(all(map(refused, uses)), end=" ")
                cluster.close()
                del x, cluster, uses
                gc.collect()
                print(tt.arange(100_000).numpy().sum(), end=" ")  # On a default cluster of its own.
                sys.exit()
            print(os.wait()[1])
        done.set()
        thread.join()
        print(x.tolist(), counter.item() == counted)
    """
    with running(source, worker) as program:
        assert program.stdout.read() == "True 4999950000 0\n" * 3 + "[1.0, 1.0, 1.0] True\n"
        assert program.wait() == 0


def test_closing_ends_another_threads_wait_and_all_later_use(rigged, gate, threads):
    with connect(rigged) as cluster:
        x = tt.ones(3)
        waiting = threads.submit((-x).numpy)
        with open(gate, "w"):
            cluster.close()
            for use in (waiting.result, x.numpy, x.sum, cluster.synchronize, x.device.memory):
                with pytest.raises(ValueError, match="the cluster is closed"):
                    use()


def test_no_call_imports_a_module_that_a_fork_could_cut_in_two(worker, tmp_path):
    source = """
        import os, sys, numpy as np, teletensor as tt
        from teletensor_protocol import imports

        class Spy:
            def find_spec(self, name, *_):
                if not imports.lock._is_owned():
                    print(name)

        os.chdir(sys.argv[1])
        sys.meta_path.insert(0, Spy())
        with tt.connect() as cluster, tt.connect(os.environ["TELETENSOR_WORKERS"]):
            x = tt.tensor(np.arange(12.0), device=cluster.devices[0]).reshape(3, 4)
            x.as_strided((2, 2), (2, 3)).add_(tt.randn(1, device=x.device))
            str(x), x.tolist(), x.nonzero(), tt.compile(lambda x: x + 1)(x)
            for name in ("x.npz", "x.safetensors"):
                tt.save({"x": x}, name)
                tt.load(name)
            cluster.publish("spied on", x)
            cluster.get("spied on")
            cluster.unpublish("spied on")
            try:
                x.index_select(0, tt.tensor([9], device=x.device)).numpy()
            except IndexError:
                print("done")
        del sys.meta_path[0]
    """
    with running(source, worker, tmp_path) as program:
        assert program.stdout.read() == "done\n"


def test_a_fork_waits_for_an_import_that_was_put_off(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time; __main__.inside.set(); time.sleep(0.2)"
    )
    source = """
        import os, signal, sys, threading
        from teletensor_protocol import imports
        sys.path.append(sys.argv[1])
        inside = threading.Event()
        threading.Thread(target=imports.load, args=["slow"]).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(10)
            os._exit(not imports.load("slow"))
        print(os.wait()[1])
    """
    with running(source, None, tmp_path) as program:
        assert program.stdout.read() == "0\n"


def test_an_import_that_a_fork_waits_for_may_get_a_logger(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, logging, time; __main__.inside.set(); time.sleep(0.2)\n"
        "logging.getLogger('slow')"
    )
    source = """
        from teletensor_protocol import imports
        import logging, os, signal, sys, threading
        signal.alarm(10)
        sys.path.append(sys.argv[1])
        inside = threading.Event()
        threading.Thread(target=imports.load, args=["slow"]).start()
        inside.wait()
        if os.fork() == 0:
            os._exit(0)
        print(os.wait()[1])
    """
    with running(source, None, tmp_path) as program:
        assert program.stdout.read() == "0\n"
