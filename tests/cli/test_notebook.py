from xml.etree import ElementTree

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import teletensor as tt
from teletensor._core.defaults import default_cluster
from teletensor_protocol.dtypes import BY_NAME


@pytest.fixture
def both(pair):
    with tt.connect(*(worker.address for worker in pair), timeout=0.5) as cluster:
        yield cluster


@pytest.fixture
def display(capsys):
    """As IPython would. It prints what a formatter raises, and goes on."""

    def display(thing):
        page = DisplayFormatter().formatters["text/html"](thing)
        assert capsys.readouterr() == ("", "")
        return ElementTree.fromstring(page)

    return display


def rows(page):
    return [[cell.text or "" for cell in row] for row in page.iter("tr")]


def text(page):
    return "".join(page.itertext())


def test_a_matrix_is_a_grid_of_its_edges_and_only_they_are_fetched(both, display):
    x = tt.arange(10**6, device=both.sharded()).reshape(1000, 1000)
    both.synchronize()
    before = both.stats().bytes_received
    page = display(x)
    assert both.stats().bytes_received - before < 10_000

    gap, edges = "\N{MIDLINE HORIZONTAL ELLIPSIS}", [0, 1, 2, 997, 998, 999]
    grid = rows(page.find("table"))
    assert grid[0] == ["", "0", "1", "2", gap, "997", "998", "999"]
    assert grid.pop(4) == [gap] * 8
    assert [row.pop(4) for row in grid] == [gap] * 7
    assert grid[1:] == [[str(r), *(str(1000 * r + c) for c in edges)] for r in edges]
    assert "shape (1000, 1000), int64, 7.629 MiB" in text(page)
    assert page.find("details/summary").text == "sharded on dim 0"
    assert rows(page.find("details"))[1:] == [[d.address, "(500, 1000)"] for d in both.devices]

    formats, _ = DisplayFormatter().format(x)
    assert formats["text/plain"] == str(x)
    assert "<table>" in formats["text/html"]


def test_every_dtype_and_rank_is_shown_as_numpy_would(both, display):
    for dtype in BY_NAME.values():
        data = np.array([[0, 1], [2, 3]]).astype(dtype)
        cells = [row[1:] for row in rows(display(tt.tensor(data)))[1:]]
        read = (lambda cell: cell == "True") if dtype == tt.bool else complex
        assert [list(map(read, row)) for row in cells] == data.tolist()
    for shape in [(), (0,), (0, 3), (5,), (2000,), (1, 100), (20, 20, 20)]:
        data = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        page = display(tt.tensor(data))
        assert page.find("pre").text == np.array2string(data, separator=", ")
        assert f"on {both.devices[0].address}" in text(page)
    assert f"on {both.devices[0].address}" in text(display(tt.ones(4, device=both.sharded()).sum()))


def test_a_sparse_tensor_shows_its_entries(both, display):
    x = tt.sparse_coo_tensor([[0, 999_999], [1, 2]], [1.5, 2.5], (10**6, 10**6))
    page = display(x)
    assert "sparse, nnz 2" in text(page)
    assert page.find("pre").text == str(x)


def test_a_tensor_that_cannot_be_read_says_why_and_is_escaped(both, display):
    spoiled = tt.zeros(2**25)  # <script>&
    page = display(spoiled)
    assert "out of memory" in page.find("pre").text
    assert page.find("pre").text.endswith("# <script>&")
    with np.printoptions(formatter={"all": lambda value: "<b>"}):
        assert rows(display(tt.ones(1, 1)))[1] == ["0", "<b>"]

    x = tt.ones(3, 2)
    both.close()
    assert "shape (3, 2)" in text(display(x))
    assert "the cluster is closed" in text(display(x))
    assert DisplayFormatter().format(x)[0]["text/plain"] == f"{x!r}: the cluster is closed"


def test_a_cluster_shows_its_workers_open_lost_and_closed(pair, both, backend, display):
    x = tt.zeros(256, device=both.devices[1])
    both.synchronize()
    known = [[each.address, f"{each.hardware} ({backend})"] for each in both.devices]
    assert rows(display(both))[1:] == [
        [*known[0], "up", "0 B of 64 MiB", "1", "0"],
        [*known[1], "up", "1 KiB of 64 MiB", "1", "0"],
    ]
    assert default_cluster() is both

    pair[1].freeze()
    try:
        page = display(both)
        assert [row[2] for row in rows(page)[1:]] == ["up", "down"]
        assert pair[1].address in page.find("p").text
        assert "has not answered" in text(display(x))
    finally:
        pair[1].thaw()
    assert x.sum().item() == 0

    both.close()
    assert rows(display(both))[1:] == [[*each, "closed"] for each in known]
