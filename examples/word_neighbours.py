"""Prints the words whose embeddings are nearest to those of yours.

    python examples/word_neighbours.py king paris guitar

The table of embeddings is sharded over the workers in TELETENSOR_WORKERS, or else over some that
are started here. It is that of sentence-transformers/all-MiniLM-L6-v2 (a download of 90 MB),
unless you name your own. Needs teletensor[words].
"""

import argparse
import os
from pathlib import Path

from huggingface_hub import hf_hub_download

import teletensor as tt

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TABLE = "embeddings.word_embeddings.weight"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="+")
    parser.add_argument("-k", type=int, default=8, help="how many neighbours to print")
    parser.add_argument("--workers", type=int, default=2, help="how many to start here")
    parser.add_argument("--table", type=Path, help="a file for tt.load, with a row to a word")
    parser.add_argument("--name", default=TABLE, help="which tensor, in a file of several")
    parser.add_argument("--vocabulary", type=Path, help="the table's words, one on each line")
    args = parser.parse_args()
    if (args.table is None) != (args.vocabulary is None):
        parser.error("--table and --vocabulary go together")
    return args


def main() -> None:
    args = parse_arguments()
    table = args.table or Path(hf_hub_download(MODEL, "model.safetensors"))
    name = None if table.suffix.lower() == ".npy" else args.name
    listing = args.vocabulary or Path(hf_hub_download(MODEL, "vocab.txt"))
    vocabulary = listing.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    row_of = {word: row for row, word in enumerate(vocabulary)}
    words = [word if word in row_of else word.lower() for word in args.words]
    if unknown := [word for word in words if word not in row_of]:
        raise SystemExit(f"not in the vocabulary: {', '.join(unknown)}")

    with (
        tt.connect() if os.environ.get("TELETENSOR_WORKERS") else tt.local(args.workers) as cluster
    ):
        embeddings = tt.load(table, name=name, device=cluster.sharded())
        if len(vocabulary) != len(embeddings):
            raise SystemExit(f"{len(vocabulary)} words do not fit {len(embeddings)} rows")
        print(f"{embeddings.shape} in shards of {[len(s) for s in embeddings.shards]} rows")
        # Leave out markers such as [CLS] and pieces of words such as ##ing.
        whole_words = [not word.startswith(("[", "##")) for word in vocabulary]
        queries = embeddings[[row_of[word] for word in words]]
        # One more, since each word finds itself.
        scores, rows = tt.knn(queries, embeddings, args.k + 1, metric="cosine", mask=whole_words)
        for word, cosines, found in zip(words, scores.tolist(), rows.tolist(), strict=True):
            pairs = [(vocabulary[r], c) for r, c in zip(found, cosines, strict=True) if r >= 0]
            others = [f"{other} {cosine:.2f}" for other, cosine in pairs if other != word]
            print(f"{word}: {', '.join(others[: args.k])}")


if __name__ == "__main__":
    main()
