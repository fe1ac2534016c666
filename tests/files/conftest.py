"""Four workers serve all of these tests: three share a folder, and one has a disk of its own."""

import contextlib
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import teletensor as tt
from teletensor._files import local, pipeline, progress, remote_load, remote_save
from teletensor._sharded.joining import sharded
from teletensor_protocol.formats.common import LIBRARIES
from tests.support.leaks import leaving_nothing
from tests.support.workers import TOKEN, Workers, eventually


class Group(NamedTuple):
    """Some of a cluster's workers."""

    devices: list

    def sharded(self, dim=0, sizes=None):
        return sharded(tuple(self.devices), dim, sizes)


class Site(NamedTuple):
    workers: list
    everyone: tt.Cluster
    cluster: Group  # The three that share `folder`.
    apart: Group  # The first of those, and the one that has `other_folder`.
    folder: Path
    other_folder: Path

    def open_files(self):
        """What the workers and this process hold open in the folders, named or not."""
        links = []
        for pid in (os.getpid(), *(worker.process.pid for worker in self.workers)):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    links.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
        folders = (str(self.folder), str(self.other_folder))
        return [link for link in links if link.startswith(folders)]


class Disk(NamedTuple):
    """The shared folder, as this process reaches it or as the workers do."""

    folder: Path
    cluster: Group
    remote: bool

    def __truediv__(self, name):
        return self.folder / name

    def path(self, name):
        return name if self.remote else self.folder / name

    def load(self, names, **options):
        path = [self.path(n) for n in names] if isinstance(names, list) else self.path(names)
        options.setdefault("device", self.cluster.devices[0])
        return tt.load(path, remote=self.remote, **options)

    def save(self, value, name):
        tt.save(value, self.path(name), remote=self.remote)

    def tensor(self, data, device=None):
        return tt.tensor(data, device=device or self.cluster.devices[0])

    def names(self):
        return sorted(os.listdir(self.folder))


@pytest.fixture(scope="package")
def running_site(backend, tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    folder, other_folder = root / "data", root / "data2"
    folder.mkdir()
    other_folder.mkdir()
    with Workers(root) as workers:
        folders = (folder, folder, folder, other_folder)
        formats = [each.name for each in LIBRARIES.values() if find_spec(each.module)]
        flags = ["--data-formats", ",".join(formats)]
        started = [workers.start("--data-dir", each, *flags, backend=backend) for each in folders]
        with tt.connect(*(worker.address for worker in started), token=TOKEN) as everyone:
            a, b, c, d = everyone.devices
            yield Site(started, everyone, Group([a, b, c]), Group([a, d]), folder, other_folder)


@pytest.fixture
def site(running_site):
    """With empty folders. The test must leave no tensor, failure, open file or draft behind."""
    site = running_site
    for path in (*site.folder.iterdir(), *site.other_folder.iterdir()):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with leaving_nothing(site.everyone):
        yield site
    eventually(lambda: not site.open_files())
    eventually(lambda: not any(psutil.Process(w.process.pid).children() for w in site.workers))
    assert not list(site.folder.parent.rglob("*.tmp"))


@pytest.fixture(params=["local", "remote"])
def disk(request, site):
    return Disk(site.folder, site.cluster, request.param == "remote")


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a few kilobytes take many blocks."""
    for module in (pipeline, local, remote_load, remote_save):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(local, "_LOAD_BYTES", 1000)
    monkeypatch.setattr(local, "_UNDER_WAY_BYTES", 2000)


@pytest.fixture
def midway(monkeypatch, small_blocks):
    """Takes a function, and calls it once when the next transfer has moved its first elements."""
    actions, advance = [], progress.Progress.advance

    def act_and_advance(self, nbytes):
        if nbytes and actions:
            actions.pop()()
        advance(self, nbytes)

    monkeypatch.setattr(progress.Progress, "advance", act_and_advance)
    yield actions.append
    assert not actions
