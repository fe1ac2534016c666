"""Continues a text with a language model that lives on a worker.

    pip install 'teletensor[torch]' transformers
    python examples/generate_text.py "The tensors live on"

It runs on the workers in TELETENSOR_WORKERS, or else starts its own: on the GPU if there is one.
Its CUDA form lacks one import, and says "cuda" for "tt".
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import teletensor.torch  # noqa: F401

DEVICE = "tt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The best thing about a remote GPU is")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=40)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(DEVICE)
    model.generate(
        **tokenizer(options.prompt, return_tensors="pt").to(DEVICE),
        max_new_tokens=options.tokens,
        repetition_penalty=1.3,
        pad_token_id=tokenizer.eos_token_id,
        streamer=TextStreamer(tokenizer),
    )


if __name__ == "__main__":
    main()
