"""HDF5, Zarr, Parquet and Arrow, as their own libraries write and read them."""

import importlib
import io
import json
import math

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor._files import local
from teletensor_protocol import dtypes
from teletensor_protocol.formats import common
from teletensor_protocol.formats.store_draft import StoreDraft
from tests.support.arrays import Maker, assert_same
from tests.support.workers import TOKEN, run_program

pytestmark = pytest.mark.slow
make = Maker(np.float32)
NUMPY_DTYPES = [dtype for dtype in dtypes.ALL if dtype != dtypes.bfloat16]
REAL_DTYPES = [dtype for dtype in NUMPY_DTYPES if dtype.kind != "c"]


def library(name):
    return pytest.fixture(lambda: importlib.import_module(name), name=name.rpartition(".")[2])


_h5py, _zarr, _pandas, _polars = map(library, ["h5py", "zarr", "pandas", "polars"])
_pyarrow, _parquet, _feather = map(library, ["pyarrow", "pyarrow.parquet", "pyarrow.feather"])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch, small_blocks):
    monkeypatch.setattr(common, "_TILE_BYTES", 1500)
    monkeypatch.setattr("teletensor_protocol.formats.zarr._CHUNK_BYTES", 1500)
    monkeypatch.setattr("teletensor_protocol.formats.parquet._GROUP_BYTES", 1500)
    monkeypatch.setattr("teletensor_protocol.formats.parquet._BATCH_VALUES", 100)


def assert_all_same(loaded, arrays):
    assert sorted(loaded) == sorted(arrays)
    for name, array in arrays.items():
        assert_same(loaded[name], array)


def test_hdf5(disk, h5py):
    arrays = {f"types/{dtype.name}": make(2, 3, dtype=dtype) for dtype in NUMPY_DTYPES}
    arrays |= {"scalar": np.array(2.5), "none": np.ones((0, 3))}
    big = make(30, 20, 7)
    with h5py.File(disk / "a.hdf5", "w") as file:
        for name, array in arrays.items():
            file[name] = array.astype(array.dtype.newbyteorder(">"))
        for name, options in {
            "plain": {},
            "gzip": {"chunks": (7, 3, 4), "compression": "gzip", "shuffle": True},
            "lzf": {"chunks": (30, 20, 1), "compression": "lzf", "fletcher32": True},
        }.items():
            arrays[name] = file.create_dataset(name, data=big, **options)[...]
        file["types/link"], arrays["types/link"] = h5py.SoftLink("/gzip"), big
        file["text"], file["records"] = ["a", "b"], np.zeros(2, "f4,i2")
    assert_all_same(disk.load("a.hdf5"), arrays)
    for dim in (0, 1):
        assert_same(disk.load("a.hdf5", name="/gzip", device=disk.cluster.sharded(dim)), big)
    with pytest.raises(ValueError, match=r"'text' in .*a\.hdf5.*text"):
        disk.load("a.hdf5", name="text")


@pytest.mark.parametrize("chunks", [(20, 2), (200, 20), (3, 40)])
def test_hdf5_reads_each_chunk_once_and_whole(site, h5py, monkeypatch, chunks):
    array, reads = make(200, 40), []
    with h5py.File(site.folder / "a.h5", "w") as file:
        count = file.create_dataset("x", data=array, chunks=chunks).id.get_num_chunks()

    class Counted(io.FileIO):
        def readinto(self, out):
            reads.append(len(out))
            return super().readinto(out)

    monkeypatch.setattr(local.LocalDisk, "open", lambda self, path: Counted(path))
    assert_same(tt.load(site.folder / "a.h5", name="x"), array)
    assert reads.count(math.prod(chunks) * array.itemsize) == count


def test_hdf5_that_was_never_written_loads_as_in_h5py(disk, h5py):
    with h5py.File(disk / "a.h5", "w") as file:
        file["before"] = np.ones((400, 100))  # To leave something in the memory that is used again.
        file.create_dataset("holes", (400, 100), "f8", chunks=(10, 100), fill_time="never")[7] = 2
        file.create_dataset("nothing", (400, 100), "f8", fill_time="never")
        file.create_dataset("filled", (400, 100), "f8", chunks=(10, 10), fillvalue=3)[7] = 2
        expected = {name: dataset[...] for name, dataset in file.items()}
    assert_all_same(disk.load("a.h5"), expected)


def test_hdf5_leads_to_no_other_file_and_no_plugin(disk, h5py, tmp_path):
    with h5py.File(tmp_path / "secret.h5", "w") as file:
        file["x"] = np.arange(4)
    with h5py.File(disk / "a.h5", "w") as file:
        file["link"] = h5py.ExternalLink(tmp_path / "secret.h5", "/x")
        file["root"] = h5py.ExternalLink(tmp_path / "secret.h5", "/")
        file["through"] = h5py.SoftLink("/root/x")
        file.create_dataset("raw", (4,), "u1", external=[(tmp_path / "secret.h5", 0, 4)])
        layout = h5py.VirtualLayout((4,), "i8")
        layout[:] = h5py.VirtualSource(tmp_path / "secret.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("plugin", (4,), "u1", compression=32001, allow_unknown_filter=True)
        file["fine"] = [1]
    for name, cause in [
        *((name, "link, which is not followed") for name in ("link", "through")),
        *((name, "virtual or an external dataset") for name in ("raw", "virtual")),
        ("plugin", "codec 'plugin 32001'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            disk.load("a.h5", name=name)
    assert disk.load("a.h5", name="fine").tolist() == [1]


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(disk, zarr, version):
    arrays = {f"types/{dtype.name}": make(2, 3, dtype=dtype) for dtype in NUMPY_DTYPES}
    arrays["scalar"], big = np.array(2.5), make(30, 20, 7)
    group = zarr.create_group(disk / "a.zarr", zarr_format=version)
    for name, array in arrays.items():
        group.create_array(name, data=array.astype(array.dtype.newbyteorder(">")))
    special = {"shards": (14, 6, 8)} if version == 3 else {"order": "F"}
    arrays["big"] = group.create_array("big", data=big, chunks=(7, 3, 4), **special)[...]
    sparse = group.create_array("holes", shape=(9,), dtype="i2", chunks=(2,), fill_value=7)
    sparse[2] = 1
    arrays["holes"] = sparse[...]
    group.create_array("text", shape=(2,), dtype=str)
    assert_all_same(disk.load("a.zarr"), arrays)
    assert_same(disk.load("a.zarr/big", device=disk.cluster.sharded(1)), big)
    with pytest.raises(ValueError, match=r"'text' in .*text"):
        disk.load("a.zarr", name="text")


def test_zarr_runs_no_pickle_and_stays_in_the_folder(site, zarr, tmp_path):
    zarr.create_array(
        site.folder / "a.zarr", data=np.ones(8, "u1"), compressors=None, zarr_format=2
    )
    (tmp_path / "secret").write_bytes(b"12345678")
    (site.folder / "a.zarr/0").unlink()
    (site.folder / "a.zarr/0").symlink_to(tmp_path / "secret")
    device = site.cluster.devices[0]
    with pytest.raises((OSError, ValueError), match="outside the worker's --data-dir"):
        tt.load("a.zarr", remote=True, device=device)
    path = site.folder / "a.zarr/.zarray"
    metadata = json.loads(path.read_text())
    for change in ({"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}):
        path.write_text(json.dumps(metadata | change))
        for where, remote in [("a.zarr", True), (path.parent, False)]:
            with pytest.raises(ValueError, match="codec 'pickle'"):
                tt.load(where, remote=remote, device=device)


def table_of(pyarrow, rows=200):
    arrays = {dtype.name: make(rows, dtype=dtype) for dtype in REAL_DTYPES}
    columns = {"text": ["a"] * rows, "point": [{"x": 1, "y": 2}] * rows, **arrays}
    columns["kind"] = pyarrow.array(["a"] * rows).dictionary_encode()
    arrays |= {"a.fixed": make(rows, 6), "lists": make(rows, 2, 3, dtype=np.int64)}
    columns["a.fixed"] = pyarrow.FixedSizeListArray.from_arrays(arrays["a.fixed"].ravel(), 6)
    columns["lists"] = arrays["lists"].tolist()
    return pyarrow.table(columns), arrays


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "stream.arrow"])
def test_columns(disk, pyarrow, parquet, feather, name):
    table, arrays = table_of(pyarrow)
    if name == "a.parquet":
        parquet.write_table(table, disk / name, row_group_size=70, compression="zstd")
    elif name == "a.feather":
        feather.write_feather(table, disk / name, chunksize=70)
    else:
        with open(disk / name, "wb") as file, pyarrow.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, 70)
    assert_all_same(disk.load(name, device=disk.cluster.sharded()), arrays)
    with pytest.raises(ValueError, match=f"'text' in .*{name}.*text"):
        disk.load(name, name="text")


@pytest.mark.parametrize("codec", [None, "lz4", "zstd"])
def test_arrow_finds_numbers_behind_columns_of_every_kind(disk, pyarrow, codec):
    table, arrays = table_of(pyarrow)
    small = pyarrow.array(np.zeros(200, np.int8))
    others = {
        "null": pyarrow.nulls(200),
        "views": pyarrow.array(["longer than twelve bytes"] * 200, pyarrow.string_view()),
        "union": pyarrow.UnionArray.from_sparse(small, [small]),
        "runs": pyarrow.RunEndEncodedArray.from_arrays([200], ["a"]),
        "map": pyarrow.array([[(1, "a")]] * 200, pyarrow.map_(pyarrow.int8(), pyarrow.string())),
    }
    arrays["wide"] = make(200, 300, dtype=np.bool_)
    wide = pyarrow.array(arrays["wide"].tolist(), pyarrow.large_list(pyarrow.bool_()))
    table = pyarrow.table(others | dict(zip(table.schema.names, table, strict=True)))
    table = table.append_column("wide", wide)[3:]
    options = pyarrow.ipc.IpcWriteOptions(compression=codec)
    with (
        open(disk / "a.arrow", "wb") as file,
        pyarrow.ipc.new_file(file, table.schema, options=options) as writer,
    ):
        writer.write_table(table, 61)
    loaded = disk.load("a.arrow", device=disk.cluster.sharded(-1))
    assert_all_same(loaded, {name: array[3:] for name, array in arrays.items()})


def test_arrow_passes_over_a_column_that_is_ragged_only_later(disk, pyarrow, feather):
    table = pyarrow.table({"ragged": [[1, 2], [3, 4], [5], [6, 7, 8]], "fine": [1, 2, 3, 4]})
    feather.write_feather(table, disk / "a.arrow", chunksize=2)
    with pytest.warns(UserWarning, match="'ragged' in .* is left out"):
        assert list(disk.load("a.arrow")) == ["fine"]


def test_a_parquet_column_that_is_ragged_only_later_is_named(disk, pyarrow, parquet):
    table = pyarrow.table({"ragged": [[1, 2], [3, 4], [5], [6, 7, 8]]})
    parquet.write_table(table, disk / "a.parquet", row_group_size=2)
    with pytest.raises(ValueError, match=r"'ragged' in .*a\.parquet.*lists differ in length"):
        disk.load("a.parquet")


def test_a_damaged_arrow_buffer_is_named(disk, pyarrow, feather):
    feather.write_feather(pyarrow.table({"x": np.arange(999)}), disk / "a.arrow")
    data, length = (disk / "a.arrow").read_bytes(), (8 * 999).to_bytes(8, "little")
    for old, new in [(length, bytes([8, *bytes(7)])), (b"\x04\x22\x4d\x18", bytes(4))]:
        (disk / "a.arrow").write_bytes(data.replace(old, new))
        with pytest.raises(ValueError, match=r"'x' in .*a\.arrow.*damaged"):
            disk.load("a.arrow")


def test_files_of_pandas_and_polars(disk, pandas, polars):
    arrays = {"id": np.arange(50), "embedding": make(50, 4)}
    frame = pandas.DataFrame({"id": arrays["id"], "embedding": list(arrays["embedding"]), "t": "x"})
    frame.to_parquet(disk / "pandas.parquet")
    frame.to_feather(disk / "pandas.feather")
    frame = polars.DataFrame(arrays).with_columns(
        t=polars.lit("x"), c=polars.lit("y", polars.Categorical)
    )
    frame.write_parquet(disk / "polars.parquet")
    frame.write_ipc(disk / "polars.arrow", compression="zstd")
    for name in disk.names():
        assert_all_same(disk.load(name), arrays)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_nulls_ragged_lists_and_extensions(disk, pyarrow, parquet, feather, name):
    causes = {"null": "nulls", "inner": "nulls", "ragged": "ragged", "extension": "extension type"}
    table = pyarrow.table(
        {
            "null": [1, None, 3],
            "inner": [[1.0], [None], [3.0]],
            "ragged": [[1, 2], [3], [4, 5, 6]],
            "extension": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2))),
            "fine": [1, 2, 3],
        }
    )
    (parquet.write_table if name == "a.parquet" else feather.write_feather)(table, disk / name)
    for column, cause in causes.items():
        with pytest.raises(ValueError, match=f"'{column}' in .*{name}.*{cause}"):
            disk.load(name, name=column)
    assert disk.load(name, name="fine").tolist() == [1, 2, 3]
    with pytest.warns(UserWarning, match="left out") as caught:
        assert list(disk.load(name)) == ["fine"]
    assert [str(each.message).split("'")[1] for each in caught] == list(causes)


def test_a_glob_takes_these_formats_only_by_their_suffix(disk, pyarrow, parquet):
    np.save(disk / "part1.npy", np.zeros(1))
    kind = pyarrow.list_(pyarrow.int8())
    for number, rows in [(10, [[5, 6]]), (1, []), (2, [[1, 2], [3, 4]])]:
        table = pyarrow.table({"x": pyarrow.array(rows, kind)})
        parquet.write_table(table, disk / f"part{number}.parquet")
    assert disk.load("part*").tolist() == [0]
    assert disk.load("part*.parquet", name="x").tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(("folder", "by"), [("a.parquet", ["k"]), ("a.parquet", []), ("a", [])])
def test_a_folder_of_parquet_parts_names_the_glob_that_loads_it(disk, pyarrow, parquet, folder, by):
    table = pyarrow.table({"k": [0, 0, 1], "x": [5, 6, 7]})
    parquet.write_to_dataset(table, disk / folder, partition_cols=by)
    with pytest.raises(ValueError, match="it is a folder") as caught:
        disk.load(folder)
    assert disk.load(str(caught.value).split("'")[-2], name="x").tolist() == [5, 6, 7]


def test_arrow_says_why_categories_and_feather_1_do_not_load(disk, pyarrow):
    table = pyarrow.table({"label": pyarrow.array([7, 7]).dictionary_encode(), "x": [1, 2]})
    with (
        open(disk / "a.arrows", "wb") as file,
        pyarrow.ipc.new_stream(file, table.schema) as writer,
    ):
        writer.write_table(table)
    with pytest.warns(UserWarning, match="'label' in .* is left out: .* cast it to int64"):
        assert list(disk.load("a.arrows")) == ["x"]
    (disk / "a.feather").write_bytes(b"FEA1" + bytes(100) + b"FEA1")
    with pytest.raises(ValueError, match="Feather 1"):
        disk.load("a.feather")


@pytest.mark.parametrize("name", ["a.h5", "a.zarr", "a.parquet"])
def test_saves_open_in_their_own_libraries(disk, h5py, zarr, parquet, name):
    is_table = name == "a.parquet"
    arrays = {d.name: make(30, 2, dtype=d) for d in (REAL_DTYPES if is_table else NUMPY_DTYPES)}
    arrays |= {"group/big": make(30, 20, 7), "wide": make(30, 500), "flat": make(30)}
    arrays |= {} if is_table else {"scalar": np.array(2.5), "none": np.ones((0, 3))}
    tensors = {key: disk.tensor(array, disk.cluster.sharded(-1)) for key, array in arrays.items()}
    disk.save({"old": tensors["flat"]}, name)
    disk.save(tensors, name)
    if is_table:
        found = parquet.read_table(disk / name).to_pydict()
    else:
        found = h5py.File(disk / name) if name == "a.h5" else zarr.open_group(disk / name)
    for key, array in arrays.items():
        np.testing.assert_array_equal(found[key] if is_table else found[key][...], array)
    assert "old" not in found
    del found
    assert_all_same(disk.load(name), arrays)
    disk.save(tensors["wide"], name)
    assert_same(disk.load(name, name=None if name == "a.zarr" else "tensor"), arrays["wide"])
    with pytest.raises(ValueError, match="bfloat16"):
        disk.save(tensors["flat"].bfloat16(), name)
    assert disk.names() == [name]


@pytest.mark.parametrize("at_once", [True, False])
def test_a_zarr_save_replaces_only_a_store_and_only_whole(disk, midway, monkeypatch, at_once):
    if not at_once:
        monkeypatch.setattr(StoreDraft, "_exchange", lambda self: False)
    x = disk.tensor(np.arange(2000))
    (disk / "notes.zarr").mkdir()
    (disk / "notes.zarr/notes.txt").write_text("mine")
    with pytest.raises(OSError, match="replaces only a Zarr store"):
        disk.save(x, "notes.zarr")
    for name in ("../x", "", "a/zarr.json"):
        with pytest.raises(ValueError, match="cannot hold the name"):
            disk.save({name: x}, "a.zarr")
    disk.save(x[:1], "a.zarr")
    disk.save(x[:3], "a.zarr")
    midway(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        disk.save(x, "a.zarr")
    assert disk.load("a.zarr").tolist() == [0, 1, 2]
    assert disk.names() == ["a.zarr", "notes.zarr"]


@pytest.mark.parametrize("name", ["a.h5", "a.parquet", "a.arrow"])
def test_a_damaged_file_is_named(disk, pyarrow, feather, name):
    if name == "a.arrow":
        feather.write_feather(pyarrow.table({"x": np.arange(999)}), disk / name)
    else:
        disk.save(disk.tensor(np.arange(999)), name)
    (disk / name).write_bytes((disk / name).read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{name}.*truncated"):
        disk.load(name)


def test_a_worker_outlives_its_parser(site, midway):
    device, worker = site.cluster.devices[0], psutil.Process(site.workers[0].process.pid)
    tt.save(tt.arange(90_000, device=device), site.folder / "a.h5")
    midway(lambda: worker.children()[0].kill())
    with pytest.raises(ValueError, match=r"a\.h5.*crashed"):
        tt.load("a.h5", remote=True, device=device)
    assert tt.load("a.h5", remote=True, device=device)["tensor"][-1].item() == 89_999
    assert not any("hdf5" in each.path for each in worker.memory_maps())


def test_a_chunk_past_the_parsers_memory_is_refused(site, zarr):
    size = 5 << 30
    zarr.create_array(
        site.folder / "a.zarr", shape=(9,), dtype="u1", chunks=(size,), compressors=None
    )
    (site.folder / "a.zarr/c").mkdir()
    with open(site.folder / "a.zarr/c/0", "wb") as hole:
        hole.truncate(size)
    with pytest.raises(ValueError, match="more than 4 GiB"):
        tt.load("a.zarr", remote=True, device=site.cluster.devices[0])


def test_a_worker_serves_only_the_formats_that_are_listed(workers, tmp_path):
    with workers.start("--data-dir", tmp_path, "--data-formats", "zarr").connect():
        tt.save(tt.ones(2), tmp_path / "a.h5")
        tt.save(tt.ones(2), "a.zarr", remote=True)
        with pytest.raises(OSError, match="only with --data-formats hdf5"):
            tt.load("a.h5", remote=True)
        with pytest.raises(OSError, match="only with --data-formats parquet"):
            tt.save(tt.ones(2), "a.parquet", remote=True)
        (tmp_path / "a.pt").write_bytes(b"PK")
        with pytest.raises(ValueError, match="pickles, which workers do not load"):
            tt.load("a.pt", remote=True)


WITHOUT_LIBRARIES = """
import sys
sys.modules.update(h5py=None, zarr=None, pyarrow=None)
import teletensor as tt

with tt.connect(sys.argv[1], token=sys.argv[2]):
    for name in ("a.h5", "a.zarr", "a.parquet"):
        try:
            tt.save(tt.ones(1), name)
        except ImportError as error:
            print(str(error).partition(": ")[2])
"""


def test_a_missing_library_gives_the_command(site):
    lines = run_program(WITHOUT_LIBRARIES, site.workers[0].address, TOKEN, cwd=site.folder)
    assert lines.splitlines() == [
        f"pip install 'teletensor[{x}]'" for x in ("hdf5", "zarr", "arrow")
    ]
