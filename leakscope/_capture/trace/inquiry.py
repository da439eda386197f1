"""All that listens to traced steps for the cause of growth that no variable holds."""

from __future__ import annotations

from types import FrameType

from leakscope._capture.base.sensor import Recording
from leakscope._capture.counters.rows import Rows
from leakscope._capture.trace.hook_lines import HookLines
from leakscope._capture.trace.native_counters import Key, NativeCounters
from leakscope._capture.trace.native_lines import NativeLines
from leakscope._capture.trace.new_shapes import NewShapes
from leakscope._capture.trace.positions import Position
from leakscope._capture.trace.shape_caches import ShapeCaches
from leakscope._capture.walk.node_ages import NodeAges

_STEPS, _STEPS_WITH_NEW_SHAPES = 6, 10
_LONGEST = 64  # steps: where the clock counts them, none is traced to its end


class Inquiry:
    def __init__(
        self, recording: Recording, rows: Rows, ages: NodeAges, keys: set[Key], held: NewShapes
    ) -> None:
        self._recording, self._began = recording, recording.step
        self.keys, self.steps = keys, 0
        self.counters = NativeCounters(rows)
        readers = {key: read for key, read in self.counters.readers.items() if key in keys}
        self.hooks, self.lines = HookLines(recording, ages), NativeLines(recording, readers)
        self.caches = ShapeCaches(recording, self.counters, held)

    @property
    def done(self) -> bool:
        if self._recording.step - self._began >= _LONGEST:
            return True
        return self.steps >= (_STEPS_WITH_NEW_SHAPES if self.caches.undecided else _STEPS)

    def heard(self, frame: FrameType, leaving: bool, value: object, position: Position) -> None:
        for part in (self.lines, self.caches, self.hooks):
            part.heard(frame, leaving, value, position)

    def end_step(self) -> None:
        self.steps += 1
        for part in (self.lines, self.caches, self.hooks):
            part.end_step()
