"""Files that PyTorch and transformers wrote."""

import os

import pytest

import teletensor as tt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


def test_a_pt_file_gives_its_tensors(device, tmp_path):
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).T.bfloat16())
    for zipped in (True, False):
        saved = {"model": {"w": weight}, "epoch": 3, "steps": [torch.tensor(7)]}
        torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
        loaded = tt.load(tmp_path / "a.pt", device=device)
        assert {name: x.tolist() for name, x in loaded.items()} == {
            "model.w": weight.tolist(),
            "steps.0": 7,
        }
        assert loaded["model.w"].dtype == tt.bfloat16
    torch.save(torch.ones(2), tmp_path / "lone.pth")
    assert tt.load(tmp_path / "lone.pth", device=device).tolist() == [1, 1]


def test_a_pt_file_runs_no_code(device, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    torch.save({"w": Marker()}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"a\.pt.*never unpickled"):
        tt.load(tmp_path / "a.pt", device=device)
    assert not (tmp_path / "unpickled").exists()


def test_a_checkpoint_from_transformers(device, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 99}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = {name: x.tolist() for name, x in tt.load(tmp_path, device=device).items()}
    assert loaded == {name: x.tolist() for name, x in model.state_dict().items()}
