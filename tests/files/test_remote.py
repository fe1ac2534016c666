"""What only `remote=True` does: whose disk is read, and what cannot be reached."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor._files.handle import Handle
from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import files
from teletensor_worker.errors import StartupError
from teletensor_worker.services.files import DataDir
from tests.support.arrays import Maker, assert_same

make = Maker(np.float32)


def traffic(cluster):
    stats = cluster.stats()
    return stats.bytes_sent + stats.bytes_received


@pytest.mark.parametrize(("name", "dim"), [("a.npy", 0), ("a.npy", 1), ("f.npy", 1), ("a.npz", 0)])
def test_each_worker_reads_only_its_shard_and_the_master_none(site, name, dim):
    array = make(96, 6144)
    np.save(site.folder / "a.npy", array)
    np.save(site.folder / "f.npy", np.asfortranarray(array))
    np.savez(site.folder / "a.npz", array)
    processes = [psutil.Process(worker.process.pid) for worker in site.workers[:3]]
    options = {"name": "arr_0" if name == "a.npz" else None, "device": site.cluster.sharded(dim)}
    tt.load(name, remote=True, **options)  # So that importing and compiling read no more.
    before, moved = [each.io_counters().read_chars for each in processes], traffic(site.everyone)
    x = tt.load(name, remote=True, **options)
    for process, start in zip(processes, before, strict=True):
        assert 1 <= (process.io_counters().read_chars - start) / (array.nbytes / 3) < 1.2
    tt.save(x, "b.npy", remote=True)
    assert traffic(site.everyone) - moved < array.nbytes / 100
    assert_same(x, array)
    assert_same(np.load(site.folder / "b.npy"), array)


def test_parts_spread_over_the_workers_disks(site, small_blocks):
    arrays = [make(rows, 6) for rows in (100, 7, 150, 60)]
    for number, array in enumerate(arrays):
        folder = site.folder if number % 2 else site.other_folder
        np.savez_compressed(folder / f"p{5 * number}.npz", x=np.asfortranarray(array))
    shutil.copy(site.folder / "p5.npz", site.other_folder)  # A copy is the same part.
    for dim in (0, 1):
        x = tt.load("p*.npz", name="x", device=site.apart.sharded(dim), remote=True)
        assert x.shards[0].shape == [(159, 6), (317, 3)][dim]
        assert_same(x, np.concatenate(arrays))
    with pytest.raises(FileNotFoundError, match=r"p0\.npz") as caught:
        tt.load("p0.npz", device=site.apart.devices[0], remote=True)
    assert isinstance(caught.value, tt.RemoteError)


def test_rows_on_another_disk_do_not_pass_through_the_master(site):
    array = make(500, 500)
    np.savez(site.other_folder / "a.npz", array=array, scalar=7)
    moved = traffic(site.everyone)
    loaded = tt.load("a.npz", device=site.apart.sharded(), remote=True)
    assert traffic(site.everyone) - moved < array.nbytes / 100
    assert_same(loaded["array"], array)
    assert loaded["scalar"].item() == 7


def test_one_name_for_different_files_is_refused(site):
    for folder in (site.folder, site.other_folder):
        np.save(folder / "part.npy", make(10))
    with pytest.raises(ValueError, match=r"part\.npy is one file on .* and another on"):
        tt.load("part.npy", device=site.apart.sharded(), remote=True)


def test_a_shared_file_replaced_between_two_workers_opening_it_has_changed(site, monkeypatch):
    for name in ("a.npy", "new.npy"):
        np.save(site.folder / name, make(10))
    send = Handle.send

    def send_and_replace(handle, request, expected):
        monkeypatch.setattr(Handle, "send", send)
        answer = send(handle, request, expected)()
        os.replace(site.folder / "new.npy", site.folder / "a.npy")
        return lambda: answer

    monkeypatch.setattr(Handle, "send", send_and_replace)
    with pytest.raises(OSError, match="changed while it was being loaded"):
        tt.load("a.npy", device=site.cluster.sharded(), remote=True)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_one_file_from_several_workers_needs_a_shared_folder(site, name):
    for folder in (site.folder, site.other_folder):
        (folder / name).write_text("old")
    x = tt.arange(10, device=site.apart.sharded())
    with pytest.raises(ValueError, match=r"need a shared folder.*x\.shards"):
        tt.save(x, name, remote=True)
    for folder in (site.folder, site.other_folder):
        assert (os.listdir(folder), (folder / name).read_text()) == ([name], "old")


def test_shards_saved_as_parts_load_again(site):
    x = tt.arange(11, device=site.apart.sharded())
    for number, shard in enumerate(x.shards):
        tt.save(shard, f"part{number}.npy", remote=True)
    assert (os.listdir(site.folder), os.listdir(site.other_folder)) == (
        ["part0.npy"],
        ["part1.npy"],
    )
    assert tt.load("part*.npy", device=site.apart.sharded(), remote=True).tolist() == x.tolist()


def test_nothing_outside_the_folder_can_be_reached(site):
    inside, outside, device = site.folder, site.other_folder, site.cluster.devices[0]
    np.save(outside / "a.npy", [1])  # Its folder's name starts with the name of ours.
    (inside / "sub").mkdir()
    (inside / "out").symlink_to(outside)
    (inside / "sub/file.npy").symlink_to("../../data2/a.npy")
    (inside / "dangling.npy").symlink_to(outside / "new.npy")
    paths = ["../data2/a.npy", "sub/../../data2/a.npy", "../data/a.npy", "../data2/absent.npy"]
    paths += [outside / "a.npy", "out/a.npy", "out/absent.npy", "sub/file.npy", "dangling.npy"]
    paths += ["out/../data2/a.npy"]
    patterns = ["../*/a.npy", outside / "*.npy", "out/*.npy", "*/a.npy", "sub/*", "**/../../*/*"]
    for path in paths + patterns:
        with pytest.raises(OSError, match=r"(leads outside|relative to) the worker's --data-dir"):
            tt.load(path, device=device, remote=True)
    for x in (tt.ones(3, device=device), tt.ones(3, device=site.cluster.sharded())):
        for path in paths:
            with pytest.raises(OSError, match=r"(leads outside|relative to) the worker's"):
                tt.save(x, path, remote=True)
    assert (os.listdir(outside), np.load(outside / "a.npy").tolist()) == (["a.npy"], [1])


def test_links_and_dots_that_stay_inside_are_followed(site):
    device = site.cluster.devices[0]
    (site.folder / "v2").mkdir()
    (site.folder / "latest").symlink_to(site.folder / "v2")
    (site.folder / "loop.npy").symlink_to("loop.npy")
    tt.save(tt.ones(1, device=device), "latest/a.npy", remote=True)
    for path in ("v2/a.npy", "./v2/../latest//a.npy", "latest/*.npy"):
        assert tt.load(path, device=device, remote=True).tolist() == [1]
    for path in ("loop.npy", "a\0.npy", "x" * 5000 + ".npy", "~/a.npy"):
        with pytest.raises(OSError, match=r"failed on|no file") as caught:
            tt.load(path, device=device, remote=True)
        assert str(site.folder) not in str(caught.value)


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path, monkeypatch):
    for name in ("data/sub", "outside"):
        (tmp_path / name).mkdir(parents=True)
    np.save(tmp_path / "outside/a.npy", [1])
    folder, realpath = DataDir(tmp_path / "data"), os.path.realpath

    def resolve_and_swap(path):
        real = realpath(path)
        (tmp_path / "data/sub").rmdir()
        (tmp_path / "data/sub").symlink_to("../outside")
        return real

    with monkeypatch.context() as patch, pytest.raises(NotADirectoryError):
        patch.setattr(os.path, "realpath", resolve_and_swap)
        folder.open("sub/a.npy")


def test_without_the_flag_nothing_is_served(device):
    for path in ("a.npy", "*.npy"):
        with pytest.raises(tt.RemoteError, match=r"^load failed on .* without --data-dir"):
            tt.load(path, device=device, remote=True)
    with pytest.raises(tt.RemoteError, match=r"^save failed on .* without --data-dir"):
        tt.save(tt.ones(1, device=device), "a.npy", remote=True)


def test_a_bad_data_dir_stops_the_worker(tmp_path):
    (tmp_path / "file").touch()
    for name, words in (("absent", "No such file"), ("file", "Not a directory")):
        with pytest.raises(StartupError, match=f"--data-dir .*{name}: {words}"):
            DataDir(tmp_path / name)


def test_threads_load_and_save_at_once(site, small_blocks):
    def round_trip(number):
        array = make(2000) + number
        np.savez_compressed(site.folder / f"{number}.npz", x=array)
        x = tt.load(f"{number}.npz", name="x", device=site.cluster.sharded(), remote=True)
        tt.save(x, f"{number}.npy", remote=True)
        assert_same(np.load(site.folder / f"{number}.npy"), array)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trip, range(4)))


def test_a_glob_with_more_paths_than_one_message_holds(site):
    deep = site.folder.joinpath(*["d" * 250] * 15)
    deep.mkdir(parents=True)
    for number in range(150):
        np.save(deep / f"{number}.npy", [number])
    x = tt.load("**/*.npy", device=site.cluster.devices[0], remote=True)
    assert x.tolist() == list(range(150))


def test_requests_that_break_the_rules_are_refused(site):
    device = site.cluster.devices[0]
    np.savez_compressed(site.folder / "a.npz", x=np.zeros(files.MAX_BLOCK_BYTES + 2, np.uint8))
    handle, x = Handle(device), tt.zeros(4, dtype=tt.uint8, device=device)
    number, four = handle.number, Layout.contiguous(dtypes.uint8, (4,))
    storage = x._data.storage.id
    for request in [
        files.SkipFile(number, "x", files.MAX_BLOCK_BYTES + 1),
        files.SkipFile(number, "x", -1),
        files.SkipFile(number, "y", 0),
        files.WriteFile(number, "", 0, storage, four),
        files.CommitFile(number),
        files.JoinFile(number, b"a.npy", b""),
        files.CreateFile(number, b"a.npy", -1, b""),
        files.ReadFile(number, "x", four._replace(strides=(1 << 30,)), storage, four),
    ]:
        handle.ask(files.OpenFile(number, b"a.npz", b"", 0), files.FileContents)
        with pytest.raises(tt.ProtocolError):
            handle.ask(request, m.Done)

    handle.ask(files.CreateFile(number, b"a.npy", 4, bytes(16)), m.Done)
    with pytest.raises(tt.ProtocolError):  # The failed read has spoiled it.
        handle.ask(files.WriteFile(number, "", 0, storage, four), m.Done)
    with pytest.raises(tt.ProtocolError, match="has no file"):
        handle.ask(files.CommitFile(number), m.Done)
    assert os.listdir(site.folder) == ["a.npz"]


def test_a_client_cannot_use_up_the_workers_descriptors(site):
    np.save(site.folder / "a.npy", [1])
    handles = [Handle(site.cluster.devices[0]) for _ in range(200)]
    with pytest.raises(OSError, match="too many loads and saves"):
        for handle in handles:
            handle.ask(files.OpenFile(handle.number, b"a.npy", b"", 0), files.FileContents)
    with site.workers[0].connect():
        assert tt.load("a.npy", remote=True).tolist() == [1]
    for handle in handles:
        handle.close()
