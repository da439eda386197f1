"""Reading the slow counters and taking snapshots: at a step's end, between steps, or mid-step.

A snapshot ends the trace that led up to it, and may begin another, or a search of the heap.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from operator import methodcaller
from time import perf_counter
from types import CodeType, FrameType

from msgspec.structs import replace

from leakscope._capture.base.faults import Barrier
from leakscope._capture.base.sensor import Recording
from leakscope._capture.base.threads import other_stacks
from leakscope._capture.base.torch_private import sequence_nr, undisturbed
from leakscope._capture.counters.heap import HeapGauge, Reading
from leakscope._capture.counters.host import host_state
from leakscope._capture.counters.rows import Rows
from leakscope._capture.scheduler import Scheduler, Sight
from leakscope._capture.search.searcher import Searcher
from leakscope._capture.sensors import Sensors
from leakscope._capture.steps.calls import Calls
from leakscope._capture.trace.tracing import Tracing
from leakscope._capture.walk.node_ages import NodeAges
from leakscope._capture.walk.roots import Variables
from leakscope._capture.walk.snapshot import Snapshotter, Walked
from leakscope._capture.workers.processes import Workers
from leakscope._model.records import UNCOUNTED, Interlude, Snapshot
from leakscope._model.units import KIB
from leakscope._platform.threads import get_ident

_RISE_BETWEEN_STEPS = 64 * KIB  # a batch is alive then
_MANY_ENTRIES = 16


class Snapshots:
    def __init__(
        self,
        recording: Recording,
        rows: Rows,
        heap: HeapGauge,
        ages: NodeAges,
        sensors: Sensors,
        scheduler: Scheduler,
        barrier: Barrier,
        calls: Calls,
    ) -> None:
        self._recording, self._rows, self._heap, self._calls = recording, rows, heap, calls
        self._sensors, self._scheduler, self._attempt = sensors, scheduler, barrier.attempt
        self.snapshotter = Snapshotter(recording, ages)
        self.tracing = Tracing(recording, self.snapshotter, ages, rows)
        self.searcher = Searcher(recording, self.snapshotter, rows, self.tracing)
        self._workers = Workers(recording)
        self.listener: Callable[[bool], None] | None = None  # told whether one saw growth
        self.taken_at = (0, 0)  # the step and batch of the last
        self._nodes_at = (0, sequence_nr())  # a step, and autograd's number then
        self._others = False  # other threads ran the user's code at a reading since the last
        self._anchors = 0  # how many the last snapshot at a step walked
        self._beyond: int | None = None  # bytes that the last did not find, if it was between steps
        self._held: tuple[int, int] | None = None  # tensors' bytes and graph nodes, at the last

    @property
    def nodes(self) -> int:
        """Of the autograd graphs that the last one at a step found."""
        return self._held[1] if self._held else 0

    def restart(self) -> None:
        self.snapshotter.restart()
        self.tracing.restart()
        self.searcher.stop()
        self._held = None

    def read(self) -> Reading:
        """The slow counters. One reading serves the row, and the account of our own memory."""
        step, rows = self._recording.step, self._rows
        rows.write(keep=1)  # or the heap would seem to rise and fall with our samples
        reading, began = self._heap.record(step), perf_counter()
        self._sensors.each(methodcaller("on_reading"))
        self.searcher.trigger.read(rows.levels())
        if reading.others_working:  # a pool's task may have ended by the time of a snapshot
            self._others |= self.snapshotter.roots.other_threads_run_user_code()
        self._scheduler.read(step, self._heap.cost + perf_counter() - began)
        return reading

    def at_step(self, before: Reading) -> None:
        began, step, modules = perf_counter(), self._recording.step, len(sys.modules)
        unusual = step <= 2 or self.tracing.tracing or self.searcher.trigger.searching
        anchors = len(
            self.snapshotter.roots.anchors
        )  # the first walk of a library's state leaves much
        unusual, self._anchors = unusual or anchors != self._anchors, anchors
        frames = self._recording.user_code.frames(sys._getframe(1))
        self._beyond, self.snapshotter.roots.into_libraries = None, False
        moment = Snapshot(step, nodes_per_step=self._pace())
        grew, sight = self._take(moment, frames, [])
        del frames
        unusual |= bool(self._attempt("searching the heap", self.searcher.look_for_garbage))
        self.tell(grew)
        self._heap.claim(before, unusual or len(sys.modules) != modules)
        counters = self._rows.newest() | {"cpu.rss": self._rows.host.rss()}
        self._scheduler.taken(step, perf_counter() - began, counters, sight)

    def between_steps(
        self, batches: int, innermost: FrameType, returning: list[Variables], last: bool = False
    ) -> bool | None:
        """One, if a counter has risen or the last would miss work. Whether it saw growth."""
        step, scheduler = self._recording.step, self._scheduler
        self._rows.write()
        with undisturbed():
            wanted = last or scheduler.wants_reading(step + batches, rose=True)
            before = self.read() if wanted else None
            self._sensors.each(methodcaller("on_tick"))
            counters = self._rows.between_steps(step)
            missed = last and (not step or self.taken_at != (step, batches))
            if not missed and scheduler.level.rise(counters) < _RISE_BETWEEN_STEPS:
                return None
            if before is None:
                before = self.read()
                counters = self._rows.between_steps(step)
            frames = self._recording.user_code.frames(innermost)
            moment = Snapshot(step, interlude=Interlude(batches, counters))
            grew, _ = self._take(moment, frames, returning)
            self._heap.claim(before, unusual=True)
        scheduler.level.set(counters | {"cpu.rss": self._rows.host.rss()})
        return grew

    def mid_step(self, frames: list[FrameType] | None) -> None:
        """From any thread."""
        self.tracing.stop()
        watched = self._recording.thread
        own_thread = get_ident() == watched
        if frames is None:
            innermost = sys._getframe(1) if own_thread else other_stacks().get(watched)
            frames = self._recording.user_code.frames(innermost)
        with undisturbed():
            self._walk(Snapshot(self._recording.step, off_beat=True), frames, own_thread)

    def tell(self, grew: bool) -> None:
        if self.listener is not None:
            self._attempt("announcing", self.listener, grew)

    def search_a_slice(self, collecting: bool) -> None:
        """The only place where the heap is searched. While a slice is due, each step has a tick."""
        with self._heap.claiming(), self.tracing.unheard():
            self._attempt("searching the heap", self.searcher.advance, collecting)

    def _take(
        self, moment: Snapshot, frames: list[FrameType], returning: list[Variables]
    ) -> tuple[bool, Sight]:
        """Returns whether anything seems to be growing, and what the scheduler needs to know."""
        if self.tracing.tracing:
            self._attempt("tracing", self.tracing.conclude)
        self.taken_at = moment.step, moment.interlude.batches if moment.interlude else 0
        try:
            self.snapshotter.roots.returning = returning
            found = self._attempt("taking snapshots", self._look, moment, frames)
        finally:
            self.snapshotter.roots.returning = []
        return found or (False, Sight())

    def _look(self, moment: Snapshot, frames: list[FrameType]) -> tuple[bool, Sight]:
        found, trigger = self._walk(moment, frames), self.searcher.trigger
        tallies, changes = found.walker.tallies, self.snapshotter.changes
        suspects, uncertain = changes.compare(moment.step, tallies, found.holdings)
        devices = [] if moment.interlude else self.searcher.devices(found.walked_bytes, uncertain)
        self._attempt("tracing", self.tracing.consider, found, suspects, frames, devices)
        self._attempt("tracing", self._workers.explain, found.walker, self.tracing.sources)
        for device in devices:
            self._sensors.each(methodcaller("on_unattributed", device))
        if moment.interlude:
            self._look_beyond(self._rows.levels(moment.interlude.counters), found)
            return bool(suspects), Sight()
        grew = bool(suspects or self._workers.may_grow)
        vouched = self._is_vouched_for(found) and not (grew or trigger.searching)
        met = sum(tally.met for tally in tallies.values())
        return grew or trigger.has_searched, Sight(met, vouched, vouched and self._may_drain(found))

    def _look_beyond(self, levels: dict[str, int], found: Walked) -> None:
        """No search runs between steps, so what outgrows the walk there is looked for in the
        library that runs the loop, as a trainer's evaluation gathers its predictions.
        """
        beyond = sum(level - found.walked_bytes.get(device, 0) for device, level in levels.items())
        before, self._beyond = self._beyond, beyond
        if before is not None and beyond - before >= _RISE_BETWEEN_STEPS:
            self.snapshotter.roots.into_libraries = True

    def _may_drain(self, found: Walked) -> bool:
        """Whether many entries, outside models and optimizers, hold enough to hide a leak."""
        walker, least = found.walker, _MANY_ENTRIES * self._recording.options.threshold
        fixed = {tally.path for _, tally, _ in (*walker.modules, *walker.optimizers)}
        return any(
            holding.count >= _MANY_ENTRIES
            and holding.total_bytes >= least
            and fixed.isdisjoint(path.lineage())
            for path, holding in ((path, found.holdings[path.id]) for path in walker.tallies)
        )

    def _is_vouched_for(self, found: Walked) -> bool:
        """Whether as much is held as before, and all of it where a counter would show a change."""
        groups = [group for holding in found.holdings.values() for group in holding.tensors]
        nodes = sum(holding.graph.nodes for holding in found.holdings.values() if holding.graph)
        before, self._held = self._held, (sum(group.bytes for group in groups), nodes)
        return (
            before in (None, self._held)
            and self._rows.host.sees_heap
            and self._rows.levels().keys() >= found.walked_bytes.keys()
            and not any(group.form in UNCOUNTED for group in groups)
        )

    def _pace(self) -> int:
        (step, number), self._nodes_at = self._nodes_at, (self._recording.step, sequence_nr())
        return max(0, self._nodes_at[1] - number) // max(1, self._nodes_at[0] - step)

    def _walk(self, moment: Snapshot, frames: list[FrameType], own_thread: bool = True) -> Walked:
        found = self.snapshotter.walk(frames, own_thread)
        host = self._workers.read(found.walker)
        host = host_state(self._rows.host, host, maps_shm=bool(found.shared_bytes or host.workers))
        new = set() if moment.off_beat else self._calls.meet(frames, moment.step)
        others = self._others or self.snapshotter.roots.other_threads_run_user_code()
        self._others = False
        self.searcher.trigger.beside_threads |= others
        moment = replace(moment, host=host, new_calls=_own(found, new), other_threads=others)
        self.snapshotter.record(found, moment)
        if moment.interlude is None:  # devices are described as the steps leave them
            objects = self.snapshotter.live_objects(found, moment.off_beat)
            self._sensors.each(methodcaller("on_snapshot", objects))
        return found


def _own(found: Walked, functions: set[CodeType]) -> tuple[int, ...]:
    """The variables that these functions made, as against those that they were given."""
    given = {
        id(code): {
            *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
            *code.co_freevars,
        }
        for code in functions
    }
    owners = found.walker.owners.items()
    return tuple(
        root.id for root, code in owners if root.label not in given.get(id(code), [root.label])
    )
