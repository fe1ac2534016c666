"""PyTorch's own objects, given where ours are expected."""

import pytest

import teletensor as tt

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "upload", [tt.tensor, tt.as_tensor, tt.array_api.from_dlpack, tt.array_api.asarray]
)
def test_lazy_signs_are_applied(upload, cluster):
    z = torch.tensor([1 + 2j])
    assert upload(z.conj()).tolist() == [1 - 2j]
    assert upload(z.conj().imag).tolist() == [-2]


def test_lazy_signs_are_applied_to_operands_and_to_what_is_streamed(cluster):
    negated = torch.full((1 << 22,), 1 + 2j).conj().imag
    assert tt.tensor(negated).amax().item() == -2
    assert tt.ones(1).mul(negated[:1]).tolist() == tt.ones(1).copy_(negated[:1]).tolist() == [-2]


def test_a_parameter_is_copied_without_its_graph(cluster):
    assert tt.tensor(torch.nn.Parameter(torch.ones(2))).tolist() == [1, 1]


def test_dtypes_and_devices_are_refused_with_the_cure(cluster):
    x = tt.ones(1)
    for attempt in (lambda: x.to(torch.float16), lambda: tt.ones(1, dtype=torch.half)):
        with pytest.raises(TypeError, match=r"PyTorch's dtype; use tt\.float16"):
            attempt()
    with pytest.raises(TypeError, match=r"cluster\.devices"):
        x.to(torch.device("cpu"))
