"""Lists and globs of part files."""

import numpy as np
import pytest
import safetensors.numpy

from tests.support.arrays import Maker, assert_same

make = Maker(np.int32)


def test_parts_join_in_natural_order_onto_any_cut(disk, small_blocks):
    parts = {1: make(70, 4), 2: make(0, 4), 9: make(1, 4), 10: make(130, 4), 100: make(5, 4)}
    for number, array in parts.items():
        np.save(disk / f"part{number}.npy", array)
    np.save(disk / "part10.npy", np.asarray(parts[10], ">i4", order="F"))
    for stray in ("part3.json", ".part4.npy"):
        (disk / stray).write_text("not a part")
    whole, cluster = np.concatenate(list(parts.values())), disk.cluster
    for device in (cluster.devices[2], cluster.sharded(0), cluster.sharded(1)):
        assert_same(disk.load("*part*", device=device), whole)
    assert_same(disk.load(["part10*.npy", "part[12].npy", "part9.npy"]), whole)


def test_wildcards_in_folders(disk):
    for number, folder in enumerate(["[x]/day2", "[x]/day2/late", "[x]/day10", "x/day1"]):
        (disk / folder).mkdir(parents=True)
        np.save(disk / folder / "a.npy", [number])
    (disk / "[x]/day10/loop").symlink_to("..")
    assert disk.load("[[]x]/*/a.npy").tolist() == disk.load("[x]/day*/a.npy").tolist() == [0, 2]
    assert disk.load("[x]/**/*.npy").tolist() == disk.load("[x]/**").tolist() == [0, 1, 2]


def test_parts_that_hold_several_tensors(disk):
    one, two = ({"x": make(rows, 2), "y": make(rows + 1)} for rows in (3, 4))
    np.savez_compressed(disk / "p1.npz", **one)
    safetensors.numpy.save_file(two, disk / "p2.safetensors")
    loaded = disk.load("p*", device=disk.cluster.sharded())
    for name in ("x", "y"):
        assert_same(loaded[name], np.concatenate([one[name], two[name]]))
    assert_same(disk.load(["p1.npz", "p1.npz"], name="y"), np.tile(one["y"], 2))


def test_parts_that_disagree(disk):
    np.save(disk / "p1.npy", make(2, 3))
    for other, words in [
        (make(2, 4), r"p2\.npy: its int32 \(2, 4\) .* int32 \(2, 3\) of .*p1\.npy"),
        (make(2, 3, dtype=np.int64), r"p2\.npy: its int64"),
        (make(), r"p2\.npy: .*rank 0"),
    ]:
        np.save(disk / "p2.npy", other)
        with pytest.raises(ValueError, match=words):
            disk.load("p?.npy")
    np.savez(disk / "q1.npz", x=make(1))
    np.savez(disk / "q2.npz", x=make(1), y=make(1))
    for names in ("q?.npz", ["p1.npy", "q1.npz"]):
        with pytest.raises(ValueError, match="must hold the same tensors"):
            disk.load(names)
    assert disk.load("q?.npz", name="x").shape == (2,)


def test_one_part_is_open_at_a_time(disk, site, midway):
    for number in range(30):
        np.save(disk / f"{number}.npy", np.full(50, number))
    counts = []
    midway(lambda: counts.append(len(site.open_files())))
    assert disk.load("*.npy")[::50].tolist() == list(range(30))
    assert counts[0] <= 2  # The file, or the folder on the way to it.


def test_a_part_that_is_replaced_before_its_turn_is_noticed(disk, midway):
    for name in ("p1.npy", "p2.npy", "new.npy"):
        np.save(disk / name, make(4000))
    midway(lambda: (disk / "new.npy").replace(disk / "p2.npy"))
    with pytest.raises(OSError, match="changed while it was being loaded"):
        disk.load("p?.npy")
