"""Fine-tunes a small language model on a text file. Its weights and its optimizer stay on a worker.

    pip install 'teletensor[torch]' transformers
    python examples/fine_tune.py README.md --compile

It runs on the workers in TELETENSOR_WORKERS, or else starts its own: on the GPU if there is one.
Its CUDA form lacks one import, and says "cuda" for "tt" and "inductor" for "teletensor".
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import teletensor.torch  # noqa: F401

DEVICE, BACKEND = "tt", "teletensor"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--length", type=int, default=64, help="of each example, in tokens")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig", errors="replace")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if not 2 <= options.length <= len(tokens):
        parser.error(f"--length must be from 2 to {len(tokens)}, the number of tokens in the text")
    examples = tokens.unfold(0, options.length, options.length)
    batches = torch.utils.data.DataLoader(examples, batch_size=8, shuffle=True)

    model = AutoModelForCausalLM.from_pretrained(options.model).to(DEVICE).train()
    if options.compile:
        model.compile(backend=BACKEND)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for epoch in range(1, options.epochs + 1):
        total = 0
        for batch in batches:
            batch = batch.to(DEVICE)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach()  # Reading each loss would wait for the worker each time.
        print(f"epoch {epoch}: loss {total / len(batches):.3f}")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
