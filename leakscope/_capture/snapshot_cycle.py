"""What surrounds a snapshot: the trace and the search before it, and the follow-up after it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from operator import methodcaller
from types import FrameType

from leakscope._capture.base.faults import Barrier
from leakscope._capture.base.sensor import Recording
from leakscope._capture.base.torch_private import undisturbed
from leakscope._capture.counters.host import host_state
from leakscope._capture.counters.rows import Rows
from leakscope._capture.search.searcher import Searcher
from leakscope._capture.sensors import Sensors
from leakscope._capture.trace.allocating_lines import AllocatingLines
from leakscope._capture.trace.follow_up import FollowUp
from leakscope._capture.walk.node_ages import NodeAges
from leakscope._capture.walk.snapshot import Snapshotter, Walked
from leakscope._capture.workers.processes import workers_of
from leakscope._model.records import HostState


class SnapshotCycle:
    def __init__(
        self,
        recording: Recording,
        rows: Rows,
        ages: NodeAges,
        sensors: Sensors,
        barrier: Barrier,
    ) -> None:
        self._recording = recording
        self._sensors, self._attempt = sensors, barrier.attempt
        self.snapshotter = Snapshotter(recording, ages)
        self._meters = AllocatingLines(recording, rows)
        self.follow_up = FollowUp(recording, self.snapshotter, self._meters, ages)
        self._searcher = Searcher(recording, self.snapshotter, rows, self.follow_up)
        self.trigger = self._searcher.trigger

    def restart(self) -> None:
        self.snapshotter.restart()
        self.follow_up.restart()
        self.trigger.restart()

    def on_beat(self, on_growth: Callable[[], None] | None, collecting: bool) -> bool:
        """Between two steps. Returns whether it may have left much memory of ours behind."""
        follow_up, modules = self.follow_up, len(sys.modules)
        unusual = self._recording.step <= 2 or follow_up.tracing or self.trigger.searching
        if follow_up.tracing:
            self._attempt("tracing", follow_up.conclude)
        if self._attempt("taking snapshots", self._look, collecting) and on_growth:
            self._attempt("announcing", on_growth)
        return unusual or len(sys.modules) != modules

    def _look(self, collecting: bool) -> bool:
        """Returns whether anything seems to be growing."""
        frames = self._recording.user_code.frames(sys._getframe(1))
        step, changes = self._recording.step, self.snapshotter.changes
        with undisturbed():
            if self.trigger.take_search(step):
                self._attempt("searching the heap", self._searcher.search, frames, collecting)
            found, host = self._walk(frames, own_thread=True, off_beat=False)
            suspects, uncertain = changes.compare(step, found.walker.tallies, found.holdings)
            if devices := self._searcher.devices(found.walked_bytes, uncertain):
                self._meters.begin(devices)
            self._attempt("tracing", self.follow_up.consider, found, suspects, frames, host)
            grew = bool(suspects or host.workers) or self.trigger.has_searched
            del found
        for device in devices:
            self._sensors.each(methodcaller("on_unattributed", device))
        return grew

    def off_beat(self, frames: list[FrameType] | None) -> None:
        """In the middle of a step, and from any thread."""
        self.follow_up.stop()
        watched = self._recording.thread
        own_thread = threading.get_ident() == watched
        if frames is None:
            innermost = sys._getframe(1) if own_thread else sys._current_frames().get(watched)
            frames = self._recording.user_code.frames(innermost)
        with undisturbed():
            self._walk(frames, own_thread, off_beat=True)

    def _walk(
        self, frames: list[FrameType], own_thread: bool, off_beat: bool
    ) -> tuple[Walked, HostState]:
        found = self.snapshotter.walk(frames, own_thread)
        host = host_state(*workers_of(found.walker), maps_shm=found.shared_bytes > 0)
        self.snapshotter.record(found, host, off_beat)
        self._sensors.each(methodcaller("on_snapshot", self.snapshotter.survey(found, off_beat)))
        return found, host
