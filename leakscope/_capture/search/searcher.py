"""Following up on growth that no path explains, by searching the whole heap."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING

from leakscope._capture.base.sensor import Recording
from leakscope._capture.counters.rows import Rows
from leakscope._capture.search.trigger import Trigger
from leakscope._capture.walk.snapshot import Snapshotter
from leakscope._model.records import FREE_LIST_BYTES, Census

if TYPE_CHECKING:
    from leakscope._capture.search.heap_scan import HeapScan
    from leakscope._capture.trace.follow_up import FollowUp


class Searcher:
    def __init__(
        self, recording: Recording, snapshotter: Snapshotter, rows: Rows, follow_up: FollowUp
    ) -> None:
        self._recording, self._snapshotter = recording, snapshotter
        self._rows, self._follow_up = rows, follow_up
        self.trigger = Trigger(recording.options.threshold)
        self._search: HeapScan | None = None
        self._fewest_small = 0

    def devices(self, walked_bytes: dict[str, int], uncertain: bool) -> list[str]:
        """Those whose counters have just been found to outgrow the walk."""
        if uncertain:  # the counters will size that suspect
            self.trigger.restart()
            return []
        levels, small = self._rows.levels(), self._rows.host.small_objects
        self._fewest_small = min(small, self._fewest_small or small)
        levels["cpu"] -= min(small - self._fewest_small, FREE_LIST_BYTES)
        return self.trigger.observe(self._recording.step, levels, walked_bytes)

    def search(self, frames: list[FrameType], collecting: bool) -> None:
        from leakscope._capture.search.heap_scan import HeapScan
        from leakscope._capture.search.unreachable import Unreachable

        snapshotter, follow_up = self._snapshotter, self._follow_up
        ours = self._recording, self, follow_up, snapshotter, self._rows
        self._search = self._search or HeapScan(snapshotter.roots, ours)
        heap = self._search.search(snapshotter.roots.gather(frames))
        orphans = Unreachable(heap, snapshotter.layouts, follow_up.sources(), frames).orphans()
        self._recording.append(Census(self._recording.step, orphans, collecting))
        if self._search.users_grew > self._recording.options.threshold:
            snapshotter.thorough = True
