"""What we write, here and on the workers, as NumPy and safetensors read it."""

import os
import resource
import signal
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import LAYOUTS, Maker, assert_same, place
from tests.support.workers import TOKEN, eventually

make = Maker(np.float32)
SUFFIXES = [".npy", ".npz", ".safetensors"]


def read(path):
    """By the format's own library."""
    if path.suffix.lower() == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix.lower() == ".npy":
        return {"": np.load(path)}
    with np.load(path) as archive:
        return dict(archive)


def read_one(path):
    (array,) = read(path).values()
    return array


@pytest.mark.parametrize(
    ("suffix", "lacks"), [(".npz", "bfloat16"), (".safetensors", "complex128")]
)
def test_a_dict_of_every_dtype_on_several_workers(disk, suffix, lacks):
    arrays = {d.name: make(3, dtype=d) for d in dtypes.ALL if d.name != lacks}
    arrays |= {"rank 0": make(), "é/empty": make(2, 0), "": make(1)}
    devices = [*disk.cluster.devices, disk.cluster.sharded()] * len(arrays)
    disk.save({n: disk.tensor(a, devices.pop()) for n, a in arrays.items()}, f"a{suffix}")
    found, loaded = read(disk / f"a{suffix}"), disk.load(f"a{suffix}")
    assert found.keys() == arrays.keys()
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert_same(found[name], array)
        assert_same(loaded[name], array)


def test_an_empty_dict_goes_to_the_default_worker(disk, site):
    with site.workers[0].connect():
        for name in ("a.npz", "a.safetensors"):
            disk.save({}, name)
            assert read(disk / name) == disk.load(name) == {}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_views_and_cuts(disk, small_blocks, suffix):
    array, cluster = make(4, 40, 8), disk.cluster
    cases = [(place(array, layout, cluster.devices[1]), array) for layout in LAYOUTS]
    cases += [(disk.tensor(array, cluster.sharded(dim)), array) for dim in range(3)]
    x = disk.tensor(array, cluster.sharded(0, sizes=(3, 0, 1)))
    cases += [(x, array), (x[::-1, ::3], array[::-1, ::3]), (x.T, array.T), (x[:0], array[:0])]
    cases += [(x[3, 2, 1], array[3, 2, 1]), (x[0, 0].expand(5, 8), np.tile(array[0, 0], (5, 1)))]
    for tensor, expected in cases:
        disk.save(tensor, f"é a{suffix.upper()}")
        assert_same(read_one(disk / f"é a{suffix.upper()}"), expected)
    assert len(disk.names()) == 1


def test_the_bytes_are_those_that_the_libraries_write(disk):
    arrays = {"narrow": make(3, dtype=np.int8), "wide": make(2, 2, dtype=np.float64)}
    disk.save(disk.tensor(arrays["wide"]), "ours.npy")
    np.save(disk / "theirs.npy", arrays["wide"])
    assert (disk / "ours.npy").read_bytes() == (disk / "theirs.npy").read_bytes()
    disk.save({name: disk.tensor(arrays[name]) for name in ("wide", "narrow")}, "a.safetensors")
    assert (disk / "a.safetensors").read_bytes() == safetensors.numpy.save(arrays)


def test_a_lone_tensor_gets_a_name(disk):
    for path, name in (("a.npz", "arr_0"), ("a.safetensors", "tensor")):
        disk.save(disk.tensor([1]), path)
        assert list(read(disk / path)) == [name]
    with zipfile.ZipFile(disk / "a.npz") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("disk", ["remote"], indirect=True)
def test_more_names_than_one_message_holds(disk):
    x = disk.tensor([7])
    names = [f"{number}".ljust(4000, "x") for number in range(300)]
    disk.save(dict.fromkeys(names, x), "a.safetensors")
    loaded = disk.load("a.safetensors")
    assert (list(loaded), loaded[names[-1]].tolist()) == (names, [7])


def test_refusals_write_nothing(disk):
    x = disk.tensor([1.0, 0.0])
    (disk / "folder.npy").mkdir()
    os.mkfifo(disk / "fifo.npy")
    for value, name, error, words in [
        (x.bfloat16(), "a.npy", ValueError, r"a\.npy.*bfloat16.*\.safetensors"),
        ({"x": x, "y": x.bfloat16()}, "a.npz", ValueError, r"bfloat16.*\.safetensors"),
        (x.to(tt.complex128), "a.safetensors", ValueError, "cannot hold complex128"),
        ({"x": x}, "a.npy", ValueError, "holds one tensor"),
        ({"__metadata__": x}, "a.safetensors", ValueError, "reserved"),
        ({"a\0b": x}, "a.npz", ValueError, "cannot hold the name"),
        ({"\ud800": x}, "a.npz", ValueError, "not valid Unicode"),
        ({1: x}, "a.npz", TypeError, "must be strings"),
        ({"x": np.ones(2)}, "a.npz", TypeError, "not ndarray"),
        ([x], "a.npz", TypeError, "not list"),
        (x.to_sparse(), "a.npz", TypeError, "to_dense"),
        (x, "a.pt", ValueError, r"\.npy, \.npz or \.safetensors"),
        (x, "no/a.npy", FileNotFoundError, r"no/a\.npy"),
        (x, "folder.npy", OSError, "Is a directory"),
        (x, "fifo.npy", OSError, "Not a regular file"),
    ]:
        with pytest.raises(error, match=words):
            disk.save(value, name)
    assert disk.names() == ["fifo.npy", "folder.npy"]


def test_the_arguments_in_numpys_order_get_a_hint(device):
    with pytest.raises(TypeError, match="the tensor comes first"):
        tt.save("a.npy", tt.ones(1, device=device))


def test_modes_and_links_are_kept(disk):
    umask = os.umask(0)
    os.umask(umask)
    for device in (disk.cluster.devices[0], disk.cluster.sharded()):
        disk.save(disk.tensor([1, 2, 3], device), "a.npy")
        assert stat.S_IMODE((disk / "a.npy").stat().st_mode) == 0o666 & ~umask
        (disk / "a.npy").chmod(0o662)
        (disk / "link.npy").symlink_to("a.npy")
        disk.save(disk.tensor([4, 5, 6], device), "link.npy")
        assert stat.S_IMODE((disk / "a.npy").stat().st_mode) == 0o662
        assert np.load(disk / "a.npy").tolist() == [4, 5, 6]
        for name in disk.names():
            (disk / name).unlink()


def test_the_data_is_synced_before_the_rename_and_the_folder_after(device, tmp_path, monkeypatch):
    path, fsync, seen = tmp_path / "a.npy", os.fsync, []

    def watched(fd):
        status = os.fstat(fd)
        seen.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", watched)
    tt.save(tt.ones(3, device=device), path)
    assert seen == [(path.stat().st_size, False), ("folder", True)]


def test_a_spoiled_tensor_leaves_the_old_file(disk):
    (disk / "a.npz").write_text("old")
    x = disk.tensor([1, 2, 3])
    spoiled = x[disk.tensor([7])]
    for tensor in (spoiled, spoiled[:0]):
        with pytest.raises(IndexError):
            disk.save({"good": x, "bad": tensor}, "a.npz")
    assert (disk.names(), (disk / "a.npz").read_text()) == (["a.npz"], "old")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("nameless", [True, False])
def test_ctrl_c_leaves_the_old_file_and_no_other(disk, site, midway, monkeypatch, suffix, nameless):
    if not nameless:
        monkeypatch.delattr(os, "O_TMPFILE")
    path = disk / f"a{suffix}"
    path.write_text("old")
    x = disk.tensor(make(8000), disk.cluster.devices[0] if nameless else disk.cluster.sharded())
    midway(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        disk.save(x, path.name)
    site.everyone.synchronize()
    assert (disk.names(), path.read_text()) == ([path.name], "old")
    disk.save(x, path.name)
    assert_same(x, read_one(path))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_disk_that_takes_no_more_is_reported(disk, site, small_blocks, suffix):
    path = disk / f"a{suffix}"
    path.write_text("old")
    x = disk.tensor(make(1 << 18), disk.cluster.sharded())
    pid = site.workers[0].process.pid if disk.remote else os.getpid()
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        with pytest.raises(OSError, match="File too large") as caught:
            disk.save(x, path.name)
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    assert path.name in str(caught.value)
    assert (disk.names(), path.read_text()) == ([path.name], "old")


KILLED = """
import os, signal, sys
import teletensor as tt
from teletensor._files.progress import Progress

token, path, remote, *addresses = sys.argv[1:]
cluster = tt.connect(*addresses, token=token, lease=0)

def die(self, nbytes):
    if nbytes:
        print(len(os.listdir()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

Progress.advance = die
tt.save(tt.ones(1000, device=cluster.sharded()), path, remote=remote == "True")
"""


def test_a_killed_master_leaves_the_old_file_and_no_other(disk):
    (disk / "a.npy").write_text("old")
    addresses = [device.address for device in disk.cluster.devices]
    command = [sys.executable, "-c", KILLED, TOKEN, "a.npy", str(disk.remote), *addresses]
    done = subprocess.run(command, cwd=disk.folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "2\n" if disk.remote else "1\n")
    eventually(lambda: disk.names() == ["a.npy"])
    eventually(lambda: not any(device.memory().allocated for device in disk.cluster.devices))
    assert (disk / "a.npy").read_text() == "old"
