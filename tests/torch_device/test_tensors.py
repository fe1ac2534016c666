"""What people do with tensors on a device, apart from arithmetic."""

import copy
import gc
import io
import pickle
import threading

import pytest

import teletensor as tt

torch = pytest.importorskip("torch")

from tests.torch_device.support import assert_same, round_trips

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("cluster")]

DTYPES = [getattr(torch, name) for name in ("bool", "uint8", "int16", "int64", "uint64")]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_strides_survive_the_trip(dtype):
    x = (torch.rand(2, 3, 4) * 5).to(dtype)
    for view in (x, x.permute(2, 0, 1), x[:, ::2], x[0, 0, 0], x[:0], x[:, :1].expand(2, 3, 4)):
        there = view.to("tt")
        assert type(there) is torch.Tensor
        assert (there.device, there.stride()) == (torch.device("tt:0"), view.clone().stride())
        assert torch.equal(there.cpu(), view)


def _write_through_views(x):
    x[1].mul_(2)
    x.t()[0] = 7
    x.view(-1)[::5] += 1
    x.diagonal().zero_()
    x[x > 1] = -1
    x[[0, 2], 1:] = x[:2, :3].clone()
    x.view(torch.int32)[0, 0] = 1 << 30
    return x


def _resize(x):
    row = x[0]
    x.resize_(5, 4)[3:] = 2
    x.resize_(6, 4)[5] = 3
    row.add_(1)
    return x


CASES = {
    "views share memory": _write_through_views,
    "resize_ keeps values and views": _resize,
    "results keep permuted strides": lambda x: (
        x.t() + 1,
        x.t().exp(),
        x.t().clone(),
        x.t().half(),
    ),
    "channels last": lambda x: x.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last) * 2,
    "rank 0 does not widen": lambda x: (x * x[0, 0].double(), x.int() + x[0, 0].long()),
    "a CPU number": lambda x: (x * torch.tensor(2.5, dtype=torch.float64), torch.tensor(2) - x),
    "kinds": lambda x: (x.long() / 2, x.long() * 1.5, (x > 0) + 1, x.half() + x.bfloat16()),
    "1 is not 1.0": lambda x: [x.long() + n for n in (1, 1.0, True, 2, 2.0)],
    "zeros keep their signs": lambda x: [(x.abs() * n).signbit() for n in (0.0, -0.0)],
    "out=": lambda x: (torch.add(x, 1, out=x.new_empty(0)), torch.cumsum(x, 0, out=x)),
    "conjugates": lambda x: ((z := torch.complex(x, -x)).conj() * 2, z.conj().imag + 1, z.mH @ z),
    "overlap": lambda x: x[:2].copy_(x[1:].clone()).add_(x[2]),
    "CPU indices": lambda x: (x[torch.tensor([2, 0])], x[torch.tensor([True, False, True])]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_as_on_the_cpu(name):
    for _ in range(2):  # The second call finds its programs made.
        assert_same(CASES[name], torch.randn(3, 4), tolerance=1e-3, check_stride=True)


def test_one_program_serves_any_number_and_any_offset(cluster):
    x = torch.arange(40.0).view(20, 2)
    there = x.to("tt")
    sizes = []
    for row in range(2, 20):
        before = cluster.stats().bytes_sent
        assert torch.add(there[row], row / 3, alpha=row).tolist() == pytest.approx(
            torch.add(x[row], row / 3, alpha=row).tolist()
        )
        sizes.append(cluster.stats().bytes_sent - before)
    assert max(sizes[1:]) < min(sizes[1:]) + 40


def test_only_reads_wait(cluster):
    x = torch.randn(4, 4, device="tt")
    before = round_trips(cluster)
    y = torch.cat([x, torch.tensor([[1.0] * 4], device="tt")]).softmax(1)
    y[y > 0.5] = 0
    torch.mm(y, x, out=torch.empty(0, device="tt"))
    assert round_trips(cluster) == before
    y.sum().item()
    assert round_trips(cluster) == before + 1


def test_printing():
    x = torch.tensor([[1.5, 2.0]])
    assert repr(x.to("tt")) == "tensor([[1.5000, 2.0000]], device='tt:0')"
    assert f"{x.to('tt').sum():.1f}" == "3.5"
    assert "..." in str(torch.zeros(100, 100, device="tt"))


def _tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_stay_tied():
    model = _tied().to("tt")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu()):
        assert each[0].weight is each[1].weight


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_and_loading(zipped):
    x = torch.arange(6.0, device="tt")
    torch.save([x, x[2:]], file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    for location, kind in [(None, "tt"), ("cpu", "cpu"), ("tt", "tt")]:
        whole, part = torch.load(
            io.BytesIO(file.getvalue()), map_location=location, weights_only=zipped
        )
        part.zero_()
        assert (whole.device.type, whole.tolist()) == (kind, [0, 1, 0, 0, 0, 0])


def test_safetensors(tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"a": torch.ones(2, device="tt"), "b": torch.zeros(2, device="tt")}, tmp_path / "f")
    assert {name: x.tolist() for name, x in load_file(tmp_path / "f").items()} == {
        "a": [1, 1],
        "b": [0, 0],
    }


def test_a_deep_copy_has_memory_of_its_own():
    x = torch.ones(3, device="tt")
    copied = copy.deepcopy(x).add_(1)
    assert (x.tolist(), copied.tolist()) == ([1] * 3, [2] * 3)


def test_seeds_repeat_and_calls_differ():
    def draw(**options):
        return [torch.randn(4, device="tt", **options).tolist() for _ in range(2)]

    torch.manual_seed(5)
    state, first = torch.tt.get_rng_state(), draw()
    assert first[0] != first[1]
    torch.manual_seed(5)
    assert draw() == first
    torch.tt.set_rng_state(state)
    generator = torch.Generator("tt").manual_seed(1)
    twin, own = copy.deepcopy(generator), draw(generator=generator)
    assert draw() == first
    assert own[0] != own[1]
    assert draw(generator=twin) == own
    assert (twin.device.type, torch.Generator().device.type) == ("tt", "cpu")
    assert isinstance(twin, torch.Generator) and isinstance(
        torch.default_generator, torch.Generator
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Gamma", (0.4, 2)),
        ("Gamma", (7, 1)),
        ("Beta", (2, 5)),
        ("Poisson", (3,)),
        ("Poisson", (900,)),
    ],
)
def test_distributions_have_their_moments(name, parameters):
    kind, count = getattr(torch.distributions, name), 20_000
    distribution = kind(*(torch.tensor(float(each), device="tt") for each in parameters))
    draws = distribution.sample([count])
    assert abs(draws.mean() - distribution.mean) < 5 * distribution.stddev / count**0.5
    assert abs(draws.var() / distribution.variance - 1) < 0.15


def test_gamma_draws_have_gradients():
    shapes, draws = torch.tensor([0.3, 1.0, 5.0, 200.0]), torch.tensor([0.01, 2.0, 4.0, 190.0])
    assert_same(torch._standard_gamma_grad, shapes, draws, tolerance=2e-3)


def test_a_freed_tensor_frees_the_workers_memory():
    gc.collect()
    before = torch.tt.memory_allocated()
    torch.tt.reset_peak_memory_stats()
    view = torch.zeros(1 << 20, dtype=torch.uint8, device="tt")[:1]
    assert torch.tt.memory_allocated() == before + (1 << 20)
    del view
    assert torch.tt.memory_allocated() == before
    assert torch.tt.max_memory_allocated() == before + (1 << 20)
    torch.tt.reset_peak_memory_stats()
    assert torch.tt.max_memory_allocated() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_that_pins(workers):
    data = torch.arange(8.0)
    loader = torch.utils.data.DataLoader(
        data, 4, shuffle=True, pin_memory=True, num_workers=workers
    )
    assert sum(batch.to("tt", non_blocking=True).sum() for batch in loader).item() == 28


def test_the_default_device():
    with torch.device("tt"):
        layer = torch.nn.Linear(2, 2)
        result = layer(torch.ones(2)) + torch.tensor([1, 2])
    assert result.device.type == "tt"
    assert torch.allclose(result.cpu(), layer.cpu()(torch.ones(2)) + torch.tensor([1, 2]))


def test_threads_share_the_programs():
    results = {}

    def work(number):
        x = torch.full((3,), float(number), device="tt", requires_grad=True)
        for _ in range(20):
            (x * x).sum().backward()
        results[number] = x.grad.tolist()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: [40 * number] * 3 for number in range(4)}


def test_a_tensor_keeps_the_cluster_that_it_was_made_on():
    old = torch.ones(2, device="tt")
    with tt.local(1, backend="numpy"):
        new = torch.ones(2, device="tt")
        assert (old.softmax(0).tolist(), (new + 1).tolist()) == ([0.5, 0.5], [2, 2])
        with pytest.raises(RuntimeError, match="another cluster"):
            old + new
