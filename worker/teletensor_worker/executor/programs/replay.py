"""Replays a schedule's launches as CUDA graphs, which cost the host one call for many kernels.

A graph holds addresses and numbers. So we watch which of them change from run to run:

- An input that stays where it is, such as a weight, goes into the graph as it is.
- A small one that moves is copied to a fixed place first, and a small result is copied out of one.
  So results belong to the caller, and the next run cannot overwrite them.
- A launch with a large operand that moves, or a number that changes, stays outside the graphs.

The fixed places are in the *stage*, one buffer that all of a worker's graphs take turns in.
"""

import itertools
import logging
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING

from teletensor_protocol.dtypes import Number
from teletensor_worker.backends.base import NO_BUFFER, Backend, Buffer
from teletensor_worker.backends.cuda.kernel import NO_WATCH
from teletensor_worker.executor.programs.arena import rounded
from teletensor_worker.executor.programs.schedule import Frame, Launch, Run

if TYPE_CHECKING:
    from teletensor_worker.backends.cuda.gpu import Gpu

log = logging.getLogger(__name__)

# With more temporaries than this, kernels are so long that their launches cost nothing.
_MAX_ARENA = 160 << 20
_MAX_SHUTTLED = 64 << 20
_MAX_SHUTTLED_EACH = 4 << 20  # Copying so much takes as long as a launch.
_MAX_SCRATCH = 32 << 20
_LEAST_EFFORT = 5  # So many launches take as long as a graph with its copies in and out.
_EFFORT_OF_SCRATCH = 3  # An op that takes scratch is several kernels.
_LEAST_IN_GRAPH = 3
_MOST_IN_GRAPH = 512  # Other clients get their turns between graphs.
_FIRST_REVIEW = 16


class Stage:
    """It counts against a client's limits while that client's program runs in it."""

    def __init__(self, backend: Backend) -> None:
        self.is_taken = False
        self.buffer = NO_BUFFER
        self._backend = backend
        self._nbytes = 0

    def take(self, nbytes: int) -> bool:
        if self.is_taken:
            return False
        if nbytes > self._nbytes:
            size = 1 << max(nbytes - 1, 1 << 20).bit_length()
            try:
                self.buffer = self._backend.allocate(size, zeroed=False)
            except MemoryError:
                return False
            self._nbytes = size
        self.is_taken = True
        return True

    def release(self) -> None:
        """For when the worker has no clients."""
        if not self.is_taken:
            self.buffer, self._nbytes = NO_BUFFER, 0


def may_be_worth_replaying(launches: Sequence[Launch], arena: int) -> bool:
    return arena <= _MAX_ARENA and sum(each.capturable for each in launches) > 1


def _picker(positions: Sequence[int]) -> Callable[[Sequence[object]], object]:
    return operator.itemgetter(*positions) if positions else lambda values: None


class _Watched:
    """The addresses of the inputs, or the numbers: which of them have been seen to change."""

    def __init__(self, first: Sequence[Number], count: int) -> None:
        self.moving: set[int] = set()
        self._count = count
        self._last = first
        self._moved_lately: set[int] = set()
        self._fix()

    def note(self, values: Sequence[Number]) -> bool:
        """Returns whether one has changed that a graph may hold."""
        last, self._last = self._last, values
        self._moved_lately.update([at for at in self.moving if values[at] != last[at]])
        if self._pick(values) == self._fixed:
            return False
        moved = [at for at in range(self._count) if values[at] != last[at]]
        self.moving.update(moved)
        self._moved_lately.update(moved)
        self._fix()
        return True

    def review(self) -> bool:
        """Returns whether any have come to rest, as after a model was replaced by another."""
        have_rested = self._moved_lately != self.moving
        self.moving, self._moved_lately = self._moved_lately, set()
        self._fix()
        return have_rested

    def _fix(self) -> None:
        self._pick = _picker([at for at in range(self._count) if at not in self.moving])
        self._fixed = self._pick(self._last)


class Replayer:
    """One schedule's graphs. Its first run is plain, and shows what scratch each launch takes."""

    def __init__(
        self, gpu: "Gpu", launches: list[Launch], sizes: Sequence[int], inputs: int, arena: int
    ) -> None:
        """`sizes` are those of the inputs and then the results."""
        self.nbytes = 0  # What it needs of the stage.
        self._has_graphs = False
        self._gpu = gpu
        self._launches = launches
        self._sizes = sizes
        self._inputs = inputs
        self._arena = arena
        self._scratch: list[int] = []
        self._watched: tuple[_Watched, _Watched] | None = None
        self._runs, self._next_review = 0, _FIRST_REVIEW
        self._shuttled: dict[int, int] = {}  # Where in the stage each of these buffers goes.
        self._is_captured: list[bool] = []
        self._steps: list[tuple[Launch | None, Run]] = []
        self._copy_in: Callable[[Sequence[int]], None] = _no_copies
        self._copy_out: Callable[[Sequence[int]], None] = _no_copies
        self._captured_at = self._scratch_start = 0
        self._is_given_up = False

    def explain(self) -> str:
        if self._is_given_up:
            return "which could not be captured in a graph"
        if not self._is_captured:
            return "perhaps to be replayed as a CUDA graph from the second run on"
        return f"with {sum(self._is_captured)} of the launches replayed from CUDA graphs"

    def first_run(self) -> Iterator[tuple[Launch, Run]]:
        from teletensor_worker.backends.cuda import flags, replay

        scratch, sizes = replay.Scratch(), []
        for launch in self._launches:

            def run(frame: Frame, launch: Launch = launch) -> None:
                scratch.used = 0
                with scratch.in_use():
                    launch.run(frame)
                sizes.append(scratch.used)

            yield launch, run
        self._scratch = sizes
        self._launches = [
            each._replace(effort=each.effort + _EFFORT_OF_SCRATCH) if nbytes else each
            for each, nbytes in zip(self._launches, sizes, strict=True)
        ]

        for kernel in (*flags.variants(), *replay.variants()) if self.is_worthwhile else ():
            self._gpu.compile(kernel)  # To be ready for the second run.

    @property
    def has_run(self) -> bool:
        return bool(self._scratch)

    @property
    def is_worthwhile(self) -> bool:
        """To be asked after the first run."""
        return sum(each.effort for each in self._launches if each.capturable) >= _LEAST_EFFORT

    def is_ready(self, addresses: list[int], bits: Sequence[int]) -> bool:
        """Takes note of a run. `bits` are those of its numbers, since 0.0 equals -0.0."""
        if self._watched is None:
            self._watched = _Watched(addresses, self._inputs), _Watched(bits, len(bits))
            return False
        if self._is_given_up or not self._scratch:
            return False
        places, numbers = self._watched
        is_stale = places.note(addresses) | numbers.note(bits) | (not self._is_captured)
        self._runs += 1
        if self._runs >= self._next_review:
            has_rested = places.review() | numbers.review()
            self._next_review = max(self._next_review, _FIRST_REVIEW) * (2 if has_rested else 1)
            self._runs, is_stale = 0, is_stale or has_rested
        if is_stale:
            self._plan(places.moving, numbers.moving)
        return self._has_graphs

    def _plan(self, moving: set[int], changing: set[int]) -> None:
        loose = moving.union(range(self._inputs, len(self._sizes)))
        small, total = set(), 0
        for at in sorted(loose, key=self._sizes.__getitem__):
            total += rounded(self._sizes[at])
            if self._sizes[at] <= _MAX_SHUTTLED_EACH and total <= _MAX_SHUTTLED:
                small.add(at)
        large = loose - small
        fit = [
            launch.capturable
            and scratch <= _MAX_SCRATCH
            and changing.isdisjoint(launch.parameters)
            and large.isdisjoint((*launch.reads, *launch.writes))
            for launch, scratch in zip(self._launches, self._scratch, strict=True)
        ]
        self._is_captured = []
        pairs = zip(fit, self._launches, strict=True)
        for fits, group in itertools.groupby(pairs, operator.itemgetter(0)):
            efforts = [launch.effort for _, launch in group]
            self._is_captured += [fits and sum(efforts) >= _LEAST_IN_GRAPH] * len(efforts)
        captured = list(itertools.compress(self._launches, self._is_captured))
        self._has_graphs = bool(captured)
        used = {at for launch in captured for at in (*launch.reads, *launch.writes)}
        self._shuttled, self.nbytes = {}, self._arena
        for at in sorted(small & used):
            self._shuttled[at] = self.nbytes
            self.nbytes += rounded(self._sizes[at])
        self._scratch_start = self.nbytes = -(-self.nbytes // 512) * 512
        self.nbytes += max(itertools.compress(self._scratch, self._is_captured), default=0)
        self._steps = []

    def steps(
        self, frame: Frame, stage: Buffer
    ) -> Generator[tuple[Launch | None, Run], None, None]:
        """What to run, in place of the launches. It changes `frame` to match."""
        own = frame.addresses.copy()
        frame.buffers[-1], frame.addresses[-1] = stage, stage.ptr
        for at, start in self._shuttled.items():
            frame.buffers[at], frame.starts[at] = stage, start
            frame.addresses[at] = stage.ptr + start
        if not self._steps or self._captured_at != stage.ptr:
            self._steps = []
            yield from self._capture(frame, stage)
        self._copy_in(own)
        try:
            yield from self._steps
        finally:  # Writes to inputs that came before a failure stand, as they do plainly.
            self._copy_out(own)

    def _capture(self, frame: Frame, stage: Buffer) -> Iterator[tuple[None, Run]]:
        from teletensor_worker.backends.cuda.replay import shuttle

        steps: list[tuple[Launch | None, Run]] = []
        is_put_off = False  # To the next run.
        pairs = zip(self._is_captured, self._launches, strict=True)
        for is_captured, group in itertools.groupby(pairs, operator.itemgetter(0)):
            launches = [launch for _, launch in group]
            for start in range(0, len(launches), _MOST_IN_GRAPH):
                some = launches[start : start + _MOST_IN_GRAPH]
                is_put_off |= is_captured and not self._gpu.can_capture
                graph = self._graph(some, frame, stage) if is_captured and not is_put_off else None
                steps += [(None, graph)] if graph else [(each, each.run) for each in some]
                yield None, _nothing
        written = {at for launch in self._launches for at in launch.writes}
        copies = [(at, stage.ptr + start, self._sizes[at]) for at, start in self._shuttled.items()]
        self._copy_in = shuttle(self._gpu, [c for c in copies if c[0] < self._inputs], inward=True)
        self._copy_out = shuttle(self._gpu, [c for c in copies if c[0] in written], inward=False)
        self._steps, self._captured_at = steps, 0 if is_put_off else stage.ptr

    def _graph(self, launches: list[Launch], frame: Frame, stage: Buffer) -> Run | None:
        from teletensor_worker.backends.cuda.flags import Relay
        from teletensor_worker.backends.cuda.replay import Scratch

        gpu = self._gpu
        scratch = Scratch(stage + self._scratch_start, self.nbytes - self._scratch_start)

        def work() -> None:
            with scratch.in_use():
                for launch in launches:
                    scratch.used = 0
                    launch.run(frame)

        is_watched = any(
            each.can_fail or any(at < self._inputs for at in each.writes) for each in launches
        )
        relay = Relay(gpu)
        watch, gpu.watch = gpu.watch, NO_WATCH
        try:
            if is_watched:
                with relay:
                    replay = gpu.capture(work)
            else:
                replay = gpu.capture(work)
        except Exception:
            log.warning("a program runs without a graph, since capturing failed", exc_info=True)
            self._is_given_up = True
            return None
        finally:
            gpu.watch = watch
        if is_watched:
            return lambda frame: relay.run(replay)
        return lambda frame: replay()


def _no_copies(addresses: Sequence[int]) -> None:
    pass


def _nothing(frame: Frame) -> None:
    """Only gives other clients a turn."""
