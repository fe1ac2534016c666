"""Files that are not what they seem, and loads and saves under stress."""

import contextlib
import gc
import json
import ntpath
import os
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import teletensor as tt
from teletensor._files.handle import Handle
from teletensor._files.local import LocalDisk
from teletensor_protocol.formats import patterns
from teletensor_protocol.formats.common import FormatError
from teletensor_protocol.formats.reader import Reader
from teletensor_protocol.messages import files
from tests.files.test_load import npy_bytes, safetensors_bytes
from tests.support.workers import TOKEN, eventually, run_program


def test_a_git_lfs_pointer_is_named(disk):
    for name in ("a.npy", "a.npz", "model.safetensors"):
        (disk / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n")
        with pytest.raises(ValueError, match=f"{name}.*Git LFS pointer.*git lfs pull"):
            disk.load(name)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn])
def test_float8_is_named(disk, dtype):
    np.save(disk / "a.npy", np.zeros(3, dtype))
    with pytest.raises(ValueError, match="float8") as caught:
        disk.load("a.npy")
    assert "damaged" not in str(caught.value)


def test_a_scipy_matrix_is_named(disk):
    for matrix in (scipy.sparse.eye_array(3).tocsr(), scipy.sparse.coo_matrix(np.eye(3))):
        scipy.sparse.save_npz(disk / "a.npz", matrix)
        with pytest.raises(ValueError, match=r"scipy\.sparse\.save_npz.*load_npz"):
            disk.load("a.npz")
    np.savez(disk / "a.npz", format=[1], data=[2], shape=[3])
    assert list(disk.load("a.npz")) == ["format", "data", "shape"]


def test_more_data_after_the_array_warns(disk):
    (disk / "a.npy").write_bytes(npy_bytes(np.arange(3)) + npy_bytes(np.arange(4)))
    with pytest.warns(UserWarning, match=r"a\.npy: 160 bytes after its first array") as caught:
        assert disk.load("a.npy").tolist() == [0, 1, 2]
    assert [os.path.basename(each.filename) for each in caught] == ["conftest.py"]


ODD = st.sampled_from([None, True, -1, 1.0, "1", [], {}, 2**64, float("nan"), "\ud800", "F9"])


@settings(max_examples=200, deadline=None)
@given(data=st.data())
def test_safetensors_headers_get_the_librarys_verdict(tmp_path_factory, data):
    def or_odd(value):
        return data.draw(ODD) if data.draw(st.integers(0, 24)) == 7 else value

    def or_near(value):
        return or_odd(value + data.draw(st.sampled_from([0] * 14 + [1, -1])))

    entries, end = {"__metadata__": or_odd({"format": or_odd("pt")})}, 0
    for name in "abc"[: data.draw(st.integers(0, 3))]:
        code, bits = data.draw(st.sampled_from([("U8", 8), ("F32", 32), ("F8_E5M2", 8), ("F4", 4)]))
        size = data.draw(st.integers(0, 3))
        start, end = end, end + size * bits // 8
        offsets = or_odd([or_near(start), or_near(end)])
        entry = {"dtype": or_odd(code), "shape": or_odd([or_near(size)]), "data_offsets": offsets}
        entries = {name: or_odd(entry), **entries}
    path = tmp_path_factory.getbasetemp() / "verdict.safetensors"
    path.write_bytes(safetensors_bytes(entries, bytes(end + data.draw(st.integers(0, 9)) // 9)))
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError:
        with pytest.raises(FormatError):
            Reader(LocalDisk(), LocalDisk().identify(str(path)))
    else:
        Reader(LocalDisk(), LocalDisk().identify(str(path))).close()


def write_checkpoint(folder):
    folder.mkdir()
    arrays = {f"layer{n}.weight": np.full((4, 3), n, ml_dtypes.bfloat16) for n in range(5)}
    shards = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(arrays)}
    for shard in set(shards.values()):
        its_own = {name: arrays[name] for name in arrays if shards[name] == shard}
        safetensors.numpy.save_file(its_own, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return arrays


def test_a_checkpoint_by_its_folder_or_its_index(disk):
    arrays = write_checkpoint(disk / "net-0.5B")
    for path in ("net-0.5B", "net-0.5B/", "net-0.5B/model.safetensors.index.json"):
        loaded = disk.load(path, device=disk.cluster.sharded())
        assert {n: x.tolist() for n, x in loaded.items()} == {
            n: a.tolist() for n, a in arrays.items()
        }
    assert disk.load("net-0.5B", name="layer3.weight").dtype == tt.bfloat16
    (disk / "small").mkdir()
    safetensors.numpy.save_file({"w": np.ones(2)}, disk / "small/model.safetensors")
    assert disk.load("small")["w"].tolist() == [1, 1]


def test_a_faulty_checkpoint_names_its_shard(disk):
    write_checkpoint(disk / "net")
    shard = disk / "net/model-00002-of-00002.safetensors"
    shard.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"model-00002.*Git LFS"):
        disk.load("net")
    shard.unlink()
    with pytest.raises(ValueError, match=r"model-00002.*missing"):
        disk.load("net")
    for index, cause in [({"weight_map": {"w": "../a.safetensors"}}, "beside"), ([], "not the")]:
        (disk / "net/model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(ValueError, match=cause):
            disk.load("net")
    (disk / "empty").mkdir()
    with pytest.raises(ValueError, match="neither a Zarr store nor"):
        disk.load("empty")


def test_anything_sliceable_is_streamed(site, monkeypatch):
    class Lazy:
        shape, dtype, chunks = (50, 8), ">i4", (7, 8)

        def __getitem__(self, rows):
            asked.append((rows.start, rows.stop))
            return array[rows]

    array, asked = np.arange(400, dtype=">i4").reshape(50, 8), []
    monkeypatch.setattr("teletensor._ops.sliced._TILE_BYTES", 500)
    for device in (site.cluster.devices[0], site.cluster.sharded(0), site.cluster.sharded(1)):
        asked.clear()
        x = tt.tensor(Lazy(), dtype=tt.float64, device=device)
        assert (x.dtype, x.tolist()) == (tt.float64, array.tolist())
        assert asked == [(0, 14), (14, 28), (28, 42), (42, 50)]


def answers(cluster):
    with contextlib.suppress(tt.WorkerLostError):
        cluster.synchronize()
        return True


def test_a_save_that_raised_never_replaces_the_file_later(site, monkeypatch):
    worker, path = site.workers[0], site.folder / "a.npy"
    np.save(path, np.zeros(2))
    with tt.connect(worker.address, token=TOKEN, timeout=0.5) as cluster:
        device = cluster.devices[0]
        send = device._send

        def freeze_before_the_last(session, request):
            if isinstance(request, files.CommitFile) and request.seconds:
                worker.freeze()
            return send(session, request)

        monkeypatch.setattr(type(device), "_send", lambda _, *args: freeze_before_the_last(*args))
        monkeypatch.setattr(Handle, "close", lambda self: None)  # As if that were lost.
        try:
            with pytest.raises(tt.WorkerLostError):
                tt.save(tt.ones(2, device=device), "a.npy", remote=True)
        finally:
            monkeypatch.undo()
            worker.thaw()
        eventually(lambda: answers(cluster))  # So the late commit has run, and the session can end.
    assert np.load(path).tolist() == [0, 0]


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_an_interrupt_leaks_no_descriptor(site):
    x, path = tt.ones(9, device=site.cluster.devices[0]), site.folder / "a.npy"
    tt.save(x, path)

    def interrupt(frame, event, arg):
        nonlocal countdown
        if event in ("call", "c_return") and "formats" in frame.f_code.co_filename:
            countdown -= 1
            if countdown == 0:  # Where a signal's handler could have run.
                raise KeyboardInterrupt

    for action in (lambda: tt.save(x, path), lambda: tt.load(path, device=x.device)):
        for step in range(1, 1000):
            countdown = step
            sys.setprofile(interrupt)
            try:
                action()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            if countdown > 0:
                break
        assert step > 20
    gc.collect()
    assert not site.open_files()
    assert np.load(path).tolist() == [1] * 9


WITHOUT_POSIX = """
import os, sys
for name in "O_NONBLOCK O_NOCTTY O_DIRECTORY O_NOFOLLOW O_TMPFILE pread fchown fchmod".split():
    delattr(os, name)
import teletensor as tt

with tt.connect(sys.argv[1], token=sys.argv[2]):
    for n in (10, 2, 2):
        tt.save({"x": tt.full((1,), n)}, f"{sys.argv[3]}/part{n}.safetensors")
    print(tt.load(f"{sys.argv[3]}/part*", name="x").tolist())
"""


def test_files_need_no_names_that_only_posix_has(site):
    assert run_program(WITHOUT_POSIX, site.workers[0].address, TOKEN, site.folder) == "[2, 10]\n"


def test_patterns_and_their_order_with_windows_paths(monkeypatch):
    monkeypatch.setattr(patterns, "os", types.SimpleNamespace(path=ntpath, sep="\\"))
    disk = {"C:\\d": {"a": True, "a1": True}, "C:\\d\\a": {"p10.npy": False, "p2.npy": False}}
    disk["C:\\d\\a1"] = {"p1.npy": False}
    for pattern in ("C:\\d\\*\\p*.npy", "C:/d/**/*.npy"):
        found = sorted(patterns.expand(pattern, disk.__getitem__), key=patterns.natural_key)
        assert found == ["C:\\d\\a\\p2.npy", "C:\\d\\a\\p10.npy", "C:\\d\\a1\\p1.npy"]
