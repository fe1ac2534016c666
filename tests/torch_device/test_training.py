"""Autograd, mixed precision and the optimizers."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.torch_device.support import assert_same, moved, round_trips, with_gradients

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("cluster")]


def _network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


def _train(model, x, optimizer, steps=4):
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    def loss():
        optimizer.zero_grad()
        (value := model(x).square().mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        return value

    for _ in range(steps):
        optimizer.step(loss)
        schedule.step()
    return list(model.parameters())


OPTIMIZERS = [
    *((name, {"foreach": True}) for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD")),
    *((name, {"foreach": True}) for name in ("NAdam", "RAdam", "RMSprop", "Rprop")),
    ("LBFGS", {"max_iter": 2}),
    *(
        ("AdamW", {form: on})
        for form, on in [("foreach", True), ("foreach", False), ("fused", True)]
    ),
    ("Adam", {"fused": True, "amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {"foreach": True, "amsgrad": True, "weight_decay": 0.1}),
    ("SGD", {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"foreach": True, "momentum": 0.9, "dampening": 0.1}),
    ("Adagrad", {"fused": True, "lr_decay": 0.1, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers(name, options):
    def train(model, x):
        return _train(model, x, getattr(torch.optim, name)(model.parameters(), lr=0.01, **options))

    dtype = torch.float64 if name == "LBFGS" else torch.float32  # It magnifies rounding.
    assert_same(train, _network().to(dtype), torch.randn(5, 4, dtype=dtype))


@pytest.mark.parametrize("form", ["foreach", "fused"])
def test_a_step_makes_no_round_trip_and_few_messages(new_cluster, form):
    model = nn.Sequential(*(_network()[:3].append(nn.Linear(8, 4)) for _ in range(5))).to("tt")
    optimizer = torch.optim.AdamW(model.parameters(), **{form: True})
    x, before = torch.randn(5, 4, device="tt"), round_trips(new_cluster)
    _train(model, x, optimizer, 2)
    assert round_trips(new_cluster) == before
    torch.tt.synchronize()
    sent = new_cluster.stats().bytes_sent
    optimizer.step()
    torch.tt.synchronize()
    assert new_cluster.stats().bytes_sent - sent < 3000


def _encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


LAYERS = {
    "lstm": (lambda: nn.LSTM(8, 5, 2, bidirectional=True), (3, 2, 8)),
    "lstm with a projection": (lambda: nn.LSTM(8, 5, proj_size=3, bias=False), (3, 2, 8)),
    "gru": (lambda: nn.GRU(8, 5, 2, batch_first=True), (3, 2, 8)),
    "rnn": (lambda: nn.RNN(8, 5), (3, 2, 8)),
    "transformer": (_encoder, (2, 3, 8)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), (2, 2, 8)),
    "convolutions": (
        lambda: nn.Sequential(
            *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4)),
            *(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1, groups=2)),
            *(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 2, 3, 2)),
        ),
        (3, 2, 6, 6),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    make, shape = LAYERS[name]

    def run(model, x):
        trained = with_gradients(model, x)
        with torch.inference_mode():
            return trained, list(model.buffers()), model.eval()(x)

    assert_same(run, make(), torch.randn(shape))


def test_channels_last_is_kept():
    def run(model, x):
        model, x = (each.to(memory_format=torch.channels_last) for each in (model[:5], x))
        return with_gradients(model, x)

    assert_same(run, LAYERS["convolutions"][0](), torch.randn(3, 2, 6, 6), check_stride=True)


def test_packed_sequences():
    def run(model, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 3], enforce_sorted=False)
        padded, _ = nn.utils.rnn.pad_packed_sequence(model(packed)[0])
        return padded, torch.autograd.grad(padded.sum(), list(model.parameters()))

    assert_same(run, nn.LSTM(4, 3), torch.randn(3, 2, 4))


def test_hooks_and_second_derivatives():
    def run(model, x):
        seen = []
        hook = model[0].register_full_backward_hook(
            lambda module, given, grads: seen.append(grads[0].detach())
        )
        model[0].weight.register_hook(lambda grad: grad * 2)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        hook.remove()
        return seen, model[0].weight.grad

    assert_same(run, _network(), torch.randn(5, 4, requires_grad=True))


def test_function_transforms():
    def run(x):
        slope = torch.func.grad(lambda row: row.sin().softmax(0)[0])
        return torch.func.vmap(slope)(x), torch.func.jacfwd(torch.tanh)(x[0])

    assert_same(run, torch.randn(3, 4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(reentrant):
    def block(x):
        return functional.scaled_dot_product_attention(functional.dropout(x), x, x, dropout_p=0.5)

    x = torch.randn(1, 2, 6, 4, device="tt")
    grads = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(leaf := x.clone().requires_grad_()).sum().backward()
        grads.append(leaf.grad.cpu())
    torch.testing.assert_close(*grads)


def test_autocast_chooses_cudas_dtypes():
    model, x = moved((_network(), torch.randn(5, 4)), "tt")
    with torch.autocast("tt", torch.bfloat16):
        y = model(x)
        results = [
            y,
            y.relu(),
            model[:2](x),
            y.softmax(1),
            y.sum(),
            functional.mse_loss(y, y),
            x.double() @ x.T.double(),
        ]
    assert [each.dtype for each in results] == [torch.bfloat16] * 2 + [torch.float32] * 4 + [
        torch.float64
    ]
    y.sum().backward()
    assert model[0].weight.grad.dtype == torch.float32
    torch.testing.assert_close(y.float().cpu(), model(x).cpu(), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaling_skips_a_step_that_overflows(fused):
    def train(model, x):
        scaler = torch.amp.GradScaler(x.device.type, init_scale=4.0, growth_interval=2)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)
        scales = []
        for factor in (1, torch.inf, 1, 1, 1):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [4, 2, 2, 4, 4]
        return list(model.parameters())

    assert_same(train, _network(), torch.randn(5, 4))


def test_a_large_layer_of_odd_sizes():
    layer, x = nn.Linear(1027, 2051), torch.randn(1025, 1027, requires_grad=True)

    def run(layer, x):
        with torch.autocast("tt", torch.float16):
            y = layer(x).float()
        return y, torch.autograd.grad(y.sin().sum() / 30, [x, layer.weight])

    assert_same(run, layer, x, tolerance=0.01, check_stride=True)
