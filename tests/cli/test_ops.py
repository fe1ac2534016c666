import io
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from teletensor_protocol.messages.published import MAX_NAME_CHARS
from teletensor_protocol.messages.status import MAX_NAMES_LISTED

DATA = np.random.default_rng(0).standard_normal((12, 4, 3))


@pytest.fixture(autouse=True)
def both(pair, token, tmp_path, monkeypatch):
    """In a folder that has x.npy."""
    monkeypatch.setenv("TELETENSOR_WORKERS", ",".join(worker.address for worker in pair))
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", DATA)


@pytest.fixture
def printed(teletensor):
    def printed(*arguments):
        ran = teletensor(*arguments)
        assert (ran.status, ran.err) == (0, "")
        return np.loadtxt(io.StringIO(ran.out), delimiter="\t", ndmin=2)

    return printed


def test_topk_prints_where_each_value_is_best_first(printed):
    rows = printed("topk", "x.npy", "-k", 2, "--dim", 1, "--smallest")
    np.testing.assert_array_equal(rows[:, 3], np.sort(DATA, 1)[:, :2].transpose(0, 2, 1).ravel())
    np.testing.assert_array_equal(DATA[*rows[:, :3].astype(int).T], rows[:, 3])
    assert len(printed("topk", "x.npy", "--dim", 0)) == 10 * 4 * 3
    np.testing.assert_array_equal(printed("topk", "x.npy")[:, 3], -np.sort(-DATA).ravel())


def test_var_over_all_or_some_dims_and_of_integers(printed):
    np.testing.assert_allclose(printed("var", "x.npy"), [[DATA.var(ddof=1)]])
    rows = printed("var", "x.npy", "--dim", 0, "--dim", -1, "--correction", 0, "--shard-dim", 1)
    np.testing.assert_allclose(rows, np.c_[range(4), DATA.var((0, 2))])
    np.save("counts.npy", [1, 2, 6])
    np.testing.assert_allclose(printed("var", "counts.npy"), [[7]], rtol=1e-14)


@pytest.mark.parametrize("dtype", [tt.float16, tt.bfloat16], ids=str)
def test_var_of_a_half_type_is_float32(teletensor, dtype):
    safetensors.numpy.save_file({"x": np.array([-1024, 0, 1024], dtype)}, "x.safetensors")
    assert teletensor("var", "x.safetensors", "-o", "var.npy") == (0, "", "")
    np.testing.assert_array_equal(np.load("var.npy"), np.float32(2**20), strict=True)


def test_nonzero_prints_every_row(printed, teletensor):
    mask = np.arange(300 * 400).reshape(300, 400) % 3 > 0
    np.save("mask.npy", mask)
    np.testing.assert_array_equal(printed("nonzero", "mask.npy"), np.argwhere(mask))
    np.save("mask.npy", np.zeros(3))
    assert teletensor("nonzero", "mask.npy") == (0, "", "")


def test_rank_0_and_numbers_that_a_float_cannot_hold(teletensor):
    np.save("one.npy", np.uint64(2**64 - 1))
    assert teletensor("topk", "one.npy") == (0, f"{2**64 - 1}\n", "")


def test_results_are_saved(teletensor):
    assert teletensor("topk", "x.npy", "-k", 1, "-o", "top.npz") == (0, "", "")
    with np.load("top.npz") as saved:
        np.testing.assert_array_equal(saved["values"], DATA.max(-1, keepdims=True))
        np.testing.assert_array_equal(saved["indices"], DATA.argmax(-1, keepdims=True))
    teletensor("var", "x.npy", "--dim", 0, "--output", "var.NPY")
    np.testing.assert_allclose(np.load("var.NPY"), DATA.var(0, ddof=1))
    teletensor("nonzero", "x.npy", "-o", "at.safetensors")
    saved = safetensors.numpy.load_file("at.safetensors")
    np.testing.assert_array_equal(saved["nonzero"], np.argwhere(DATA))


def test_part_files_here_and_on_the_workers(printed, data_dir):
    for number, part in [(2, [0, 5]), (10, [7, 0])]:
        np.save(data_dir / f"part{number}.npy", part)
    for source in [sorted(data_dir.glob("part*")), [data_dir / "part*"], ["part*", "--remote"]]:
        assert printed("nonzero", *source).tolist() == [[1], [2]]


def test_one_of_several_tensors_is_picked_before_any_is_loaded(printed, refused):
    np.savez_compressed("two.npz", small=[0, 1], huge=np.broadcast_to(np.int8(0), 130 << 20))
    assert printed("nonzero", "two.npz", "--name", "small") == 1
    assert refused("var", "two.npz").endswith("give --name one of 'small', 'huge'")
    assert "has no tensor 'other'" in refused("var", "two.npz", "--name", "other")
    line = refused("var", "two.npz", "--name", "huge")
    assert "out of memory" in line
    assert "issued at" not in line
    np.savez("one.npz", only=[0, 1])
    assert printed("nonzero", "one.npz") == 1


def test_published_names(printed, refused, teletensor):
    odd = "[bold]x.npy"
    with tt.connect() as cluster:
        x = tt.tensor([1.0, 0.0, 3.0, 0.0], device=cluster.sharded())
        cluster.publish("several", {"x": x, "y": x + 1})
        cluster.publish(odd, x)
        try:
            assert printed("topk", "several", "--name", "y", "-k", 1).tolist() == [[2, 4]]
            assert printed("nonzero", odd, "--published").tolist() == [[0], [2]]
            assert "one of 'x', 'y'" in refused("var", "several")
            assert "leave out --name" in refused("var", odd, "--published", "--name", "x")
            rows = [line.split()[1:] for line in teletensor("status").out.splitlines()[-4:]]
            assert rows == [["several", "16", "B"], [odd, "8", "B"]] * 2
        finally:
            cluster.unpublish("several")
            cluster.unpublish(odd)
    assert "neither a file here nor a published name" in refused("var", "several")


@pytest.mark.slow
def test_status_lists_the_largest_of_many_long_names(pair, teletensor):
    names = [f"{n:03}".ljust(MAX_NAME_CHARS, "\N{ABACUS}") for n in range(MAX_NAMES_LISTED + 70)]
    with pair[0].connect() as cluster:
        try:
            for size, name in enumerate(names):
                cluster.publish(name, tt.zeros(size, dtype=tt.uint8))
            (seen,) = json.loads(teletensor("status", "--json", pair[0].address).out)["workers"]
        finally:
            for name in cluster.published():
                cluster.unpublish(name)
    assert (seen["published_count"], seen["published_bytes"]) == (270, sum(range(270)))
    assert [each["name"] for each in seen["published"]] == names[::-1][:MAX_NAMES_LISTED]


def test_mistakes_get_one_line(refused, tmp_path):
    (tmp_path / "table.csv").write_text("1,2")
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:200])
    for arguments, words in [
        (["var", "missing.npy"], "missing.npy: No such file"),
        (["var", "two\nlines\x1b.npy"], r"two\nlines\x1b.npy"),
        (["var", "missing.npy", "--remote"], "missing.npy"),
        (["var", "short.npy"], "short.npy"),
        (["var", "table.csv"], "must end in .npy"),
        (["var", "x.npy", "--name", "x"], "leave out --name"),
        (["var", "x.npy", "--shard-dim", 3], "no dim 3"),
        (["var", "a", "b", "--published"], "one name"),
        (["topk", "x.npy", "--dim", 3], "dim"),
        (["topk", "x.npy", "-k", 4], "(12, 4, 3)"),
    ]:
        assert words in refused(*arguments)
    for output, words in [
        ("o.npy", "need a .npz"),
        ("o.txt", "must end"),
        ("no/o.npz", "no folder"),
    ]:
        assert words in refused("topk", "x.npy", "-o", output, status=2)


def test_with_no_workers_it_starts_its_own_and_ctrl_c_ends_it_quietly(monkeypatch):
    monkeypatch.delenv("TELETENSOR_WORKERS")
    np.save("ones.npy", np.ones(10**6, bool))
    command = [sys.executable, "-m", "teletensor", "nonzero", "ones.npy"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"0\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)
