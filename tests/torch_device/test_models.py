"""Published models. A NumPy worker gets their real weights, and a GPU seeded random ones."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.torch_device.support import HUB_CACHE, assert_same, round_trips

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("cluster")]

TEXTS = ["The tensors live on a GPU that is", "translate English to German: The house is small."]


def _pretrained(kind, name):
    model = kind.from_pretrained(name, cache_dir=HUB_CACHE).eval()
    return model, transformers.AutoTokenizer.from_pretrained(name, cache_dir=HUB_CACHE)


def _gpt2(backend):
    if backend == "cupy":
        config = transformers.GPT2Config(n_layer=6, initializer_range=0.05)
        return transformers.GPT2LMHeadModel(config).eval(), torch.randint(50_000, (1, 9))
    model, tokenizer = _pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    return model, tokenizer(TEXTS[0], return_tensors="pt").input_ids


def _t5(backend):
    if backend == "cupy":
        config = transformers.T5Config(decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config).eval(), torch.randint(32_000, (1, 9))
    model, tokenizer = _pretrained(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small")
    return model, tokenizer(TEXTS[1], return_tensors="pt").input_ids


@pytest.mark.parametrize("load", [_gpt2, _t5])
def test_generation_gives_the_cpus_tokens(backend, load):
    model, ids = load(backend)
    ways = [{}, {"num_beams": 2, "no_repeat_ngram_size": 2}, {"do_sample": True, "top_k": 1}]
    ways += [{"cache_implementation": "static"}] * (load is _gpt2)

    def generate(ids):
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "pad_token_id": 0}
        return [model.generate(ids, **options, **way).tolist() for way in ways]

    wanted = generate(ids)
    model.to("tt")
    assert generate(ids.to("tt")) == wanted


def test_fine_tuning_follows_the_cpus_losses(backend, cluster):
    model, ids = _gpt2(backend)
    model.transformer.wte.requires_grad_(False)  # It would take most of the time.

    def tune(model, ids):
        optimizer = torch.optim.AdamW(model.transformer.h[-2:].parameters(), lr=1e-4)
        losses = []
        for _ in range(4):
            losses.append(loss := model(ids, labels=ids).loss)
            before = round_trips(cluster)
            loss.backward()
            optimizer.step()
            model.zero_grad()
            assert round_trips(cluster) == before
        assert losses[-1] < losses[0]
        return losses

    assert_same(tune, model, ids, tolerance=2e-3)


def test_sentence_embeddings(backend):
    if backend == "cupy":
        config = transformers.BertConfig(
            hidden_size=384, num_hidden_layers=6, intermediate_size=1536
        )
        ids = torch.randint(30_000, (2, 12))
        mask = torch.arange(12) < torch.tensor([[12], [7]])
        model = transformers.BertModel(config).eval()
        return assert_same(lambda model, *inputs: model(*inputs)[0], model, ids, mask.long())
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    wanted, got = (
        SentenceTransformer(name, device=device, cache_folder=HUB_CACHE).encode(TEXTS)
        for device in ("cpu", "tt")
    )
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-4)


def test_resnet18(backend):
    import timm

    model = timm.create_model(
        "resnet18.a1_in1k", pretrained=backend == "numpy", cache_dir=HUB_CACHE
    )
    with torch.no_grad():
        assert_same(
            lambda model, x: model(x), model.eval(), torch.randn(2, 3, 96, 96), tolerance=1e-3
        )


_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 3, "sliding_window": 4},
    "mamba": {"state_size": 4},
    "bloom": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_train_and_generate(family):
    config = transformers.AutoConfig.for_model(family, **_SMALL, **FAMILIES[family])

    def run(model, ids):
        model(ids, labels=ids).loss.backward()
        grads = [each.grad for each in model.parameters()]
        return grads, model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=3)

    ids = torch.randint(3, 99, (2, 6))
    ids[0, :2] = 0
    assert_same(run, transformers.AutoModelForCausalLM.from_config(config).eval(), ids)


def test_compiled_generation():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SMALL)).eval()
    ids = torch.randint(3, 99, (1, 6))
    wanted = model.generate(ids, max_new_tokens=8).tolist()
    config = transformers.CompileConfig(backend="teletensor", mode=None, fullgraph=True)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 8}
    there = copy.deepcopy(model).to("tt")
    assert [there.generate(ids.to("tt"), **options).tolist() for _ in range(2)] == [wanted] * 2
    assert hasattr(there, "_compiled_call")
    torch.compiler.reset()
