"""Two workers as two devices, and memory that PyTorch shares with teletensor."""

import pytest

import teletensor as tt

torch = pytest.importorskip("torch")

from teletensor.torch import as_teletensor, as_torch

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("two_workers")]


def test_a_model_split_over_two_workers_trains(two_workers):
    first, second = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)
    x = torch.randn(5, 3)
    wanted = torch.autograd.grad(second(first(x).t().t()).square().sum(), first.weight)[0]
    first.to("tt:0"), second.to("tt:1")
    optimizer = torch.optim.AdamW([*first.parameters(), *second.parameters()])
    loss = second(first(x.to("tt:0")).to("tt:1")).square().sum()
    loss.backward()
    assert (loss.device.index, first.weight.grad.device.index) == (1, 0)
    torch.testing.assert_close(first.weight.grad.cpu(), wanted)
    assert as_teletensor(second.weight).device is two_workers.devices[1]
    torch.nn.utils.clip_grad_norm_([first.weight, second.weight], 1)
    optimizer.step()
    torch.tt.synchronize()


def test_a_compiled_graph_may_span_workers():
    @torch.compile(backend="teletensor", fullgraph=True)
    def function(x):
        return (x.sin().to("tt:1") * 2).sum()

    x = torch.randn(3, device="tt:0", requires_grad=True)
    function(x).backward()
    torch.testing.assert_close(x.grad.cpu(), 2 * x.detach().cpu().cos())
    torch.compiler.reset()


def test_copies_between_workers():
    x = torch.arange(6.0, device="tt:1").view(2, 3).t()
    assert (x.to("tt:0").stride(), x.to("tt:0").tolist()) == (x.stride(), x.tolist())
    assert torch.zeros(3, 2, dtype=torch.int32, device="tt:0").copy_(x).tolist() == x.tolist()
    with pytest.raises(RuntimeError, match=r"same device.*tt:1 and tt:0"):
        x + x.to("tt:0")


def test_the_current_device():
    def where():
        made = [torch.ones(1).to("tt"), torch.zeros(1, device="tt"), torch.tensor([1], device="tt")]
        return {x.device.index for x in made} | {torch.tt.current_device()}

    assert torch.tt.device_count() == 2
    with torch.tt.device(1):
        assert where() == {1}
        assert torch.nn.Linear(1, 1).to("tt").weight.device.index == 1
    assert where() == {0}
    with torch.accelerator.device_index(1):
        assert where() == {torch.accelerator.current_device_index()} == {1}
        torch.accelerator.synchronize()
    for bad in (lambda: torch.tt.set_device(2), lambda: torch.ones(1, device="tt:2")):
        with pytest.raises(RuntimeError, match=r'no "tt:2".*2 worker'):
            bad()


def test_both_kinds_of_tensor_see_each_others_writes(two_workers):
    ours = tt.zeros(3, 4, device=two_workers.devices[1])
    theirs = as_torch(ours[1:].T)
    assert (theirs.device.index, theirs.shape, theirs.stride()) == (1, (4, 2), (1, 4))
    theirs += 1
    as_teletensor(theirs[0])[...] = 5
    del theirs
    assert ours.tolist() == [[0] * 4, [5, 1, 1, 1], [5, 1, 1, 1]]


def test_activations_go_to_knn():
    corpus = torch.eye(4, device="tt", requires_grad=True) * 2
    assert tt.knn(as_teletensor(corpus[2:]), as_teletensor(corpus), 1)[1].tolist() == [[2], [3]]


def test_published_weights_are_shared_and_read_only(two_workers):
    def make():
        return torch.nn.Linear(256, 256)

    source, x = make(), torch.randn(2, 256)
    wanted = source(x)
    two_workers.publish("weights", as_teletensor(source.to("tt").state_dict()))
    with torch.device("meta"):
        model = make()
    before = two_workers.stats().bytes_sent, two_workers.devices[0].memory().allocated
    model.load_state_dict(as_torch(two_workers.get("weights")), assign=True)
    assert two_workers.stats().bytes_sent < before[0] + 10_000
    assert two_workers.devices[0].memory().allocated <= before[1]
    torch.testing.assert_close(model(x.to("tt")).cpu(), wanted, atol=1e-4, rtol=1e-4)
    bias = model.bias.detach()
    for write in (
        lambda x: x.add_(2),
        lambda x: x.copy_(torch.ones(256)),
        lambda x: x.resize_(300),
    ):
        write(bias.clone())
        with pytest.raises(ValueError, match=r"clone\(\)"):
            write(bias)
    two_workers.unpublish("weights")


def test_what_pytorch_cannot_hold_is_refused_by_name(two_workers):
    with pytest.raises(ValueError, match="'table' is sharded"):
        as_torch({"table": tt.zeros(4, device=two_workers.sharded())})
    with pytest.raises(ValueError, match="negative strides"):
        as_torch(tt.zeros(4)[::-1])
    with pytest.raises(TypeError, match=r"must be a teletensor.Tensor, not a torch.Tensor"):
        as_torch(torch.zeros(4))
    with pytest.raises(ValueError, match="is on cpu"):
        as_teletensor(torch.zeros(4))
