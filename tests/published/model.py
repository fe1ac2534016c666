"""A table as a plain list of rows."""

from typing import NamedTuple

import numpy as np

import teletensor as tt
from teletensor._published.replicated import Replicated


def rows_of(keys, stamp, width=4):
    """Rows that tell which write made them."""
    keys = np.array(keys, np.int32)
    x = np.tile(np.float32([stamp, 0]), (len(keys), width // 2))
    x[:, 1] = keys
    return {"id": keys, "x": x, "flag": (keys + stamp) % 2 == 0}


def as_rows(table):
    keys, x, flags = (np.asarray(table[key]) for key in ("id", "x", "flag"))
    return list(zip(keys.tolist(), map(bytes, x), flags.tolist(), strict=True))


def every_copy(table):
    """The rows of each replica."""
    data = [x._data for x in table.values()]
    copies = [each._copies if isinstance(each, Replicated) else [each] for each in data]
    return [
        as_rows(
            {
                key: tt.Tensor._wrap(own[n % len(own)])
                for key, own in zip(table, copies, strict=True)
            }
        )
        for n in range(max(map(len, copies)))
    ]


class Model(NamedTuple):
    rows: list  # Sorted.

    @staticmethod
    def of(table):
        return Model(sorted(as_rows(table)))

    def append(self, rows):
        return Model(sorted(self.rows + as_rows(rows)))

    def upsert(self, rows):
        new, known = {row[0]: row for row in as_rows(rows)}, {row[0] for row in self.rows}
        added = [row for key, row in new.items() if key not in known]
        return Model(sorted([new.get(row[0], row) for row in self.rows] + added))

    def delete(self, keys):
        dead = set(np.asarray(keys).tolist())
        return Model([row for row in self.rows if row[0] not in dead])
