"""Files that NumPy and safetensors wrote, loaded here and by the workers."""

import io
import json
import os
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import teletensor as tt
from teletensor_protocol import dtypes
from tests.support.arrays import Maker, assert_same

make = Maker(np.float32)
NUMPY_DTYPES = [dtype for dtype in dtypes.ALL if dtype != dtypes.bfloat16]


def npy_bytes(array, **options):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, **options)
    return stream.getvalue()


def safetensors_bytes(entries, data):
    text = json.dumps(entries).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize("order", "<>")
def test_every_dtype_in_either_byte_order(disk, order):
    arrays = {dtype.name: make(2, 3, dtype=dtype) for dtype in NUMPY_DTYPES}
    np.savez(
        disk / "a.npz", **{n: a.astype(a.dtype.newbyteorder(order)) for n, a in arrays.items()}
    )
    loaded = disk.load("a.npz")
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        assert_same(loaded[name], array)


def test_every_dtype_of_safetensors(disk):
    arrays = {d.name: make(2, 3, dtype=d) for d in dtypes.ALL if d != dtypes.complex128}
    safetensors.numpy.save_file(arrays, disk / "a.safetensors", {"format": "pt"})
    loaded = disk.load("a.safetensors")
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(loaded[name], array)
    assert_same(disk.load("a.safetensors", name="bfloat16"), arrays["bfloat16"])


def test_every_npy_version(disk):
    array = make(4, 3)
    for version in (1, 2, 3):
        (disk / "a.npy").write_bytes(npy_bytes(array, version=(version, 0)))
        assert_same(disk.load("a.npy"), array)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("write", [np.save, np.savez, np.savez_compressed])
def test_any_order_onto_any_cut(disk, small_blocks, write, order):
    array, cluster = make(5, 40, 8), disk.cluster
    path, name = ("a.npy", None) if write is np.save else ("a.npz", "arr_0")
    write(disk / path, np.asarray(array, ">f4", order=order))
    uneven = cluster.sharded(1, sizes=(39, 0, 1))
    for device in (cluster.devices[1], cluster.sharded(0), cluster.sharded(-1), uneven):
        x = disk.load(path, name=name, device=device)
        like = tt.zeros(array.shape, device=device)
        assert [(s.device, s.shape) for s in x.shards] == [(s.device, s.shape) for s in like.shards]
        assert x.is_contiguous()
        assert_same(x, array)


def test_rank_0_and_empty(disk):
    arrays = {"s": np.array(2.5), "none": np.ones(0, np.int8), "flat": np.ones((4, 0, 2))}
    np.savez_compressed(disk / "a.npz", **arrays)
    safetensors.numpy.save_file(arrays, disk / "a.safetensors")
    for device in (disk.cluster.devices[0], disk.cluster.sharded()):
        for name, array in arrays.items():
            np.save(disk / "a.npy", array)
            assert_same(disk.load("a.npy", device=device), array)
            for path in ("a.npz", "a.safetensors"):
                assert_same(disk.load(path, device=device)[name], array)
    np.savez(disk / "nothing.npz")
    assert disk.load("nothing.npz") == {}


def test_any_byte_but_zero_is_true(disk):
    np.save(disk / "a.npy", np.array([0, 1, 2, 255], np.uint8).view(bool))
    assert disk.load("a.npy").numpy().view(np.uint8).tolist() == [0, 1, 1, 1]


def test_awkward_names(disk):
    (disk / "données d'été").mkdir()
    np.save(disk / "a1.npy", np.zeros(1))  # What the brackets would match as a pattern.
    for name in ("données d'été/ünï 表.NPY", "a[1].npy", "*?.npy", os.fsdecode(b"\xe9.npy")):
        array = make(3)
        (disk / name).write_bytes(npy_bytes(array))
        assert_same(disk.load(name), array)


def test_the_format_is_told_by_the_name_of_a_link_and_not_its_target(disk):
    safetensors.numpy.save_file({"w": np.ones(2)}, disk / "3f9a")
    (disk / "model.safetensors").symlink_to("3f9a")
    assert disk.load("model.safetensors", name="w").tolist() == [1, 1]


def test_home_bytes_and_the_default_device(device, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tt.save(tt.arange(3, device=device), "~/a.npy")
    for path in ("~/a.npy", "~/*.npy", bytes(tmp_path / "a.npy"), tmp_path.glob("*.npy")):
        x = tt.load(path)
        assert (x.tolist(), x.device) == ([0, 1, 2], tt.zeros(1).device)


def test_what_else_is_in_an_archive_is_passed_over(disk):
    with zipfile.ZipFile(disk / "a.npz", "w") as archive:
        archive.writestr("README", "words")
        archive.writestr("__MACOSX/._x.npy", "a resource fork")
        archive.writestr("group/x.npy", npy_bytes(np.arange(3)), zipfile.ZIP_LZMA)
    assert {name: x.tolist() for name, x in disk.load("a.npz").items()} == {"group/x": [0, 1, 2]}


def test_a_tensor_in_the_folder_of_resource_forks_is_not_lost(disk):
    np.savez(disk / "a.npz", **{"__MACOSX/x": np.arange(3)})
    assert list(disk.load("a.npz")) == ["__MACOSX/x"]


def test_a_truncated_file_is_named(disk):
    array = make(50, 20)
    np.save(disk / "a.npy", array)
    np.savez(disk / "a.npz", array)
    safetensors.numpy.save_file({"a": array}, disk / "a.safetensors")
    for name in disk.names():
        whole = (disk / name).read_bytes()
        for length in (0, 5, 30, len(whole) // 2, len(whole) - 1):
            (disk / name).write_bytes(whole[:length])
            with pytest.raises(ValueError, match=f"{name}.*truncated"):
                disk.load(name)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_flipped_bit_in_an_archive_is_found(disk, small_blocks, write):
    write(disk / "a.npz", make(4000))
    data = bytearray((disk / "a.npz").read_bytes())
    data[len(data) // 2] ^= 1
    (disk / "a.npz").write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.npz.*damaged"):
        disk.load("a.npz")


def test_damaged_headers(disk):
    good = npy_bytes(np.ones(3))
    np.savez(disk / "a.npz", np.ones(3))
    misplaced = (disk / "a.npz").read_bytes()[:-6] + b"\xff\xff\0\0\0\0"  # Its directory's offset.
    entry = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    for name, data, cause in [
        ("a.npy", b"a,b,c\n1,2,3\n4,5,6\n", "not in .npy format"),
        ("a.npy", good.replace(b"\x01\x00", b"\x09\x00", 1), "version, 9.0"),
        ("a.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header of 4294967295 bytes"),
        ("a.npy", good.replace(b"(3,), ", b"(-3,),"), "negative"),
        ("a.npy", good.replace(b"}", b"("), "damaged"),
        ("a.npz", good, "not a zip archive"),
        ("a.npz", misplaced, "damaged"),
        ("a.safetensors", good, "not in .safetensors format"),
        ("a.safetensors", safetensors_bytes([1], b""), "damaged"),
        ("a.safetensors", safetensors_bytes({"a": {}}, b""), "damaged"),
        ("a.safetensors", safetensors_bytes({"a": entry, "b": entry}, b"1234"), "damaged"),
        ("a.safetensors", safetensors_bytes({"a": entry | {"shape": [5]}}, b"1234"), "damaged"),
    ]:
        (disk / name).write_bytes(data)
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            disk.load(name)


def test_nothing_is_unpickled(disk):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(disk / "unpickled"),)

    objects = np.array([Marker()], object)
    np.save(disk / "a.npy", objects)
    np.savez(disk / "a.npz", labels=objects, data=np.ones(2))
    with pytest.raises(ValueError, match=r"a\.npy.*object array"):
        disk.load("a.npy")
    with pytest.raises(ValueError, match=r"'labels' in .*a\.npz.*object array.*name="):
        disk.load("a.npz")
    assert disk.load("a.npz", name="data").tolist() == [1, 1]
    assert disk.names() == ["a.npy", "a.npz"]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_other_dtypes_are_refused_by_name(disk):
    for dtype, cause in [
        ([("x", "f4"), ("表", "i2")], "structured"),
        ("U3", "strings"),
        ("datetime64[s]", "datetime64"),
        (np.longdouble, np.dtype(np.longdouble).name),
        (ml_dtypes.bfloat16, "raw bytes.*safetensors"),
    ]:
        np.save(disk / "a.npy", np.zeros(2, dtype))
        with pytest.raises(ValueError, match=rf"a\.npy.*{cause}"):
            disk.load("a.npy")
    arrays = {"w": np.ones(2, ml_dtypes.float8_e4m3fn), "scale": np.ones(1)}
    safetensors.numpy.save_file(arrays, disk / "a.safetensors")
    with pytest.raises(ValueError, match=r"'w' in .*a\.safetensors.*F8_E4M3"):
        disk.load("a.safetensors")
    assert disk.load("a.safetensors", name="scale").tolist() == [1]


def test_bad_arguments(disk):
    np.save(disk / "a.npy", np.ones(2))
    np.savez(disk / "a.npz", x=np.ones(2), y=np.ones(2))
    (disk / "folder.npy").mkdir()
    os.mkfifo(disk / "fifo.npy")
    for path, options, error, words in [
        ("b.npy", {}, FileNotFoundError, r"b\.npy"),
        ("no/b*.npy", {}, FileNotFoundError, r"matches.*b\*\.npy"),
        (["a.npy", "b.npy"], {}, FileNotFoundError, r"b\.npy"),
        ("folder.npy", {}, OSError, "folder.npy"),
        ("fifo.npy", {}, OSError, "Not a regular file"),
        ("a.csv", {}, ValueError, r"a\.csv.*\.npy, \.npz or \.safetensors"),
        ([], {}, ValueError, "empty"),
        ("a.npz", {"name": "z"}, ValueError, "no tensor 'z'; it has 'x', 'y'"),
        ("a.npy", {"name": "x"}, ValueError, "leave out name="),
        ("a.npz", {"name": 0}, TypeError, "name must be a string"),
        ("a.npy", {"device": "cuda"}, TypeError, "device"),
        ("a.npz", {"device": disk.cluster.sharded(1)}, IndexError, "'x' in .*no dim 1"),
    ]:
        with pytest.raises(error, match=words):
            disk.load(path, **options)
    for path in (3, None, [3], io.BytesIO()):
        with pytest.raises(TypeError, match="a path must be"):
            tt.load(path, remote=disk.remote)


def test_no_room_is_found_before_anything_is_read(disk):
    size = 3 * (disk.cluster.devices[0].memory().limit + 1)
    np.lib.format.open_memmap(disk / "a.npy", "w+", np.uint8, (size,))  # It is one hole.
    with pytest.raises(tt.OutOfMemoryError):
        disk.load("a.npy", device=disk.cluster.sharded())
    (disk / "a.npy").unlink()


@pytest.mark.parametrize("length", [100, None])
def test_a_file_that_changes_under_the_load_is_noticed(disk, midway, length):
    np.save(disk / "a.npy", make(8000))
    os.utime(disk / "a.npy", (0, 0))  # The clock may not tick before the change.
    midway(lambda: (disk / "a.npy").write_bytes(npy_bytes(make(8000))[:length]))
    with pytest.raises(OSError, match="changed while it was being loaded") as caught:
        disk.load("a.npy", device=disk.cluster.sharded())
    assert "a.npy" in str(caught.value)


def test_a_file_that_is_replaced_under_the_load_arrives_whole(disk, midway):
    old = make(8000)
    np.save(disk / "a.npy", old)
    np.save(disk / "new.npy", make(8000))
    midway(lambda: os.replace(disk / "new.npy", disk / "a.npy"))
    assert_same(disk.load("a.npy"), old)
