"""The models that `models.py` times. Their weights are random, and the same in every process."""

import torch
import torchvision
import transformers

SEED = 0


def _tokens(vocabulary, *shape):
    return torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(SEED))


def _images(count, size):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(SEED))


def _llama(small):
    sizes = (64, 128, 2, 1000) if small else (2048, 8192, 16, 128256)
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    config = transformers.LlamaConfig(
        **dict(zip(names, sizes, strict=True)),
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


class Inference:
    """In bfloat16. `step` is what is timed, and `results` is what is compared."""

    def __init__(self, small, maker):
        torch.manual_seed(SEED)
        with torch.device(maker):
            self.model = self.build(small)
        self.inputs = self.make_inputs(small)

    def place(self, device, *, exact=False):
        dtype = torch.float32 if exact else torch.bfloat16
        self.model.eval().to(device, dtype)
        self.inputs = [x.to(device, dtype if x.is_floating_point() else None) for x in self.inputs]

    def compile(self, backend):
        self.model.compile(backend=backend)

    @torch.no_grad()
    def step(self):
        return self.forward(*self.inputs)

    def results(self):
        return {"logits": self.step().flatten()[::97]}


class LlamaGeneration(Inference):
    title = "Llama 1B, 64 new tokens after 32"
    new_tokens = 64
    build = staticmethod(_llama)

    def make_inputs(self, small):
        self.options = {"do_sample": False, "pad_token_id": 0}
        self.options |= dict.fromkeys(["min_new_tokens", "max_new_tokens"], self.new_tokens)
        return [_tokens(self.model.config.vocab_size, 1, 32)]

    def compile(self, backend):
        mode = "reduce-overhead" if backend == "inductor" else None
        config = transformers.CompileConfig(backend=backend, mode=mode)
        config._compile_all_devices = True
        self.options |= {"cache_implementation": "static", "compile_config": config}

    def forward(self, ids, **options):
        mask = torch.ones_like(ids)
        return self.model.generate(ids, attention_mask=mask, **self.options, **options)

    def results(self):
        """Rounding could change which token wins, so one is forced."""
        options = {"output_logits": True, "return_dict_in_generate": True}
        output = self.forward(*self.inputs, sequence_bias=[[[7], 1000.0]], **options)
        return {"logits": torch.stack(output.logits).flatten()[::97]}


class LlamaForward(Inference):
    title = "Llama 1B, forward, 4 x 2,048"
    build = staticmethod(_llama)

    def make_inputs(self, small):
        return [_tokens(self.model.config.vocab_size, 4, 32 if small else 2048)]

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


class MiniLM(Inference):
    title = "MiniLM-L6, 512 x 128"

    def build(self, small):
        config = transformers.BertConfig(
            hidden_size=384, num_hidden_layers=2 if small else 6, intermediate_size=1536
        )
        return transformers.BertModel(config)

    def make_inputs(self, small):
        return [_tokens(self.model.config.vocab_size, 2 if small else 512, 128)]

    def forward(self, ids):
        return self.model(ids).last_hidden_state


class ResNet(Inference):
    title = "ResNet-50, 256 images"

    def build(self, small):
        return torchvision.models.resnet18() if small else torchvision.models.resnet50()

    def make_inputs(self, small):
        return [_images(2, 64) if small else _images(256, 224)]

    def forward(self, images):
        return self.model(images)


class Training(Inference):
    """With float32 weights, bfloat16 autocast and AdamW."""

    def place(self, device, *, exact=False):
        self.model.train().to(device)
        self.inputs = [x.to(device) for x in self.inputs]
        self.autocast = torch.autocast(device, torch.bfloat16, enabled=not exact)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def backward(self):
        self.optimizer.zero_grad()
        with self.autocast:
            loss = self.loss(*self.inputs)
        loss.backward()
        return loss.detach()

    def step(self):
        loss = self.backward()
        self.optimizer.step()
        return loss

    def results(self):
        loss = self.backward()
        gradients = [each.grad.flatten()[::97] for each in self.model.parameters()]
        return {"loss": loss, "gradients": torch.cat(gradients)}


class GPT2Training(Training):
    title = "GPT-2 training step, 16 x 1,024"

    def build(self, small):
        sizes = {"n_layer": 2, "n_embd": 48, "vocab_size": 1000} if small else {}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))

    def make_inputs(self, small):
        return [_tokens(self.model.config.vocab_size, *((2, 32) if small else (16, 1024)))]

    def loss(self, ids):
        return self.model(ids, labels=ids).loss

    def results(self):
        """Without dropout, whose numbers differ between devices."""
        self.model.eval()
        results = super().results()
        self.model.train()
        return results


class ResNetTraining(Training):
    title = "ResNet-50 training step, 128 images"
    build = ResNet.build

    def make_inputs(self, small):
        images = _images(4, 64) if small else _images(128, 224)
        return [images, _tokens(1000, len(images))]

    def loss(self, images, labels):
        return torch.nn.functional.cross_entropy(self.model(images), labels)


CASES = {
    "generate": LlamaGeneration,
    "llama": LlamaForward,
    "minilm": MiniLM,
    "resnet": ResNet,
    "gpt2-train": GPT2Training,
    "resnet-train": ResNetTraining,
}
