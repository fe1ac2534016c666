"""CPU workers with state dirs, which come back at the same address."""

import contextlib
from pathlib import Path

import psutil

import teletensor as tt
from tests.support.workers import Workers

TIMEOUT = 0.4

_PHOTOGRAPHED = Path(__file__).with_name("photographed_worker.py")


class Member:
    def __init__(self, workers, folder, album):
        self._workers, self._album, self.lives = workers, album, []
        self.folder, self.address = folder, "127.0.0.1:0"
        self.start()

    def start(self):
        arguments, options = ["--insecure"], {"bind": self.address, "token": False}
        if self._album:
            options["launcher"] = [_PHOTOGRAPHED, self.folder, self._album]
        else:
            arguments += ["--state-dir", self.folder]
        self.lives.append(self._workers.start(*arguments, **options))
        self.address = self.lives[-1].address

    def kill(self):
        self.lives[-1].kill()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self.lives[-1].freeze()

    def thaw(self):
        self.lives[-1].thaw()

    def limit_files(self, nbytes=psutil.RLIM_INFINITY):
        """No file may then grow past so many bytes."""
        process = psutil.Process(self.lives[-1].process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (nbytes, psutil.RLIM_INFINITY))

    def files(self):
        return {path.name: path.stat().st_size for path in self.folder.iterdir()}


class Fleet(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.members = folder, []
        self.album = folder / "album"
        self._workers = self.enter_context(Workers(folder))

    def start(self, count, *, photographed=False):
        for _ in range(count):
            folder = self.folder / f"worker{len(self.members)}"
            self.members.append(Member(self._workers, folder, photographed and self.album))
        return self.members[-count:]

    def connect(self, *members, timeout=10, **options):
        addresses = [each.address for each in members or self.members]
        return self.enter_context(tt.connect(*addresses, insecure=True, timeout=timeout, **options))
