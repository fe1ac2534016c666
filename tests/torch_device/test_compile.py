"""`torch.compile` with our backend."""

import functools

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.torch_device.support import assert_same, moved, with_gradients

pytestmark = [
    pytest.mark.torch,
    pytest.mark.usefixtures("cluster"),
]


@pytest.fixture(autouse=True)
def forget_compiled_code(cluster):
    yield
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="teletensor", fullgraph=True, **options)


def test_each_pass_is_one_short_message(new_cluster):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(2, 3, 8)
    assert_same(with_gradients, model, x, there=lambda m, x: with_gradients(compiled(m), x))
    model, x = moved((model, x), "tt")
    model, grad = compiled(model), torch.ones_like(x)
    for _ in range(2):
        torch.tt.synchronize()
        before = new_cluster.stats()
        torch.autograd.grad(model(x), list(model.parameters()), grad)
        assert new_cluster.stats().round_trips == before.round_trips
    torch.tt.synchronize()
    assert new_cluster.stats().bytes_sent - before.bytes_sent < 1500


def test_shapes_and_numbers_may_change():
    def function(x, scale):
        return (x.flatten() * scale + torch.arange(x.numel(), device=x.device)).softmax(0)

    fast = compiled(function)
    for rows, scale in [(2, 0.5), (3, 0.25), (5, 2.0), (3, 1.5), (1, 0.5)]:
        x = torch.randn(rows, 4, requires_grad=True)
        assert_same(
            lambda x, scale=scale: torch.autograd.grad(function(x, scale)[0], x),
            x,
            there=lambda x, scale=scale: torch.autograd.grad(fast(x, scale)[0], x),
        )


def test_convolutions_give_the_strides_that_eager_code_does():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(1, 2), nn.Unflatten(1, (2, 6)), nn.Conv2d(2, 3, 2)),
    )

    def run(model, x):
        return with_gradients(model, x), x.grad, list(model.buffers())

    x = torch.randn(3, 2, 8, 8, requires_grad=True)
    assert_same(run, model, x, there=lambda m, x: run(compiled(m), x), check_stride=True)


def test_writes_views_and_results_that_outlive_the_next_call():
    def step(cache, place, row):
        cache.index_copy_(0, place, row)
        return cache[1:], cache.sum(0)

    def run(step, cache):
        rows = torch.arange(6.0, device=cache.device).view(3, 1, 2)
        places = torch.arange(3, device=cache.device).view(3, 1)
        results = [step(cache, *each) for each in zip(places, rows, strict=True)]
        results[0][0].add_(1)
        return cache, results

    assert_same(lambda x: run(step, x), torch.zeros(3, 2), there=lambda x: run(compiled(step), x))


def test_random_numbers_are_new_each_time_and_follow_the_seed():
    drop = compiled(lambda x: nn.functional.dropout(x) + torch.rand_like(x).floor())
    x = torch.ones(64, device="tt", requires_grad=True)
    torch.manual_seed(1)
    first, second = drop(x), drop(x)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(drop(x), first)


def test_autocast():
    def run(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return with_gradients(model, x)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(3, 4)
    assert_same(run, model, x, there=lambda m, x: run(compiled(m), x), tolerance=0.02)


def test_the_default_backend_and_graph_breaks():
    def function(x):
        y = x.sin() + torch.arange(2, device=x.device)
        return y[y > 0] * 2 if y.sum() > 0 else y

    assert_same(function, torch.rand(3, 2), there=torch.compile(function, mode="reduce-overhead"))


def test_a_graph_may_use_the_cpu_too():
    def function(x, y, count):
        count.add_(1)
        moved = x * count + y.exp().to(x.device)
        return (moved.cpu() * y).to(x.device).sin() + moved[(y > 0).long()]

    fast, counts = compiled(function), [torch.tensor(0.0), torch.tensor(0.0)]
    for _ in range(2):
        x, y = torch.randn(2, 3)
        got = fast(x.to("tt"), y, counts[0])
        torch.testing.assert_close(got.cpu(), function(x, y, counts[1]))
    assert counts == [2, 2]


def test_a_compiled_optimizer():
    def train(model, x, wrap=lambda step: step):
        step = wrap(torch.optim.AdamW(model.parameters(), lr=0.1).step)
        for _ in range(3):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
        return list(model.parameters())

    there = functools.partial(train, wrap=torch.compile(backend="teletensor"))
    assert_same(train, nn.Linear(3, 2), torch.randn(4, 3), there=there)


@pytest.mark.parametrize("reach", [-1, 0, 9])
@pytest.mark.parametrize("trains", [False, True])
def test_constant_masks_and_repeated_keys(reach, trains):
    def attend(query, key):
        places = torch.arange(4, device=query.device)
        mask = places <= (places[:, None] + reach).clamp_min(0)
        key = key[:, :, None, :, :].expand(2, 2, 3, 4, 8).reshape(2, 6, 4, 8)
        return nn.functional.scaled_dot_product_attention(query, key, key, mask)

    def run(attend, *inputs):
        out = attend(*inputs)
        return out, torch.autograd.grad(out.sin().sum(), inputs) if trains else ()

    inputs = [torch.randn(2, heads, 4, 8, requires_grad=trains) for heads in (6, 2)]
    there = functools.partial(run, compiled(attend))
    assert_same(functools.partial(run, attend), *inputs, there=there)


def test_a_checkpointed_block_that_drops_elements():
    @compiled
    def function(x):
        return checkpoint(lambda x: nn.functional.dropout(x.exp()) * 2, x, use_reentrant=False)

    x = torch.randn(64, device="tt", requires_grad=True)
    y = function(x)
    assert 0 < y.count_nonzero() < 64
    assert torch.allclose(torch.autograd.grad(y.sum(), x)[0], y)
