"""One worker's parts of a version: in memory, on disk, or both."""

from collections.abc import Sequence
from typing import Self

from teletensor_worker.services.published import changelog, extents
from teletensor_worker.services.published.changelog import ENTRY_BYTES, Change
from teletensor_worker.services.published.disk import Files
from teletensor_worker.services.published.extents import Steps
from teletensor_worker.services.published.records import History, Index
from teletensor_worker.services.published.revisions import Heap, Revision, is_packed, with_length

# A version is written whole once its files would be this much larger than its parts. That bounds
# the folder and the restart, and has each byte of a change written about seven times on average.
_FOLDED_SHARE = 1 / 6


class Snapshot:
    def __init__(
        self,
        parts: Sequence[Revision],
        files: Files | None = None,
        index: Index | None = None,
        history: History | None = None,
    ) -> None:
        """Takes over one hold of each part and of the files."""
        self.parts = parts
        self.files = files
        self.index = index  # Set once it is safely on disk.
        self.history = history
        self._steps: Steps[None] | None = None
        self._own_entry: range | None = None  # In the log, until it is committed.

    @property
    def nbytes(self) -> int:
        if not self.parts and self.index:
            return sum(self._sizes(self.index))
        return sum(block.nbytes for block in {part.memory for part in self.parts})

    @property
    def count(self) -> int:
        return len(self.index.parts if self.index else self.parts)

    @property
    def is_stored(self) -> bool:
        return self.files is None or self.index is not None

    @property
    def is_lent(self) -> bool:
        """Whether anything else keeps one of its parts in memory."""
        own = [part.memory for part in self.parts]
        return any(
            part.is_shared or part.memory.holders > own.count(part.memory) for part in self.parts
        )

    def alias(self) -> "Snapshot | None":
        """Another holder of its parts, if it is in memory."""
        if self.count and not self.parts:
            return None
        return Snapshot([part.hold() for part in self.parts])

    def writing(self, heap: Heap, files: Files) -> Self:
        """Has `store` write it whole."""
        self.files, self._steps = files, self._write(heap, files)
        return self

    def logging(self, heap: Heap, base: "Snapshot", entry: Sequence[Change]) -> Self | None:
        """Has `store` write only how it differs from `base`, unless it is time to fold the log."""
        files, index = base.files, base.index
        if not (files and index and files.is_intact):
            return None
        longest = tuple(part.layout.shape[0] for part in base.parts)
        history = base.history or History(files.id, -1, 0, 0, longest)
        nbytes = changelog.entry_bytes(history.last, entry) if entry else 0
        weight = index.nbytes + files.log_end + nbytes + ENTRY_BYTES * (history.entries + 1)
        if entry and weight > (1 + _FOLDED_SHARE) * sum(part.layout.nbytes for part in self.parts):
            return None
        self.files = files.hold()
        self._steps = self._log(heap, files, index, history, entry)
        return self

    def store(self) -> bool:
        """Writes some more. Returns whether all of it is safely on disk."""
        if not self.is_stored:
            self._step()
        return self.is_stored

    def keep(self) -> None:
        """A record now leads to what it has stored."""
        self._own_entry = None

    def load(self, heap: Heap) -> bool:
        """Reads some more. Returns whether all of it is in memory. If it raises, none is."""
        if self.files and self.index and not self.parts:
            self._steps = self._steps or self._read(heap, self.files, self.index)
            self._step()
        return self._steps is None

    @property
    def is_loading(self) -> bool:
        return self._steps is not None

    def unload(self) -> None:
        if self._steps:
            self._steps.close()
        parts, self.parts, self._steps = self.parts, (), None
        for part in parts:
            part.drop()

    def destroy(self) -> None:
        self.unload()
        if files := self.files:
            self.files = None
            if self._own_entry:
                files.give_back(self._own_entry)
            files.drop()

    def _step(self) -> None:
        steps, self._steps = self._steps, None
        if steps and next(steps, steps) is not steps:
            self._steps = steps

    def _write(self, heap: Heap, files: Files) -> Steps[None]:
        self.index = yield from extents.write(heap, files.data, self.parts)

    def _log(
        self, heap: Heap, files: Files, index: Index, history: History, entry: Sequence[Change]
    ) -> Steps[None]:
        if entry:
            self._own_entry = place = files.reserve(changelog.entry_bytes(history.last, entry))
            yield from changelog.write(heap, files.log, place.start, history.last, entry)
            lengths = (part.layout.shape[0] for part in self.parts)
            longest = tuple(map(max, history.longest, lengths))
            history = History(files.id, place.start, place.stop, history.entries + 1, longest)
        self.index, self.history = index, history

    def _read(self, heap: Heap, files: Files, index: Index) -> Steps[None]:
        parts = yield from extents.read(heap, files.data, index, self._sizes(index))
        try:
            if self.history:
                yield from changelog.replay(heap, files.log, self.history.last, parts)
        except BaseException:
            for part in parts:
                part.drop()
            raise
        self.parts = parts
        for part in parts if self.history else ():
            part.fit()

    def _sizes(self, index: Index) -> list[int]:
        """Of the extents' blocks, with room for what the log adds."""
        sizes = [extent.nbytes for extent in index.extents]
        longest = self.history.longest if self.history else ()
        for (at, stored), length in zip(index.parts, longest, strict=False):
            if is_packed(stored.layout):
                sizes[at] = max(sizes[at], with_length(stored.layout, length).nbytes)
        return sizes
