"""Fuzzes files and published tensors, whose requests get far only in the right order."""

import contextlib
import os

from teletensor_protocol import dtypes
from teletensor_protocol import messages as m
from teletensor_protocol.formats import common, draft
from teletensor_protocol.layout import Layout
from teletensor_protocol.messages import files
from teletensor_protocol.messages import published as p
from tests.fuzz import calls
from tests.fuzz.episodes import Vandal, episode
from tests.fuzz.values import garbled

NAMES = ["a", "b"]


def fuzz_data(seed):
    return episode(DataVandal, seed)


class DataVandal(Vandal):
    def act(self):
        rng = self.rng
        if rng.random() < 0.2:
            rng.choice([self.any_request, self.misbehave])()
            return
        dtype = rng.choice([dtypes.bool_, dtypes.int16, dtypes.float32, dtypes.complex64])
        layout = self.view(dtype, tuple(rng.choices(calls.SIZES, k=rng.randrange(4))))
        story = rng.choice([self.save_and_load, self.publish_and_get])
        for request in story(self.storage(dtype, 3), layout):
            for _ in range(rng.choices([1, 0, 2], [90, 5, 5])[0]):
                self.request(request, harm=0.15)
        self.garbage.append(self.storages.pop((dtype, 3), 0))

    def save_and_load(self, storage, layout):
        rng = self.rng
        suffix, handle = rng.choice(common.SUFFIXES), rng.randrange(3)
        path = (rng.choice([*NAMES * 4, "../secret"]) + suffix).encode()
        name = "" if suffix == common.NPY else "x"
        yield files.CreateFile(handle, path, 0, rng.choice([b"", rng.randbytes(16)]))
        for member, offset, content in draft.plan(suffix, {name: layout}, None):
            if isinstance(content, bytes):
                yield files.WriteFileHeader(handle, member, offset, content)
            else:
                yield files.WriteFile(handle, member, offset, storage, layout)
        if rng.random() < 0.5:
            yield files.CommitFile(handle)
        else:
            yield from [files.CommitFile(handle, 60.0)] * 2
        if rng.random() < 0.3:
            self.damage_file(self.rig.folder / "data" / os.path.basename(path.decode()))
        yield files.FindFiles(b"**/*" + suffix.encode(), b"")
        yield files.OpenFile(handle, path, b"", 0)
        yield files.SkipFile(handle, name, 0)
        whole = Layout.contiguous(layout.dtype, layout.shape)
        yield files.ReadFile(handle, name, whole, storage, layout)
        yield files.CloseFile(handle)

    def damage_file(self, path):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_size < 1 << 20:  # A damaged offset makes a huge hole.
                path.write_bytes(garbled(path.read_bytes(), self.rng))

    def publish_and_get(self, storage, layout):
        rng = self.rng
        name, id, borrowed = rng.choice(NAMES), rng.randbytes(p.ID_BYTES), next(self.client.ids)
        number = self.rig.counts["messages"]
        version = p.Version(number, id, (bytes(p.WORKER_ID_BYTES),), 1, sweeps=True)
        contents = p.Contents((p.Item(None, layout, False, None, (0,)),), ("here",))
        yield p.StageVersion(name, id, (p.Part(storage, layout),))
        yield p.ClaimName(name, id, number)
        yield p.CommitVersion(name, version, 0, contents)
        yield p.SettleVersion(name, id)
        yield p.HoldName(name, hold := rng.randbytes(p.ID_BYTES))
        yield m.Resize(storage, 9999)
        if rng.random() < 0.5:
            yield p.DropVersion(name, id)
        yield p.DescribeVersion(name, id)
        yield p.BorrowVersion(name, id, (borrowed,))
        yield rng.choice([m.Read(borrowed, layout), m.Resize(borrowed, 9999)])
        yield p.WithdrawVersion(name, hold)
        self.garbage.append(borrowed)
