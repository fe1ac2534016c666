"""A search service in small: it loads a table, searches it, updates it, and loses a worker.

It starts three workers of its own on this machine's CPU, so that it has one to kill.
"""

import contextlib
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import teletensor as tt

ITEMS, WIDTH, SHOPS = 20_000, 64, 5
TOKEN = secrets.token_hex(16)


@contextlib.contextmanager
def worker() -> Iterator[tuple[subprocess.Popen[str], str]]:
    """In production, each is a `teletensor-worker --state-dir ...` on a machine of its own."""
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/token", "w") as file:
            file.write(TOKEN)
        command = [sys.executable, "-m", "teletensor_worker", "--backend", "numpy"]
        command += ["--bind", "127.0.0.1:0", "--token-file", file.name, "--state-dir", folder]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                assert process.stdout is not None
                yield process, process.stdout.readline().split()[-1]
            finally:
                process.kill()


def search(table: dict[str, tt.Tensor], query: np.ndarray, shop: int) -> list[int]:
    """The ids of a shop's three nearest items. A call that meets a dying worker is made again."""

    def attempt() -> list[int]:
        mask = table["shop"] == shop
        found = tt.knn(query, table["vector"], 3, metric="cosine", mask=mask, ids=table["id"])
        return list(found.indices.tolist())

    try:
        return attempt()
    except tt.WorkerLostError:
        return attempt()


def main() -> None:
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((ITEMS, WIDTH)).astype(np.float16)
    columns = {"id": np.arange(ITEMS) + 1000, "shop": np.arange(ITEMS) % SHOPS, "vector": vectors}
    query = vectors[42]  # That of item 1042, in shop 2.

    with worker() as (doomed, first), worker() as (_, second), worker() as (_, third):
        with tt.connect(first, second, third, token=TOKEN, timeout=2) as cluster:
            rows = {key: tt.tensor(x, device=cluster.sharded()) for key, x in columns.items()}
            cluster.publish("items", rows, replicas=2, metadata={"metric": "cosine"})
            del rows
            print("found in shop 2:", search(cluster.get("items"), query, shop=2))

            cluster.upsert("items", {"id": [7], "shop": [2], "vector": [query]}, key="id")
            version = cluster.delete("items", [1042], key="id")
            table = cluster.get("items")
            print(f"found in version {version}:", search(table, query, shop=2))

            doomed.kill()
            print("found with a worker dead:", search(table, query, shop=2))
            record = cluster.published()["items"]
            print(f"copies: {record.copies} of {record.replicas}")

        # Writes need every worker that has a part, so move the table off the dead one.
        with tt.connect(second, third, token=TOKEN) as cluster:
            cluster.rebalance("items")
            cluster.delete("items", [7], key="id")
            record = cluster.published()["items"]
            print(f"copies: {record.copies} of {record.replicas}")
            print("found after the rebalance:", search(cluster.get("items"), query, shop=2))


if __name__ == "__main__":
    main()
