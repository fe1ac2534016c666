"""Published tensors on disk, across kills and restarts."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from teletensor_worker.backends.cpu.backend import NumpyBackend
from teletensor_worker.errors import StartupError
from teletensor_worker.executor.plan import Planner
from teletensor_worker.runtime.memory import Budget
from teletensor_worker.services.published import Catalog
from teletensor_worker.services.published.extents import STEP_BYTES
from tests.published.pauses import Killed, kill, pausing
from tests.published.photographs import files_of, moments
from tests.support.workers import TOKEN

HERE = Path(__file__).parent


@pytest.fixture
def state(tmp_path):
    return tmp_path / "new" / "state é"


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def catalog_of(folder):
    return Catalog(Planner(NumpyBackend()), Budget("the worker", 1 << 30), folder)


def test_a_restarted_worker_serves_every_name_and_view(workers, backend, state):
    worker = workers.start("--state-dir", state, backend=backend)
    names = ["../../up", "/etc/x", ".", "a\0b\n", "A", "a", "é", "e\u0301", "\U0001f600" * 1024]
    with worker.connect() as cluster:
        big = tt.arange(STEP_BYTES // 2 + 24, dtype=tt.int32).view(2, -1)
        small = tt.arange(24.0).view(4, 6)
        tensors = {
            "big": big,
            "transposed": big.T,
            "sampled": big.clone()[:, ::-3].T,
            "rows": big.clone()[::-1, 1:-3:2],
            "windows": small.clone().unfold(1, 3, 1),
            "diagonal": small.clone().diagonal(1),
            "repeated": small.clone()[:, 2:3].expand(4, 5),
            "imaginary": (small * 1j).imag,
            "unaligned": small.to(tt.int8)[1:, 1:],
            "scalar": small.bfloat16()[2, 3],
            "empty": small.clone()[3:3],
            "mask": small > 7,
        }
        expected = {key: x.numpy() for key, x in tensors.items()}
        cluster.publish("views", tensors)
        for name in names:
            cluster.publish(name, tt.tensor(0))
            cluster.publish(name, tt.tensor(names.index(name)), overwrite=True)
        cluster.publish("gone", small)
        cluster.unpublish("gone")
        listed = cluster.published()
        worker.kill()
    assert len(names_in(state)) == 2 + 2 * len(listed) and names_in(state.parent) == {state.name}

    with workers.start("--state-dir", state, backend=backend).connect() as cluster:
        assert cluster.published() == listed
        assert [cluster.get(name).item() for name in names] == list(range(len(names)))
        got = cluster.get("views")
        loaded = cluster.devices[0].memory().allocated
        for key, x in got.items():
            np.testing.assert_array_equal(x.numpy(), expected[key], strict=True)
        assert got["transposed"].stride() == tensors["transposed"].stride()
        assert cluster.get("views") and cluster.devices[0].memory().allocated == loaded
        assert loaded < 1.9 * expected["big"].nbytes  # Its transpose is not a second copy.
        cluster.publish("a", got["mask"], overwrite=True)
        assert cluster.published()["a"].version == 3
        del got, x
        for name in listed:
            cluster.unpublish(name)
        assert cluster.devices[0].memory().allocated == 0
    assert names_in(state) == {"format-1", "lock"}


def test_writing_takes_turns_with_others_and_only_what_is_in_view(workers, backend, state):
    worker = workers.start("--state-dir", state, backend=backend)
    with worker.connect() as other, worker.connect() as cluster:
        x = tt.ones(3, STEP_BYTES, dtype=tt.uint8)
        cluster.publish("few", {"column": x[:, 5], "wide": x[1, :2].expand(10**9, 2)})
        cluster.publish("run", x[1, 32:132])
        sizes = [files_of(state, name, "data")[0].stat().st_size for name in ("few", "run")]
        assert sizes == [5, 100]

        def meanwhile():
            x.zero_()
            assert list(other.published()) == ["few", "run"]
            return files_of(state, "all", "data")[0].stat().st_size

        with pausing(cluster, 3, meanwhile) as written:
            cluster.publish("all", x)
        assert written == [2 * STEP_BYTES]
        assert files_of(state, "all", "data")[0].read_bytes() == b"\1" * x.nbytes

        with pytest.raises(Killed), pausing(cluster, 3, lambda: kill(cluster)):
            cluster.publish("cut short", x)
        assert "cut short" not in other.published() and not files_of(state, "cut short")


def test_a_kill_at_any_moment_leaves_the_old_version_or_the_new(fleet):
    names, merged = moments(
        fleet,
        lambda cluster, name: cluster.publish(name, tt.ones(3)),
        lambda cluster, name: cluster.publish(name, tt.full((5,), 2.0), overwrite=True),
        lambda cluster, name: cluster.unpublish(name),
    )
    cluster = fleet.connect(merged)
    listed = cluster.published()
    for own, new in zip(names, [[2] * 5, None], strict=True):
        found = [cluster.get(name).tolist() if name in listed else None for name in own]
        assert [value for value, _ in itertools.groupby(found)] == [[1] * 3, new]
    assert len(merged.files()) == 2 + 2 * len(listed)


def test_a_worker_that_restarts_in_mid_commit_agrees_with_the_other(fleet):
    worker, _ = fleet.start(2)
    for name, count in [("half", 7), ("full", 8)]:  # After one commit, and after both.
        cluster = fleet.connect()
        cluster.publish(name, tt.ones(2, device=cluster.sharded()))
        with pytest.raises(Killed), pausing(cluster, count, lambda c=cluster: kill(c)):
            cluster.publish(name, tt.zeros(2, device=cluster.sharded()), overwrite=True)
    assert len(list(worker.folder.glob("*.committed"))) == 2
    worker.restart()
    cluster = fleet.connect()
    assert [cluster.get(name).tolist() for name in ("half", "full")] == [[1, 1], [0, 0]]
    assert len(worker.files()) == 6


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_damage_and_a_smaller_limit_are_reported_and_the_rest_is_served(workers, backend, state):
    damages = {
        "flipped": ("data", flip, "checksum is wrong"),
        "short": ("data", lambda path: path.write_bytes(b"x"), "has 1 bytes, not 400"),
        "deleted": ("data", Path.unlink, "No such file"),
        "record": ("settled", flip, "checksum is wrong"),
        "no record": ("settled", lambda path: path.write_bytes(b""), "damaged"),
    }
    worker = workers.start("--state-dir", state, backend=backend)
    with worker.connect() as cluster:
        for name, size in {
            "one": 200,
            "two": 200,
            "huge": 300,
            **dict.fromkeys(damages, 100),
        }.items():
            cluster.publish(name, tt.ones(size))
    worker.kill()
    for name, (suffix, damage, _) in damages.items():
        damage(*files_of(state, name, suffix))
    (state / "notes.txt").write_text("not the worker's")
    before = names_in(state)

    worker = workers.start("--state-dir", state, "--memory-limit", 1000, backend=backend)
    with worker.connect() as cluster:
        for name, (_, _, words) in damages.items():
            with pytest.raises(OSError, match=words) as failure:
                cluster.get(name)
            assert isinstance(failure.value, tt.RemoteError)
            assert files_of(state, name)[0].name[:65] in str(failure.value)
            assert files_of(state, name)[0].name[:65] in worker.log()
        assert cluster.devices[0].memory().allocated == 0

        one = cluster.get("one")
        for name in ("two", "huge"):
            with pytest.raises(tt.OutOfMemoryError, match=r"get failed on .* of the 1000 allowed"):
                cluster.get(name)
        assert one.sum().item() == 200
        del one
        assert [cluster.get(name).sum().item() for name in ("two", "one")] == [200, 200]
        assert names_in(state) == before

        cluster.publish("record", tt.ones(1), overwrite=True)
        assert cluster.get("record").item() == 1 and len(files_of(state, "record")) == 2
        for name in [*damages, "one", "two", "huge"]:
            cluster.unpublish(name)
    assert names_in(state) == {"format-1", "lock", "notes.txt"}


def test_a_write_that_fails_on_one_worker_leaves_the_old_version(fleet):
    _, worker = fleet.start(2)
    cluster = fleet.connect()
    cluster.publish("a", tt.ones(2, device=cluster.sharded()))
    before = worker.files()
    worker.limit_files(2000)
    for size, key in [(10_000, "the data is too large"), (2, "the record is" + "." * 3000)]:
        with pytest.raises(OSError, match=r"publish failed on .*cannot write .*too large"):
            cluster.publish("a", {key: tt.zeros(size, device=cluster.sharded())}, overwrite=True)
        assert [device.memory().allocated for device in cluster.devices] == [4, 4]
        assert cluster.get("a").tolist() == [1, 1] and worker.files() == before


def test_a_full_disk_is_reported_and_can_be_emptied(workers, state):
    state.mkdir(parents=True)
    script = 'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"'
    in_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(state)]
    if not shutil.which("unshare") or subprocess.run([*in_small_disk, "true"]).returncode:
        pytest.skip("needs a mount namespace of its own")
    daemon = [sys.executable, "-m", "teletensor_worker"]
    launcher = [
        "-c",
        f"import os, sys; os.execvp('unshare', {in_small_disk + daemon} + sys.argv[1:])",
    ]
    with workers.start(
        "--state-dir", state, launcher=launcher, env=os.environ
    ).connect() as cluster:
        page = os.sysconf("SC_PAGE_SIZE")
        x = tt.ones((64 << 10) - 2 * page, dtype=tt.uint8)  # All but the lock and the record.
        cluster.publish("a", x)
        with pytest.raises(OSError, match="No space left"):
            cluster.publish("b", x)
        cluster.unpublish("a")
        cluster.publish("b", x)
        assert list(cluster.published()) == ["b"]
        cluster.unpublish("b")
        for name in ("empty", "long " * 200):  # Neither has any data to give up.
            cluster.publish(name, x[:0])
        cluster.publish("rest", x[: -2 * page])
        with pytest.raises(OSError, match="No space left"):
            cluster.publish("more", x[:0])
        for name in ("empty", "long " * 200):
            cluster.unpublish(name)
            cluster.publish(f"after {name[:5]}", x[:0])
        assert list(cluster.published()) == ["after empty", "after long ", "rest"]


def test_a_state_dir_that_cannot_be_used_stops_the_start(workers, state, tmp_path):
    first = catalog_of(state)  # It holds the lock for as long as it lives.
    command = [sys.executable, "-m", "teletensor_worker", "--bind", "127.0.0.1:0"]
    (tmp_path / "link").symlink_to(state)
    arguments = ["--backend", "numpy", "--token-file", workers.token_file]
    second = subprocess.run(
        [*command, *arguments, "--state-dir", tmp_path / "link"], capture_output=True, text=True
    )
    assert second.returncode == 1 and second.stderr.endswith("each needs its own\n")
    assert first.summary() == {}

    with pytest.raises(StartupError, match="cannot use --state-dir"):
        catalog_of(workers.token_file)

    newer = tmp_path / "newer"
    newer.mkdir()
    theirs = {"format-1", "format-3", f"{'0' * 32}.{'0' * 32}.data"}
    for name in theirs:
        (newer / name).touch()
    with pytest.raises(StartupError, match=r"is in format 3.*upgrade"):
        catalog_of(newer)
    assert names_in(newer) == theirs


def test_a_load_that_its_client_gave_up_is_freed(fleet, monkeypatch):
    (worker,) = fleet.start(1)
    with fleet.connect() as cluster:
        cluster.publish("a", tt.ones(STEP_BYTES + 1, dtype=tt.uint8))
    worker.kill()
    budget = Budget("the worker", 1 << 30)
    catalog = Catalog(Planner(NumpyBackend()), budget, worker.folder)
    assert (catalog.summary(), budget.used) == ({"a": STEP_BYTES + 1}, 0)
    (commitment,) = catalog.look_up("a").states[0].commitments
    assert not catalog.loader.step(catalog.find("a", commitment.version.id).snapshot)
    catalog.tidy()
    assert budget.used == STEP_BYTES + 1
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    catalog.tidy()
    assert budget.used == 0


def test_the_sample_of_format_1_still_opens(workers, backend, tmp_path):
    """Never write the sample again: it stands for what users have on their disks."""
    shutil.copytree(HERE / "format-1", tmp_path / "sample")
    folders = sorted((tmp_path / "sample").iterdir())
    addresses = [workers.start("--state-dir", each, backend=backend).address for each in folders]
    with tt.connect(*addresses, token=TOKEN) as cluster:
        versions = {name: record.version for name, record in cluster.published().items()}
        assert versions == {"moved": 2, "model/é": 1, "unsettled": 2}
        assert cluster.get("moved").tolist() == [3, 4]
        assert cluster.get("unsettled").tolist() == [2, 2]
        model = cluster.get("model/é")
        table = np.arange(12, dtype=np.float32).reshape(4, 3)
        assert {key: (x.dtype, x.sharded_dim, x.tolist()) for key, x in model.items()} == {
            "rows": (tt.float32, 0, table.tolist()),
            "columns": (tt.float32, 1, table.T.tolist()),
            "repeated": (tt.int16, None, [[1, 1], [5, 5]]),
            "scalar": (tt.bfloat16, None, 1.5),
            "empty": (tt.complex64, None, []),
        }
