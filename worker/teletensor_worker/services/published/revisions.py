"""One part of a table in several versions, which share one buffer.

The buffer holds one revision at a time, the root of a tree. Every other is a patch away from its
parent. To use one, its path's patches are swapped with the rows that they replace, which makes it
the root. So a change costs its own size, whoever still holds the version before, and each version
is still one run of memory to the ops that read it.

Rows are swapped only while nothing else holds the block. Otherwise the tree moves to a copy.
All clients share a tree, so none may run while it changes.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from teletensor_protocol import dtypes
from teletensor_protocol.blocks import runs
from teletensor_protocol.layout import Layout
from teletensor_worker.backends.aside import undivided
from teletensor_worker.backends.base import Array, Backend
from teletensor_worker.errors import NoRoomError
from teletensor_worker.runtime.memory import Allocator, Block
from teletensor_worker.services.published.keys import KeyIndex

_SPARE = 0.04  # Room to grow, as a share of the rows. Twice as much is given back.
_FAR_SHARE = 0.25  # Patches that add up to so much of a part are worse than a copy of it.
_FAR_STEPS = 32  # And so are more of them than this, between two versions that are both in use.
_NODE_BYTES = 1024  # About what Python needs for each patch.
_SWAPPED_BYTES = 8 << 20  # At once.
_WORDS = (dtypes.uint64, dtypes.uint32, dtypes.uint16, dtypes.uint8)


class Heap(NamedTuple):
    """Where published data lives. Its allocator charges no client."""

    backend: Backend
    allocator: Allocator

    def array(self, block: Block, layout: Layout) -> Array:
        return self.backend.viewer(layout)(block.buffer)

    def rows(self, block: Block, count: int, row_bytes: int) -> Array:
        """The first `count` rows as integers, which every backend can copy whatever they are."""
        word = next(each for each in _WORDS if row_bytes % each.itemsize == 0)
        return self.array(block, Layout.contiguous(word, (count, row_bytes // word.itemsize)))

    def copy(self, array: Array, nbytes: int) -> Block:
        """A block of `nbytes` that starts with the array's elements."""
        block = self.allocator.new_block(nbytes)
        try:
            self.array(block, Layout.contiguous(array.dtype, array.shape))[...] = array
        except MemoryError:
            block.drop()
            raise
        return block


class Patch(NamedTuple):
    positions: npt.NDArray[np.int64]  # Rising.
    added: range
    rows: Block  # For the positions, and then for the rows that are added.

    @property
    def weight(self) -> int:
        return self.rows.nbytes + self.positions.nbytes + _NODE_BYTES


def row_bytes(layout: Layout) -> int:
    return math.prod(layout.shape[1:]) * layout.dtype.itemsize


def with_length(layout: Layout, length: int) -> Layout:
    return Layout.contiguous(layout.dtype, (length, *layout.shape[1:]))


def is_packed(layout: Layout) -> bool:
    """Whether its rows lie end to end from the start of its block."""
    return layout.offset == 0 and layout.is_contiguous()


@dataclass(eq=False)
class _Node:
    revision: Revision | None = None  # None once nobody holds it.
    parent: _Node | None = None
    patch: Patch | None = None  # Turns the parent's rows into these.
    children: list[_Node] = field(default_factory=list)


class _Tree:
    def __init__(self, heap: Heap, block: Block, row_bytes: int) -> None:
        self.heap, self.block, self.row_bytes = heap, block, row_bytes
        self.root = _Node()
        self.weight = 0  # Of all the patches.

    def is_far(self, weight: int) -> bool:
        return weight > _FAR_SHARE * self.block.nbytes

    def resize(self, needs: int) -> None:
        """With room to spare, if the limit allows that."""
        try:
            self.heap.allocator.resize_block(self.block, _roomy(needs))
        except NoRoomError:
            self.heap.allocator.resize_block(self.block, needs)

    @undivided()
    def show(self, node: _Node) -> bool:
        """Makes the node the root. Returns whether it was far away."""
        path, weight = [], 0
        while node.parent and node.patch:
            path.append(node)
            weight += node.patch.weight
            node = node.parent
        if self.block.holders > 1:
            whole = self.heap.rows(self.block, 1, self.block.nbytes)
            shared, self.block = self.block, self.heap.copy(whole, self.block.nbytes)
            shared.drop()
        for each in reversed(path):
            self._descend(each)
        return len(path) > _FAR_STEPS or self.is_far(weight)

    @undivided()
    def prune(self, node: _Node) -> None:
        """Frees what only this node's revision needed."""
        node.revision = None
        while node.parent and node.patch and not (node.revision or node.children):
            node.parent.children.remove(node)
            self._discard(node.patch)
            node = node.parent
        with contextlib.suppress(MemoryError):  # The next use of the child tries again.
            while not self.root.revision and len(self.root.children) == 1 == self.block.holders:
                self._descend(self.root.children[0])
        if not (self.root.revision or self.root.children):
            self.block.drop()

    def _descend(self, child: _Node) -> None:
        root, patch = self.root, child.patch
        assert patch is not None
        is_needed = bool(root.revision) or len(root.children) > 1
        self._apply(patch, keep=is_needed)
        root.children.remove(child)
        self.root, child.parent, child.patch = child, None, None
        if is_needed:
            root.parent, root.patch = child, patch
            child.children.append(root)
        else:
            self._discard(patch)

    def _apply(self, patch: Patch, *, keep: bool) -> None:
        """With `keep`, the patch is left with the rows that it has replaced."""
        if not patch.rows.nbytes:
            return
        heap, size, replaced = self.heap, self.row_bytes, len(patch.positions)
        table = heap.rows(self.block, self.block.nbytes // size, size)
        rows = heap.rows(patch.rows, replaced + len(patch.added), size)
        step = max(1, _SWAPPED_BYTES // size)
        # Whatever can fail comes first.
        positions = heap.backend.xp.asarray(patch.positions)
        spare = heap.backend.xp.empty_like(rows[: step * keep])
        for run in runs(replaced, step):
            at, own = positions[run], rows[run]
            before = table.take(at, axis=0, out=spare[: len(at)]) if keep else None
            table[at] = own
            if keep:
                own[...] = before
        for run in runs(len(patch.added), step):
            own, place = rows[replaced:][run], table[patch.added.start :][run]
            if keep:
                spare[: len(own)] = place
            place[...] = own
            if keep:
                own[...] = spare[: len(own)]

    def _discard(self, patch: Patch) -> None:
        self.weight -= patch.weight
        patch.rows.drop()


def _roomy(nbytes: int) -> int:
    return nbytes + int(nbytes * _SPARE)


class Revision:
    """A part as one version has it. Snapshots and borrowed storages hold it."""

    def __init__(self, tree: _Tree, node: _Node, layout: Layout, age: int) -> None:
        self.layout = layout
        self.holders = 1
        self.keys: KeyIndex | None = None  # Once it has served as a key column.
        self._tree, self._node, node.revision = tree, node, self
        self._age = age  # How many changes have led to it.

    @classmethod
    def of(cls, heap: Heap, block: Block, layout: Layout) -> Self:
        """Takes over one hold of the block."""
        tree = _Tree(heap, block, row_bytes(layout))
        return cls(tree, tree.root, layout, 0)

    @property
    def memory(self) -> Block:
        """For its size and its identity. Its bytes may be another revision's."""
        return self._tree.block

    @property
    def origin(self) -> tuple[Block, Revision | None]:
        """Equal for revisions that are views of the same bytes."""
        return self.memory, None if self._is_whole else self

    @property
    def is_shared(self) -> bool:
        return self.holders > 1 or not self._is_whole

    @property
    def _is_whole(self) -> bool:
        """Whether it is all that its tree has."""
        return self._tree.root is self._node and not self._node.children

    def hold(self) -> Self:
        self.holders += 1
        return self

    def drop(self, *, fits: bool = True) -> None:
        """With `fits`, a revision that is left alone gives back the room that it does not need."""
        self.holders -= 1
        if not self.holders:
            self._tree.prune(self._node)
            if fits and (left := self._tree.root.revision):
                left.fit()

    def block(self) -> Block:
        """Its bytes, until another revision is asked for, or for as long as the block is held."""
        tree = self._tree
        if tree.root is not self._node:
            shown = tree.root.revision
            if tree.show(self._node) and shown and shown._age > self._age:
                with contextlib.suppress(NoRoomError):
                    self._leave()
        return self._tree.block

    def array(self) -> Array:
        block = self.block()
        return self._tree.heap.array(block, self.layout)

    def edited(self, length: int, positions: npt.NDArray[np.int64], rows: Block) -> Revision:
        """A new revision, which takes over `rows` unless this raises. See `Patch`."""
        patch = Patch(positions, range(self.layout.shape[0], length), rows)
        tree, layout = self._tree, with_length(self.layout, length)
        can_share = is_packed(self.layout) and tree.block.holders == 1
        if not can_share or tree.is_far(tree.weight):
            try:
                return self._edited_copy(layout, patch)
            except NoRoomError:
                if not can_share:
                    raise
        return self._child(layout, patch)

    def fit(self) -> None:
        """Gives back the room of deleted rows, unless another revision may need it."""
        tree, needs = self._tree, self.layout.nbytes
        is_alone = self._is_whole and tree.block.holders == 1
        if is_alone and is_packed(self.layout) and tree.block.nbytes > needs * (1 + 2 * _SPARE):
            with contextlib.suppress(NoRoomError):
                tree.resize(needs)

    def _child(self, layout: Layout, patch: Patch) -> Revision:
        tree = self._tree
        if layout.nbytes > tree.block.nbytes:
            tree.resize(layout.nbytes)
        node = _Node(parent=self._node, patch=patch)
        self._node.children.append(node)
        tree.weight += patch.weight
        return Revision(tree, node, layout, self._age + 1)

    def _edited_copy(self, layout: Layout, patch: Patch) -> Revision:
        heap, kept = self._tree.heap, min(layout.shape[0], self.layout.shape[0])
        block = heap.copy(self.array()[:kept], layout.nbytes)
        copy = Revision.of(heap, block, with_length(layout, kept))
        copy._age = self._age
        child = copy._child(layout, patch)
        copy.drop(fits=False)
        return child

    @undivided()
    def _leave(self) -> None:
        """Moves from the root of its tree to a block of its own."""
        tree, node = self._tree, self._node
        block = tree.heap.copy(tree.heap.array(tree.block, self.layout), self.layout.nbytes)
        self._tree = _Tree(tree.heap, block, tree.row_bytes)
        self._node, self._tree.root.revision = self._tree.root, self
        tree.prune(node)
