"""Whatever goes wrong is an ordinary exception."""

import gc
import signal
import traceback

import pytest

import teletensor as tt
from tests.support.workers import run_program

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.torch


def test_a_missing_op_is_named_and_nothing_is_read(cluster):
    x = torch.ones(3, 3, device="tt")
    before = cluster.stats().round_trips
    with pytest.raises(NotImplementedError, match="aten::linalg_ldl_factor_ex"):
        torch.linalg.ldl_factor(x)
    with pytest.raises(NotImplementedError, match="float8"):
        x.to(torch.float8_e5m2)
    assert cluster.stats().round_trips == before


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.tensor(1.0).add_(x[0]), "same device"),
        (lambda x: x + x[:2], "broadcast|must match"),
        (lambda x: x[:1].add_(x), "doesn't match the broadcast shape"),
        (lambda x: x.long().add_(0.5), "can't be cast"),
        (lambda x: x[:1].expand(3).add_(1), "single memory location"),
        (lambda x: x[None] @ x[:, None].double(), "dtype"),
        (lambda x: x.view(2, 2), "invalid for input of size 3"),
    ],
)
def test_bad_arguments_raise_at_the_call(cluster, bad, message):
    with pytest.raises(RuntimeError, match=message):
        bad(torch.ones(3, device="tt"))


def test_a_failed_op_points_at_the_users_line(cluster):
    table = torch.nn.Embedding(3, 2).to("tt")
    assert table(torch.tensor([2], device="tt")).sum().isfinite()
    rows = table(torch.tensor([7], device="tt"))
    with pytest.raises(IndexError, match=r"(?s)index 7.*test_failures.py:\d+: rows = table"):
        rows.sum().item()
    assert table.weight.isfinite().all()


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_in_backward_comes_out_whole(cluster, kind):
    def hook(grad):
        raise kind("from the hook")

    x = torch.ones(3, device="tt", requires_grad=True)
    (y := x * 2).register_hook(hook)
    with pytest.raises(kind, match="from the hook") as caught:
        y.sum().backward()
    assert traceback.extract_tb(caught.tb)[-1].name == "hook"
    assert caught.value.__context__ is None
    del caught
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3] * 3


def test_running_out_of_memory(backend):
    with tt.local(1, backend=backend, memory_limit="8MiB"):
        kept = torch.ones(4, device="tt")
        for read in (torch.Tensor.cpu, lambda x: x.sum().item(), lambda x: torch.tt.synchronize()):
            with pytest.raises(torch.OutOfMemoryError, match="wanted") as caught:
                read(torch.ones(1 << 22, device="tt"))
            assert isinstance(caught.value, tt.OutOfMemoryError)
        assert kept.sum() == 4


def test_a_worker_lost_in_the_middle_of_backward(workers):
    worker = workers.start()
    with worker.connect(timeout=0.5):
        x = torch.ones(3, device="tt", requires_grad=True)
        (y := x * 2).register_hook(lambda grad: worker.kill() or grad / grad.sum().item())
        with pytest.raises(tt.WorkerLostError):
            y.sum().backward()


def test_interrupts_at_any_moment_do_not_abort(cluster):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(8))).to("tt")
    x = torch.ones(1, 2, device="tt")

    def gradient():
        return torch.autograd.grad(model(x).sum(), model[0].weight)[0]

    wanted = gradient().tolist()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    gc.disable()  # A finalizer would swallow the interrupt.
    try:
        for turn in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 + turn * 1e-5, 0.05)
                while True:
                    gradient()
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
        gc.enable()
    assert gradient().tolist() == wanted


def test_other_releases_of_pytorch_are_refused():
    from teletensor.torch import _versions

    for version in ("2.10.0", "2.99.0+cpu", "3.0.0a0+git1"):
        with pytest.raises(ImportError, match=rf"needs PyTorch 2.11 to .* this is {version[:4]}"):
            _versions.check(version)


def test_only_an_explicit_import_registers_the_device_and_it_opens_no_cluster():
    source = """
        import sys, teletensor
        assert "torch" not in sys.modules
        import teletensor.torch, torch
        torch.manual_seed(0)
        torch.ones(1, requires_grad=True).sum().backward()
        assert not torch.tt.is_initialized()
        kept = torch.ones(2, device="tt", requires_grad=True) * 2
        print(kept.tolist())
    """
    assert run_program(source) == "[2.0, 2.0]\n"
